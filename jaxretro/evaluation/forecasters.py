"""The rows of an evaluation: simulators, and the references that any of them should beat."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from jaxretro.averaging import average_down
from jaxretro.binding import Binding
from jaxretro.data.spans import Spans
from jaxretro.forecast import default_chunk, spread, stream
from jaxretro.simulator import Simulator
from jaxretro.trajectory import Trajectory

Chunk = Float[Array, "member frame *space channel"]


class Forecaster(NamedTuple):
    """`chunks(history, frames, key)` forecasts those frames of the data, which follow the history evenly."""

    members: int
    chunks: Callable[[Trajectory, range, Key[Array, ""]], Iterator[Chunk]]


def simulator(sim: Simulator, binding: Binding, members: int, devices: Sequence[jax.Device]) -> Forecaster:
    members = members if sim.is_probabilistic else 1
    sim, _ = spread(sim, members, devices)  # once, and not for each trajectory
    order = np.array([sim.names.index(name) for name in binding.names])

    def chunks(history: Trajectory, frames: range, key: Array) -> Iterator[Chunk]:
        every, done = frames.step // sim.time_stride, 0
        for chunk in stream(sim, history, len(frames) * every, members=members, key=key, devices=devices):
            wanted = chunk[:, (every - 1 - done) % every :: every]
            done += chunk.shape[1]
            if wanted.size:
                wanted = average_down(wanted, binding.grid or (), first_axis=2)
                yield wanted if sim.names == binding.names else wanted[..., order]

    return Forecaster(members, chunks)


def persistence(binding: Binding) -> Forecaster:
    """The last given frame, for ever."""
    return Forecaster(1, lambda history, frames, _: _held(binding.select(history[-1:]), len(frames)))


def climatology(binding: Binding, climate: Sequence[Trajectory], members: int) -> Forecaster:
    """An ensemble of frames drawn at random from `climate`: it knows the flow's statistics, but not its state."""
    pool = Spans(climate, 1)

    def chunks(history: Trajectory, frames: range, key: Array) -> Iterator[Chunk]:
        draws = np.random.default_rng(np.asarray(jax.random.key_data(key))).integers(len(pool), size=members)
        return _held(np.concatenate([binding.select(pool[draw]) for draw in draws]), len(frames))

    return Forecaster(members, chunks)


def _held(members: Float[np.ndarray | Array, "member *space channel"], frames: int) -> Iterator[Chunk]:
    size = default_chunk(len(members), members.shape[1:])
    chunk = jnp.repeat(jnp.asarray(members)[:, None], min(size, frames), axis=1)
    return (chunk[:, : frames - done] for done in range(0, frames, size))
