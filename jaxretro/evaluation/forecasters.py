"""The rows of an evaluation: simulators, and the free baselines that any of them should beat."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from jaxretro._util.memory import Settings
from jaxretro.core.averaging import average_down
from jaxretro.core.binding import Binding, Channel
from jaxretro.core.simulator import Simulator
from jaxretro.core.spans import Spans
from jaxretro.core.trajectory import Trajectory
from jaxretro.evaluation.plan import EvaluationPlan
from jaxretro.forecast.ensembles import prepare
from jaxretro.forecast.sizing import limited

Chunk = Float[Array, "member frame *space channel"]


class Forecaster(NamedTuple):
    """`chunks(history, count, key)` gives `count` of the plan's chunks."""

    members: int
    chunks: Callable[[Trajectory, int, Key[Array, ""]], Iterator[Chunk]]


class Team(NamedTuple):
    """The devices that work on one trajectory, and the memory settings that fit them."""

    devices: Sequence[jax.Device]
    settings: Settings


def simulator(sim: Simulator, plan: EvaluationPlan, members: int, team: Team) -> Forecaster:
    members = members if sim.is_probabilistic else 1
    return Forecaster(members, partial(_streamer(sim, plan, team), members=members))


def perturbed(
    sim: Simulator, plan: EvaluationPlan, members: int, team: Team, climate: Spans, amplitude: float
) -> Forecaster:
    """A deterministic model, each member started from the history plus the scaled difference of two random frames.

    White noise would be damped in a step. Such a difference has the flow's own scales, and it keeps the linear
    constraints that all frames obey, such as zero divergence.
    """
    stream_from = _streamer(sim, plan, team)

    def chunks(history: Trajectory, count: int, key: Array) -> Iterator[Chunk]:
        frames = _draw_frames(climate, sim.binding, 2 * members, key)
        sim.binding.check_values(frames, "the frames that the perturbed row (--perturbation 0 omits it) draws from")
        return stream_from(history, count, key, 1, perturbations=_differences(frames, amplitude, sim.binding))

    return Forecaster(members, chunks)


def persistence(plan: EvaluationPlan) -> Forecaster:
    """The last given frame, for ever."""
    return Forecaster(1, lambda history, count, _: repeat(_held(plan.binding.select(history[-1:]), plan.chunk), count))


def climatology(plan: EvaluationPlan, members: int, climate: Spans) -> Forecaster:
    """An ensemble of frames drawn at random: it knows the flow's statistics, but not its state."""

    def chunks(history: Trajectory, count: int, key: Array) -> Iterator[Chunk]:
        return repeat(_held(_draw_frames(climate, plan.binding, members, key), plan.chunk), count)

    return Forecaster(members, chunks)


def _streamer(sim: Simulator, plan: EvaluationPlan, team: Team) -> Callable[..., Iterator[Chunk]]:
    """`stream` with the plan's chunks, frames, grid and order of fields."""
    every = plan.stride // sim.time_stride
    size = plan.chunk * every
    align = partial(_aligned, every=every, grid=plan.grid, order=tuple(map(sim.names.index, plan.binding.names)))
    is_aligned = (every, sim.names, sim.binding.grid) == (1, plan.binding.names, plan.binding.grid)

    def chunks(history: Trajectory, count: int, key: Array, members: int, perturbations: Any = None) -> Iterator[Chunk]:
        rollout = prepare(sim, history, count * size, members, key, None, team.devices, perturbations)
        forecast = limited(rollout, team.settings).chunks(count * size, size)
        return forecast if is_aligned else map(align, forecast)

    return chunks


@partial(jax.jit, static_argnames=("every", "grid", "order"))
def _aligned(chunk: Chunk, every: int, grid: tuple[int, ...], order: tuple[int, ...]) -> Array:
    return average_down(chunk[:, every - 1 :: every], grid, first_axis=2)[..., np.array(order)]


def _draw_frames(climate: Spans, binding: Binding, count: int, key: Array) -> Float[np.ndarray, "frame *space channel"]:
    draws = np.random.default_rng(np.asarray(jax.random.key_data(key))).integers(len(climate), size=count)
    frames = [np.asarray(binding.select(climate[draw])) for draw in draws]
    for draw, frame in zip(draws, frames, strict=True):
        require_finite(frame, binding.names, climate[draw].source)
    return np.concatenate(frames)


def require_finite(truth: Float[np.ndarray, "... channel"], names: Sequence[str], source: str) -> None:
    """Or the rows would be said to blow up."""
    Binding(channels=tuple(Channel(name=name) for name in names)).check_values(truth, source)


@partial(jax.jit, static_argnames="binding")
def _differences(frames: np.ndarray, amplitude: float, binding: Binding) -> Float[Array, "member *space channel"]:
    """Of pairs of frames, scaled to `amplitude` times the frames' standard deviation at each point."""
    normalised = binding.normalise(jnp.asarray(frames))
    return amplitude / 2**0.5 * (normalised[::2] - normalised[1::2])


@partial(jax.jit, static_argnames="frames")
def _held(members: Float[np.ndarray | Array, "member *space channel"], frames: int) -> Chunk:
    return jnp.repeat(members[:, None], frames, axis=1)
