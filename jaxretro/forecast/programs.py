"""The compiled programs of a forecast, and running or only tracing them on given devices."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax.sharding import Mesh, NamedSharding, Sharding, SingleDeviceSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike, Bool, Float, Int, Key, PyTree

from jaxretro._util.compilation import JitWithOptions
from jaxretro._util.devices import default_device, tracing_for
from jaxretro._util.memory import Program, bytes_per_device
from jaxretro.core.family import nearest_family
from jaxretro.core.members import MEMBERS, for_each_member, join_chunks, largest_divisor, map_members
from jaxretro.core.observation import Observation, holding_solid, masked
from jaxretro.core.purity import purely, require_shape
from jaxretro.core.simulator import Simulator
from jaxretro.forecast.hoisting import hoisted
from jaxretro.forecast.sampling import Sampling, advance_sampled
from jaxretro.layers.chunks import map_frames
from jaxretro.layers.precision import cast_kernels, takes_kernels


@dataclass(frozen=True)
class Rollout:
    """A forecast whose arguments have been checked. Without `devices`, it runs where the simulator's weights are."""

    sim: Simulator
    history: Observation
    members: int
    key: Key[Array, ""]
    noise: PyTree = None
    perturbations: Float[ArrayLike, "member *space channel"] | None = None
    devices: Sequence[jax.Device] | None = None
    sampling: Sampling | None = None

    @cached_property
    def used_devices(self) -> Sequence[jax.Device]:
        return [default_device()] if self._sharding is None else list(self._sharding.device_set)

    def _placed(self) -> Simulator:
        return self.sim if self.devices is None else jax.device_put(self.sim, self._sharding)

    def whole(self, steps: int) -> Float[Array, "member steps *space channel"]:
        with tracing_for(self.used_devices[0]):
            return _whole(self._placed(), *self._starting, self.key, self.noise, steps, self._mesh)

    def chunks(self, steps: int, chunk: int) -> Iterator[Float[Array, "member frame *space channel"]]:
        """`chunk` frames hold whole network calls."""
        sim = self._placed()
        with tracing_for(self.used_devices[0]):
            context, state = _start(sim, *self._starting)
        context, state = jax.device_put((context, state), (self._sharding, self.member_sharding))
        for done in range(0, steps, chunk):
            with tracing_for(self.used_devices[0]):
                state, frames = _continue(sim, context, state, *self._rest(done, min(chunk, steps - done)))
            yield frames
            del frames

    def trace_whole(self, steps: int) -> list[Program]:
        sim = _shapes(self.sim, self._sharding)
        with tracing_for(self.used_devices[0]):
            traced = _whole.trace(sim, *self._starting, self.key, self.noise, steps, self._mesh)
        return [Program(traced, bytes_per_device((sim, self.history, self.noise, self.perturbations)))]

    def trace_chunk(self, frames: int) -> list[Program]:
        """The start, and one chunk."""
        sim = _shapes(self.sim, self._sharding)
        with tracing_for(self.used_devices[0]):
            starting = _start.trace(sim, *self._starting)
            context, state = map(_shapes, starting.out_info, (self._sharding, self.member_sharding))
            traced = _continue.trace(sim, context, state, *self._rest(0, frames))
        return [
            Program(starting, bytes_per_device((sim, self.history, self.perturbations))),
            Program(traced, bytes_per_device((sim, context, state, self.noise))),
        ]

    @property
    def _starting(self) -> tuple[Any, ...]:
        return self.history, self.perturbations, self.sampling, self.members

    def _rest(self, done: int, frames: int) -> tuple[Any, ...]:
        first_call = np.int32(done // self.sim.frames_per_call)
        return self.key, self.noise, first_call, frames, self._mesh

    @property
    def _mesh(self) -> Any:
        return (
            self._sharding.mesh
            if isinstance(self._sharding, NamedSharding) and self._sharding.num_devices > 1
            else None
        )

    @cached_property
    def _sharding(self) -> Sharding | None:
        """Of the weights, and of all else that members share. None leaves it to JAX."""
        if self.devices is not None:
            return _replicated(self.members if self.noise is None else 1, self.devices)
        weight = next(iter(jax.tree.leaves(self.sim)), None)
        is_placed = isinstance(weight, jax.Array) and not isinstance(weight, jax.core.Tracer) and weight.committed
        return weight.sharding if is_placed and len(weight.devices()) == 1 else None  # type: ignore[union-attr]

    @property
    def member_sharding(self) -> Sharding | None:
        return NamedSharding(self._mesh, P(MEMBERS)) if self._mesh else self._sharding


def place(sim: Simulator, members: int, devices: Sequence[jax.Device]) -> Simulator:
    """On the devices that will share its members."""
    return jax.device_put(sim, _replicated(members, devices))


def _replicated(members: int, devices: Sequence[jax.Device]) -> Sharding:
    used = devices[: largest_divisor(members, len(devices))]
    return NamedSharding(Mesh(np.array(used), (MEMBERS,)), P()) if len(used) > 1 else SingleDeviceSharding(used[0])


def count_calls(sim: Simulator, frames: int) -> int:
    return -(-frames // sim.frames_per_call)


def _shapes(tree: PyTree, sharding: Sharding | None) -> PyTree:
    def shape(array: Any) -> jax.ShapeDtypeStruct:
        like = array if isinstance(array, jax.ShapeDtypeStruct) else jax.typeof(array)
        return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding, weak_type=like.weak_type)

    return jax.tree.map(shape, tree)


class _Shared(NamedTuple):
    """What all members share. Where they have different histories, that is not the context."""

    context: PyTree
    solid: Bool[Array, "*space"] | None
    sampling: Sampling | None = None


class _Apart(NamedTuple):
    """The state of members that each have a context of their own."""

    context: PyTree
    state: PyTree


@partial(JitWithOptions, static_argnames=("members", "steps", "mesh"))
def _whole(
    sim: Simulator,
    history: Observation,
    perturbations: Array | None,
    sampling: Sampling | None,
    members: int,
    key: Array,
    noise: PyTree,
    steps: int,
    mesh: Mesh | None,
) -> Array:
    return _continue(sim, *_start(sim, history, perturbations, sampling, members), key, noise, 0, steps, mesh)[1]


@partial(JitWithOptions, static_argnames="members")
def _start(
    sim: Simulator, history: Observation, perturbations: Array | None, sampling: Sampling | None, members: int
) -> tuple[_Shared, PyTree]:
    def perturbed(perturbation: Array) -> Array:
        fields = sim.binding.denormalise(sim.binding.normalise(history.fields) + perturbation[None])
        return sim.binding.filled(fields, history.solid)

    def encoded(fields: Array, members: int) -> tuple[PyTree, PyTree]:
        context, state = purely(sim, "encode")(history._replace(fields=fields))
        return context, for_each_member(state, members)

    shared = _Shared(None, history.solid, sampling)
    if sampling is not None and perturbations is not None:
        return shared, jax.vmap(perturbed)(perturbations)
    if sampling is not None:
        return shared, for_each_member(history.fields, members)
    if perturbations is not None:
        return shared, jax.lax.map(lambda each: _Apart(*encoded(perturbed(each), 1)), perturbations)
    context, state = encoded(history.fields, members)
    return shared._replace(context=context), state


@partial(JitWithOptions, static_argnames=("steps", "mesh"))
def _continue(
    sim: Simulator,
    shared: _Shared,
    state: PyTree,
    key: Array,
    noise: PyTree,
    first_call: Int[Array, ""],
    steps: int,
    mesh: Mesh | None,
) -> tuple[PyTree, Float[Array, "member steps *space channel"]]:
    member_chunk = sim.limits.member_chunk if noise is None else None

    def on_a_device(arguments: PyTree, state: PyTree) -> tuple[PyTree, Array]:
        sim, shared, key, noise, first_call = arguments

        def together(members: int, state: PyTree) -> tuple[PyTree, Array]:
            return _advance(sim, shared, key, noise, first_call, steps, members, state)

        def alone(member: _Apart) -> tuple[_Apart, Array]:
            own = shared._replace(context=member.context)
            state, frames = _advance(sim, own, key, noise, first_call, steps, 1, member.state)
            return member._replace(state=state), frames[0]

        # In turn: under `vmap`, every bound on memory inside would be multiplied by the members.
        advance = (lambda _, own: jax.lax.map(alone, own)) if isinstance(state, _Apart) else together
        return join_chunks(map_members(advance, len(jax.tree.leaves(state)[0]), state, member_chunk))

    if mesh is not None:
        # Unchecked, so that a network's loops may start from constants.
        on_a_device = jax.shard_map(
            on_a_device, mesh=mesh, in_specs=(P(), P(MEMBERS)), out_specs=P(MEMBERS), check_vma=False
        )
    state, frames = on_a_device((cast_kernels(sim), shared, key, noise, first_call), state)
    if sim.calibration:  # here, since it takes the mean of all members
        frames = sim.calibration.rescale(frames, first_call * sim.frames_per_call + jnp.arange(1, steps + 1))
    return state, frames


def _advance(
    sim: Simulator,
    shared: _Shared,
    key: Array,
    noise: PyTree,
    first_call: Array,
    steps: int,
    members: int,
    state: PyTree,
) -> tuple[PyTree, Array]:
    context, solid, sampling = shared

    def advance(state: PyTree, call: Array) -> tuple[PyTree, Array]:
        if sampling is not None:
            return advance_sampled(sim, sampling, jax.random.fold_in(key, call), members, state)
        draws = sim.draw_noise(jax.random.fold_in(key, call), members)
        if noise is not None:
            draws = nearest_family(sim).replace_draws(sim, draws, jax.tree.map(lambda given: given[call], noise))
        new, frames = purely(sim, "advance")(context, state, draws)
        require_shape(frames, (members, sim.frames_per_call, ...), "advance must give (member, frame, ...)")
        return holding_solid(sim, solid, state, new), frames

    calls = first_call + jnp.arange(count_calls(sim, steps))
    turn = hoisted(advance, state, calls[0]) if takes_kernels(sim.precision) else advance
    # Rematerialised, so that a gradient keeps each call's state, not its activations.
    state, latents = jax.lax.scan(jax.checkpoint(turn, prevent_cse=False), state, calls)
    # The loop never reads decoded frames, so the last call's surplus is cut before it costs a decoding.
    latents = rearrange(latents, "call member frame ... -> member (call frame) ...")[:, :steps]
    latents = rearrange(latents, "member frame ... -> (member frame) ...")
    frames = latents if sampling else map_frames(partial(purely(sim, "decode"), context), latents, sim.limits)
    require_shape(frames, (len(latents), ..., len(sim.names)), "decode must give (frame, *space, channel)")
    return state, rearrange(masked(solid, frames), "(member frame) ... -> member frame ...", member=members)
