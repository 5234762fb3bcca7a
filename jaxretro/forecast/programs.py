"""The compiled programs of a forecast, and running or only tracing them on given devices."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax.sharding import Mesh, NamedSharding, Sharding, SingleDeviceSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike, Float, Int, Key, PyTree

from jaxretro._util.compilation import JitWithOptions
from jaxretro._util.devices import default_device, tracing_for
from jaxretro._util.memory import Program, bytes_per_device
from jaxretro.core.family import nearest_family
from jaxretro.core.members import MEMBERS, for_each_member, join_chunks, largest_divisor, map_members
from jaxretro.core.observation import Observation
from jaxretro.core.purity import purely, require_shape
from jaxretro.core.simulator import Simulator
from jaxretro.forecast.hoisting import hoisted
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

    @cached_property
    def used_devices(self) -> Sequence[jax.Device]:
        return [default_device()] if self._sharding is None else list(self._sharding.device_set)

    def _placed(self) -> Simulator:
        return self.sim if self.devices is None else jax.device_put(self.sim, self._sharding)

    def whole(self, steps: int) -> Float[Array, "member steps *space channel"]:
        with tracing_for(self.used_devices[0]):
            return _whole(self._placed(), self.history, self.key, self.noise, self.members, steps, self._mesh)

    def chunks(self, steps: int, chunk: int) -> Iterator[Float[Array, "member frame *space channel"]]:
        """`chunk` frames hold whole network calls."""
        sim, (start, argument) = self._placed(), self._starting
        with tracing_for(self.used_devices[0]):
            context, state = start(sim, self.history, argument)
        context, state = jax.device_put((context, state), (self._sharding, self.member_sharding))
        for done in range(0, steps, chunk):
            with tracing_for(self.used_devices[0]):
                state, frames = _continue(sim, context, state, *self._rest(done, min(chunk, steps - done)))
            yield frames
            del frames

    def trace_whole(self, steps: int) -> list[Program]:
        sim = _shapes(self.sim, self._sharding)
        with tracing_for(self.used_devices[0]):
            traced = _whole.trace(sim, self.history, self.key, self.noise, self.members, steps, self._mesh)
        return [Program(traced, bytes_per_device((sim, self.history, self.noise)))]

    def trace_chunk(self, frames: int) -> list[Program]:
        """The start, and one chunk."""
        sim, (start, argument) = _shapes(self.sim, self._sharding), self._starting
        with tracing_for(self.used_devices[0]):
            starting = start.trace(sim, self.history, argument)
            context, state = map(_shapes, starting.out_info, (self._sharding, self.member_sharding))
            traced = _continue.trace(sim, context, state, *self._rest(0, frames))
        return [
            Program(starting, bytes_per_device((sim, self.history, self.perturbations))),
            Program(traced, bytes_per_device((sim, context, state, self.noise))),
        ]

    @property
    def _starting(self) -> tuple[Any, Any]:
        return (_start, self.members) if self.perturbations is None else (_start_apart, self.perturbations)

    def _rest(self, done: int, frames: int) -> tuple[Any, ...]:
        first_call = np.int32(done // self.sim.frames_per_call)
        return self.key, self.noise, first_call, frames, self._mesh, self.perturbations is not None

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


@partial(JitWithOptions, static_argnames=("members", "steps", "mesh"))
def _whole(
    sim: Simulator, history: Observation, key: Array, noise: PyTree, members: int, steps: int, mesh: Mesh | None
) -> Array:
    return _continue(sim, *_start(sim, history, members), key, noise, 0, steps, mesh)[1]


@partial(JitWithOptions, static_argnames="members")
def _start(sim: Simulator, history: Observation, members: int) -> tuple[PyTree, PyTree]:
    context, state = purely(sim, "encode")(history)
    return context, for_each_member(state, members)


@JitWithOptions
def _start_apart(sim: Simulator, history: Observation, perturbations: Array) -> tuple[None, PyTree]:
    """Members with different histories share no context, so each keeps its own in its state."""
    normalised = sim.binding.normalise(history.fields)

    def start(perturbation: Array) -> PyTree:
        return _start(sim, history._replace(fields=sim.binding.denormalise(normalised + perturbation[None])), 1)

    return None, jax.lax.map(start, perturbations)


@partial(JitWithOptions, static_argnames=("steps", "mesh", "apart"))
def _continue(
    sim: Simulator,
    context: PyTree,
    state: PyTree,
    key: Array,
    noise: PyTree,
    first_call: Int[Array, ""],
    steps: int,
    mesh: Mesh | None,
    apart: bool = False,
) -> tuple[PyTree, Float[Array, "member steps *space channel"]]:
    member_chunk = sim.limits.member_chunk if noise is None else None

    def on_a_device(shared: PyTree, state: PyTree) -> tuple[PyTree, Array]:
        sim, context, key, noise, first_call = shared

        def together(members: int, state: PyTree) -> tuple[PyTree, Array]:
            return _advance(sim, context, key, noise, first_call, steps, members, state)

        def alone(member: tuple[PyTree, PyTree]) -> tuple[PyTree, Array]:
            context, state = member
            state, frames = _advance(sim, context, key, noise, first_call, steps, 1, state)
            return (context, state), frames[0]

        # In turn: under `vmap`, every bound on memory inside would be multiplied by the members.
        advance = (lambda _, own: jax.lax.map(alone, own)) if apart else together
        return join_chunks(map_members(advance, len(jax.tree.leaves(state)[0]), state, member_chunk))

    if mesh is not None:
        # Unchecked, so that a network's loops may start from constants.
        on_a_device = jax.shard_map(
            on_a_device, mesh=mesh, in_specs=(P(), P(MEMBERS)), out_specs=P(MEMBERS), check_vma=False
        )
    return on_a_device((cast_kernels(sim), context, key, noise, first_call), state)


def _advance(
    sim: Simulator,
    context: PyTree,
    key: Array,
    noise: PyTree,
    first_call: Array,
    steps: int,
    members: int,
    state: PyTree,
) -> tuple[PyTree, Array]:
    def advance(state: PyTree, call: Array) -> tuple[PyTree, Array]:
        draws = sim.draw_noise(jax.random.fold_in(key, call), members)
        if noise is not None:
            draws = nearest_family(sim).replace_draws(sim, draws, jax.tree.map(lambda given: given[call], noise))
        state, frames = purely(sim, "advance")(context, state, draws)
        require_shape(frames, (members, sim.frames_per_call, ...), "advance must give (member, frame, ...)")
        return state, frames

    calls = first_call + jnp.arange(count_calls(sim, steps))
    turn = hoisted(advance, state, calls[0]) if takes_kernels(sim.precision) else advance
    # Rematerialised, so that a gradient keeps each call's state, not its activations.
    state, latents = jax.lax.scan(jax.checkpoint(turn, prevent_cse=False), state, calls)
    # The loop never reads decoded frames, so the last call's surplus is cut before it costs a decoding.
    latents = rearrange(latents, "call member frame ... -> member (call frame) ...")[:, :steps]
    latents = rearrange(latents, "member frame ... -> (member frame) ...")
    frames = map_frames(partial(purely(sim, "decode"), context), latents, sim.limits)
    require_shape(frames, (len(latents), ..., len(sim.names)), "decode must give (frame, *space, channel)")
    return state, rearrange(frames, "(member frame) ... -> member frame ...", member=members)
