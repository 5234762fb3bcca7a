"""What each row of an evaluation forecasts: simulators, outside forecasts, and the baselines of true frames."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import repeat
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Key

from jaxretro._util.memory import Settings
from jaxretro.core.averaging import Resampling
from jaxretro.core.binding import Binding, Channel
from jaxretro.core.calibration import Calibration
from jaxretro.core.cells import in_solid
from jaxretro.core.simulator import Simulator
from jaxretro.core.spans import Spans
from jaxretro.core.trajectory import Trajectory
from jaxretro.evaluation.measures import LEVEL, Chunk, Frames
from jaxretro.evaluation.outside import Outside
from jaxretro.evaluation.plan import EvaluationPlan
from jaxretro.evaluation.rows import Sampler
from jaxretro.forecast.perturbing import draw_frames, draw_perturbations
from jaxretro.forecast.sizing import limited
from jaxretro.forecast.starts import Case


class Task(NamedTuple):
    """A case, with the frames that it is given and its steps in each chunk."""

    case: Case
    history: Trajectory
    parts: list[range]
    key: Key[Array, ""]


class Part(NamedTuple):
    """One of the plan's chunks, and the bounds of the forecast's own interval if it has one."""

    members: Chunk
    bounds: tuple[Frames, Frames] | None = None


class Forecaster(NamedTuple):
    members: int
    parts: Callable[[Task], Iterator[Part]]


class Team(NamedTuple):
    """The devices that work on one case, and the memory settings that fit them."""

    devices: Sequence[jax.Device]
    settings: Settings


def simulator(sim: Simulator, sampler: Sampler, plan: EvaluationPlan, team: Team, climate: Spans) -> Forecaster:
    def parts(task: Task) -> Iterator[Part]:
        offsets = None
        if sampler.perturbation:
            offsets = draw_perturbations(sim.binding, climate, sampler.members, sampler.perturbation, task.key)
        calibration = sampler.calibration(sim, task.history)
        chunks = roll_out(sim, sampler, plan, team, task, offsets)
        # Its intervals are for single cells, and not for their means on a coarser grid.
        if not calibration or LEVEL not in calibration.levels or sim.binding.regrid(task.history).grid != plan.grid:
            return map(Part, chunks)
        own, every = calibration.of(plan.binding.names), plan.stride // sim.time_stride
        return (
            Part(chunk, _conformal(chunk, every * (part.start + 1 + np.arange(plan.chunk)), own))
            for part, chunk in zip(task.parts, chunks, strict=True)
        )

    return Forecaster(sampler.members, parts)


def roll_out(
    sim: Simulator, sampler: Sampler, plan: EvaluationPlan, team: Team, task: Task, offsets: ArrayLike | None
) -> Iterator[Chunk]:
    """`stream` with the plan's chunks, frames, grid and order of fields."""
    every = plan.stride // sim.time_stride
    size, history = plan.chunk * every, task.history
    steps = len(task.parts) * size
    rollout = sampler.prepare(sim, history, steps, task.key, team.devices, offsets)
    chunks = limited(rollout, team.settings).chunks(steps, size)
    if (every, sim.names, sim.binding.grid) == (1, plan.binding.names, plan.binding.grid):
        return chunks
    order, solid = tuple(map(sim.names.index, plan.binding.names)), sim.binding.regrid(history).solid
    return (_aligned(chunk, solid, every, plan.grid, order, "average") for chunk in chunks)


def outside(forecasts: Outside, plan: EvaluationPlan) -> Forecaster:
    names, level = plan.binding.names, forecasts.interval_at(LEVEL) if forecasts.grid == plan.grid else None

    def parts(task: Task) -> Iterator[Part]:
        solid = task.history.resized(forecasts.grid).solid
        for part in task.parts:
            leads = [plan.stride * (1 + min(part.start + step, part[-1])) for step in range(plan.chunk)]
            read = partial(forecasts.read, task.case, leads, names)
            chunk = jnp.asarray(read())
            if forecasts.grid != plan.grid:
                chunk = _aligned(chunk, solid, 1, plan.grid, tuple(range(len(names))), plan.binding.resampling)
            if level is None:
                yield Part(chunk)
            else:
                low, high = (jnp.asarray(read(ending, coverage=level)[0]) for ending in ("_lower", "_upper"))
                yield Part(chunk, (low, high))

    return Forecaster(forecasts.members, parts)


def persistence(plan: EvaluationPlan) -> Forecaster:
    """The last given frame, for ever."""
    return Forecaster(1, lambda task: repeat(Part(_held(plan.binding.select(task.history[-1:]), plan.chunk))))


def climatology(plan: EvaluationPlan, members: int, climate: Spans) -> Forecaster:
    """An ensemble of frames drawn at random: it knows the flow's statistics, but not its state."""

    def frame(drawn: Trajectory) -> Float[np.ndarray, "1 *space channel"]:
        values, solid = np.asarray(plan.binding.select(drawn)), plan.binding.regrid(drawn).solid
        require_finite(values, plan.binding.names, drawn.source)
        # Its obstacle may lie where the scored trajectory has fluid.
        return values if solid is None else in_solid(solid, values[0, ~solid].mean(axis=0), values)

    def parts(task: Task) -> Iterator[Part]:
        frames = [frame(drawn) for drawn in draw_frames(climate, members, task.key)]
        return repeat(Part(_held(np.concatenate(frames), plan.chunk)))

    return Forecaster(members, parts)


def require_finite(truth: Float[np.ndarray, "... channel"], names: Sequence[str], source: str) -> None:
    """Or the rows would be said to blow up."""
    Binding(channels=tuple(Channel(name=name) for name in names)).check_values(truth, source)


@partial(jax.jit, static_argnames=("every", "grid", "order", "resampling"))
def _aligned(
    chunk: Chunk,
    solid: Bool[ArrayLike, "*space"] | None,
    every: int,
    grid: tuple[int, ...],
    order: tuple[int, ...],
    resampling: Resampling,
) -> Array:
    def coarse(member: Frames) -> Frames:
        return jnp.asarray(Trajectory(member, solid=solid).resized(grid, resampling).fields)

    return jax.vmap(coarse)(chunk[:, every - 1 :: every])[..., np.array(order)]


@partial(jax.jit, static_argnames="calibration")
def _conformal(chunk: Chunk, leads: np.ndarray, calibration: Calibration) -> tuple[Frames, Frames]:
    return calibration.interval(chunk, leads, LEVEL)


@partial(jax.jit, static_argnames="frames")
def _held(members: Float[np.ndarray | Array, "member *space channel"], frames: int) -> Chunk:
    return jnp.repeat(members[:, None], frames, axis=1)
