"""Ensemble forecasts, whole or in chunks."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike, Float, Int, Key, PyTree

from jaxretro.compilation import jit_with_options
from jaxretro.errors import InputError
from jaxretro.layers.chunks import map_frames
from jaxretro.layers.hoisting import hoisted
from jaxretro.layers.limits import LIMITS, tracing_with
from jaxretro.layers.precision import cast_kernels, takes_kernels
from jaxretro.members import MEMBERS, for_each_member, join_chunks, largest_divisor, map_members
from jaxretro.purity import purely
from jaxretro.simulator import Observation, Simulator
from jaxretro.trajectory import Trajectory

# The default size of a streamed chunk, in float32 values over all members: 64 MiB.
_CHUNK_VALUES = 2**24
_CHUNK_FRAMES = 64


def rollout(
    sim: Simulator,
    history: Trajectory,
    steps: int,
    *,
    members: int | None = None,
    key: Key[Array, ""] | None = None,
    noise: PyTree = None,
    devices: Sequence[jax.Device] | None = None,
) -> Float[Array, "member steps *space channel"]:
    """Forecasts `steps` frames in physical units, at the simulator's time stride and with its channels.

    It is one compiled program, and composes with `jax.jit`, `jax.vmap` and `jax.grad`.

    Args:
        sim: the simulator.
        history: frames at the data's own rate; those that the simulator needs are taken from the end.
        steps: how many frames to predict.
        members: 1 by default, or as many as `noise` holds. More than one needs a probabilistic simulator.
        key: the source of randomness, `jax.random.key(0)` by default. Member k's noise does not depend on `members`.
        noise: replaces the random draws: `sim.draw_noise` stacked over network calls, usually `(call, member, noise)`.
            Draws that it leaves out, such as Walrus's jitter, still come from `key`.
        devices: as many of these as divide `members` share them. With `noise`, all members run together on one.
    """
    sim, observation, members, key, mesh = _prepare(sim, history, steps, members, key, noise, devices)
    return _rollout(sim, observation, key, noise, members=members, steps=steps, mesh=mesh)


def stream(
    sim: Simulator,
    history: Trajectory,
    steps: int,
    *,
    members: int | None = None,
    key: Key[Array, ""] | None = None,
    noise: PyTree = None,
    chunk: int | None = None,
    devices: Sequence[jax.Device] | None = None,
    perturbations: Float[ArrayLike, "member *space channel"] | None = None,
) -> Iterator[Float[Array, "member frame *space channel"]]:
    """Yields the forecast of `rollout` in chunks of frames, in memory that does not grow with `steps`.

    `chunk` is rounded up to whole network calls. By default a chunk holds about 64 MiB, and at most 64 frames.

    `perturbations` make an ensemble of a deterministic simulator: each member starts from the history with its own
    added to every frame. They are in the units of `sim.binding.normalise`, where no value is out of a field's domain.
    """
    sim, observation, members, key, mesh = _prepare(sim, history, steps, members, key, noise, devices, perturbations)
    chunk = default_chunk(members, observation.fields.shape[1:]) if chunk is None else chunk
    _require_count("chunk", chunk)
    size = _calls(sim, chunk) * sim.frames_per_call
    apart = perturbations is not None

    def chunks() -> Iterator[Array]:
        context, state = _start_apart(sim, observation, perturbations) if apart else _start(sim, observation, members)
        for done in range(0, steps, size):
            first_call, count = done // sim.frames_per_call, min(size, steps - done)
            state, frames = _continue(sim, context, state, key, noise, first_call, count, mesh, apart)
            yield frames
            del frames

    return chunks()  # not a generator itself, so that bad arguments are refused at the call


@jax.jit
def first_nonfinite(forecast: Float[ArrayLike, "member steps ..."]) -> Int[Array, " member"]:
    """For each member, the first step with a non-finite value, counted from 1; or 0 if there is none."""
    broken = ~jnp.isfinite(jnp.asarray(forecast)).reshape(*np.shape(forecast)[:2], -1).all(axis=2)
    return jnp.where(broken.any(axis=1), broken.argmax(axis=1) + 1, 0)


def spread(sim: Simulator, members: int, devices: Sequence[jax.Device] | None) -> tuple[Simulator, Mesh | None]:
    """The simulator on the devices that will share its members, and their mesh if there are several."""
    if devices is None:
        return sim, None
    mesh = Mesh(np.array(devices[: largest_divisor(members, len(devices))]), (MEMBERS,))
    return (
        (jax.device_put(sim, NamedSharding(mesh, P())), mesh)
        if mesh.size > 1
        else (jax.device_put(sim, devices[0]), None)
    )


def default_chunk(members: int, frame_shape: tuple[int, ...]) -> int:
    return min(max(_CHUNK_VALUES // (members * math.prod(frame_shape)), 1), _CHUNK_FRAMES)


def _prepare(
    sim: Simulator,
    history: Trajectory,
    steps: int,
    members: int | None,
    key: Array | None,
    noise: PyTree,
    devices: Sequence[jax.Device] | None,
    perturbations: ArrayLike | None = None,
) -> tuple[Simulator, Observation, int, Array, Mesh | None]:
    if not isinstance(history, Trajectory):
        raise TypeError(f"history must be a Trajectory, not {type(history).__name__}; wrap it: Trajectory(array, ...)")
    sim = sim.bind(history)
    if members is None:
        members = 1 if noise is None else sim.members_in(noise)
    _require_count("steps", steps)
    _require_count("members", members)
    if members > 1 and not sim.is_probabilistic:
        raise InputError(f"a deterministic simulator has one member, not {members}; retrofit it to get an ensemble")
    if noise is not None:
        _check_noise(sim, noise, members, _calls(sim, steps), has_key=key is not None)
    observation = sim.observe(history, sim.history_length)
    if not isinstance(observation.fields, jax.core.Tracer):
        sim.binding.check_values(np.asarray(observation.fields), history.source)
    if perturbations is not None:
        members = _count_perturbations(sim, np.shape(perturbations), observation.fields.shape[1:])
    sim, mesh = spread(sim, 1 if noise is not None else members, devices)
    return sim, observation, members, jax.random.key(0) if key is None else key, mesh


def _count_perturbations(sim: Simulator, shape: tuple[int, ...], frame_shape: tuple[int, ...]) -> int:
    if sim.is_probabilistic:
        raise InputError("perturbations are for a deterministic simulator; this one draws its own members")
    if shape[1:] != frame_shape or not shape[0]:
        raise InputError(f"perturbations must be one frame of shape {frame_shape} for each member; got {shape}")
    return shape[0]


def _require_count(name: str, value: Any) -> None:
    if not isinstance(value, int | np.integer) or value < 1:
        raise InputError(f"{name} must be a whole number of at least 1; got {value!r}")


def _check_noise(sim: Simulator, noise: PyTree, members: int, calls: int, has_key: bool) -> None:
    if any(np.shape(draws)[:1] < (calls,) for draws in jax.tree.leaves(noise)):
        raise InputError(f"noise must have a first axis of {calls} network calls; got {jax.tree.map(np.shape, noise)}")
    given = jax.tree.map(lambda draws: jax.ShapeDtypeStruct(draws.shape[1:], draws.dtype), noise)
    drawn = jax.eval_shape(lambda: sim.draw_noise(jax.random.key(0), members))
    jax.eval_shape(sim.replace_draws, drawn, given)
    if has_key and len(jax.tree.leaves(given)) == len(jax.tree.leaves(drawn)):
        raise InputError("give either key or noise, not both")


def _calls(sim: Simulator, frames: int) -> int:
    return -(-frames // sim.frames_per_call)


@partial(jit_with_options, static_argnames=("members", "steps", "mesh"))
def _rollout(
    sim: Simulator, history: Observation, key: Array, noise: PyTree, members: int, steps: int, mesh: Mesh | None
) -> Array:
    return _continue(sim, *_start(sim, history, members), key, noise, 0, steps, mesh)[1]


@partial(jax.jit, static_argnames="members")
def _start(sim: Simulator, history: Observation, members: int) -> tuple[PyTree, PyTree]:
    with tracing_with(LIMITS, sim.limits):
        context, state = purely(sim, "encode")(history)
    return context, for_each_member(state, members)


@jax.jit
def _start_apart(sim: Simulator, history: Observation, perturbations: Array) -> tuple[None, PyTree]:
    """Members with different histories share no context, so each keeps its own in its state."""
    normalised = sim.binding.normalise(history.fields)

    def start(perturbation: Array) -> PyTree:
        return _start(sim, history._replace(fields=sim.binding.denormalise(normalised + perturbation[None])), 1)

    return None, jax.lax.map(start, perturbations)


@partial(jit_with_options, static_argnames=("steps", "mesh", "apart"))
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
    limits = sim.limits if noise is None else dataclasses.replace(sim.limits, member_chunk=None)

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
        return join_chunks(map_members(advance, len(jax.tree.leaves(state)[0]), state, limits))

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
            draws = sim.replace_draws(draws, jax.tree.map(lambda given: given[call], noise))
        return purely(sim, "advance")(context, state, draws)

    calls = first_call + jnp.arange(_calls(sim, steps))
    turn = hoisted(advance, state, calls[0]) if takes_kernels(sim.precision) else advance
    # Rematerialised, so that a gradient keeps each call's state, not its activations.
    state, latents = jax.lax.scan(jax.checkpoint(turn, prevent_cse=False), state, calls)
    # The loop never reads decoded frames, so the last call's surplus is cut before it costs a decoding.
    latents = rearrange(latents, "call member frame ... -> member (call frame) ...")[:, :steps]
    latents = rearrange(latents, "member frame ... -> (member frame) ...")
    frames = map_frames(partial(purely(sim, "decode"), context), latents)
    return state, rearrange(frames, "(member frame) ... -> member frame ...", member=members)
