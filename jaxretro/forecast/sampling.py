"""Members that each draw an exact symmetry at every network call, apply it to the input, and undo it on the output.

No network is quite equivariant, so this samples its own error. A member's state is its history in physical units,
the only form that can be turned whatever the model, and each call encodes it anew.
"""

import copy
from dataclasses import dataclass, field
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key, PyTree

from jaxretro._util.errors import InputError
from jaxretro.core.members import for_each_member, with_own_keys
from jaxretro.core.observation import Observation
from jaxretro.core.purity import purely
from jaxretro.core.simulator import Simulator
from jaxretro.core.symmetries import Symmetries
from jaxretro.core.trajectory import Trajectory
from jaxretro.data.augmentation import Augmentation, augmentation_for, require_parities
from jaxretro.layers.chunks import map_frames

History = Float[Array, "member time *space channel"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Sampling:
    """What all members share.

    Attributes:
        conditions: the simulator's, where no symmetry changes them.
        surroundings: otherwise the given frames, with the constant fields and solid cells to turn.
    """

    conditions: PyTree
    surroundings: Trajectory | None
    group: Augmentation = field(metadata={"static": True})
    axes: tuple[str, ...] = field(metadata={"static": True})


def has_symmetries(sim: Simulator, trajectory: Trajectory) -> bool:
    """Whether `symmetries=True` would make the members differ."""
    return not _group(sim, trajectory, True).is_trivial or _draws_of_its_own(sim)


def make_sampling(sim: Simulator, history: Trajectory, conditions: PyTree, symmetries: Symmetries | bool) -> Sampling:
    group = _group(sim, history, symmetries)
    if group.is_trivial and not _draws_of_its_own(sim):
        raise InputError(
            f"{history.source} has no symmetries to sample. Declare them in its dataset.yaml, as in "
            f"`symmetries: {{rolls: all, flips: [{history.axes[0]}]}}`, or pass that mapping as symmetries="
        )
    if history.constant_fields is None and not history.has_solid and history.shape[-1] == len(sim.names):
        return Sampling(conditions, None, group, history.axes)
    given = sim.binding.regrid(history[-sim.binding.span(sim.history_length) :])
    # Read once, and not for each chunk.
    return Sampling(None, jax.tree.map(lambda array: array, given), group, history.axes)


def advance_sampled(
    sim: Simulator, sampling: Sampling, key: Key[Array, ""], members: int, histories: History
) -> tuple[History, Float[Array, "member frame *space channel"]]:
    """One network call, for the members at hand."""

    def member(key: Array, history: Array) -> tuple[Array, Array]:
        turn_key, noise_key = jax.random.split(key)
        turn = _Turn(sampling, history.shape[1:-1], turn_key)
        context, state = purely(sim, "encode")(_observe(sim, sampling, turn, history))
        _, latents = purely(sim, "advance")(context, for_each_member(state, 1), sim.draw_noise(noise_key, 1))
        frames = turn.undo(map_frames(partial(purely(sim, "decode"), context), latents[0], sim.limits), sim.names)
        return jnp.concatenate([history, frames])[-len(history) :], frames

    return with_own_keys(member, key, members, histories)


def _group(sim: Simulator, trajectory: Trajectory, symmetries: Symmetries | bool) -> Augmentation:
    """Those that keep the grid and the boundaries, on which the compiled program depends."""
    group = augmentation_for(symmetries if isinstance(symmetries, Symmetries) else "symmetries", trajectory)
    if isinstance(symmetries, Symmetries) and len(group.orientations) > 1:
        require_parities(group.orientations[0].declared, trajectory)
    return group.within(sim.binding.regrid(trajectory), None if sim.binding.by_position else sim.names or None)


def _draws_of_its_own(sim: Simulator) -> bool:
    """Besides a noise branch's, such as Walrus's jitter. Members otherwise share those."""
    draws = jax.tree.leaves(jax.eval_shape(lambda: sim.draw_noise(jax.random.key(0), 1)))
    return len(draws) > sim.is_probabilistic


def _observe(sim: Simulator, sampling: Sampling, turn: "_Turn", history: Array) -> Observation:
    fields, given = turn.apply(history, sim.names), sampling.surroundings
    if given is None:
        return Observation(fields, sampling.conditions)
    turned = copy.copy(given)
    turned._fields = turn.apply(given._fields, given.names)
    if given.constant_fields is not None:
        turned._constant_fields = turn.apply(jnp.asarray(given.constant_fields), given.constant_names)
    if given.has_solid:
        turned._solid = turn.apply(given.solid[..., None], None)[..., 0]
    try:
        return Observation(sim.binding.filled(fields, turned.solid), sim.conditions(turned))
    except jax.errors.JAXTypeError as error:
        raise InputError(
            "sampled symmetries turn the constant fields under jit, so `conditions` must take them with jax.numpy"
        ) from error


class _Turn:
    """A `Symmetry` that is drawn on the device. Moving is one gather, whichever was drawn."""

    def __init__(self, sampling: Sampling, grid: tuple[int, ...], key: Key[Array, ""]) -> None:
        self.grid, self.axes, self.orientations = grid, sampling.axes, sampling.group.orientations
        choice_key, roll_key = jax.random.split(key)
        self.choice = jax.random.randint(choice_key, (), 0, len(self.orientations))
        self.order = self._chosen([each.order for each in self.orientations])
        self.flips = self._chosen([each.flips for each in self.orientations])
        units = jnp.array(sampling.group.roll_units(grid))[self.order]
        self.rolls = units * jax.random.randint(roll_key, (len(grid),), 0, jnp.array(grid) // units)

    def apply(self, fields: Float[Array, "... channel"], names: tuple[str, ...] | None) -> Array:
        moved = self._gathered(fields, self.order, self.flips, jnp.where(self.flips, self.rolls, -self.rolls))
        return self._with_channels(moved, names, inverse=False)

    def undo(self, fields: Float[Array, "... channel"], names: tuple[str, ...]) -> Array:
        back = jnp.argsort(self.order)
        return self._with_channels(
            self._gathered(fields, back, self.flips[back], self.rolls[back]), names, inverse=True
        )

    def _gathered(self, fields: Array, order: Int[Array, " axis"], flips: Array, shifts: Array) -> Array:
        """Point j of axis i comes from axis `order[i]`: at j, counted from the end if it flips, plus its shift."""
        grid, places = self.grid, jnp.zeros(self.grid, int)
        strides = jnp.array([int(np.prod(grid[axis + 1 :])) for axis in range(len(grid))])
        for axis, points in enumerate(jnp.indices(grid, sparse=True)):
            places += strides[order[axis]] * ((jnp.where(flips[axis], -1 - points, points) + shifts[axis]) % grid[axis])
        flat = fields.reshape(*fields.shape[: -1 - len(grid)], -1, fields.shape[-1])
        return flat.at[..., places, :].get(mode="promise_in_bounds")

    def _with_channels(self, fields: Array, names: tuple[str, ...] | None, inverse: bool) -> Array:
        if names is None or len(self.orientations) == 1:
            return fields
        sources, signs = np.array([each.channels(names, self.axes) for each in self.orientations]).swapaxes(0, 1)
        if inverse:
            sources = np.argsort(sources, axis=1)
            signs = np.take_along_axis(signs, sources, axis=1)
        return fields[..., self._chosen(sources)] * jnp.expand_dims(self._chosen(signs), range(fields.ndim - 1))

    def _chosen(self, table: list | np.ndarray) -> Array:
        return jnp.asarray(table)[self.choice]
