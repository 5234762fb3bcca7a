"""Which fields and frames all rows of an evaluation are scored on, and in what chunks."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Int

from jaxretro._util.errors import InputError, listing
from jaxretro.core.binding import Binding
from jaxretro.core.observation import checked_conditions
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory, require_one_grid
from jaxretro.forecast.ensembles import require_forecasts
from jaxretro.forecast.sizing import default_chunk

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EvaluationPlan:
    """
    Attributes:
        binding: the fields, and the grid if the data must be averaged down to it.
        grid: that of the scored frames.
        start: frames given.
        stride: frames of the data from one scored frame to the next.
        lengths: scored frames of each trajectory, which end at its first gap in time.
        chunk: scored frames at once. A trajectory's last chunk is filled up, so each program is compiled for one shape.
        unit: the shortest chunk that holds whole network calls of every model.
    """

    binding: Binding
    grid: tuple[int, ...]
    start: int
    stride: int
    lengths: tuple[int, ...]
    chunk: int
    unit: int

    @property
    def leads(self) -> Int[np.ndarray, " lead"]:
        return self.stride * np.arange(1, max(self.lengths) + 1)

    def parts(self, index: int) -> list[range]:
        """The steps in each chunk of a trajectory, counted from 0."""
        steps = range(self.lengths[index])
        return [steps[first : first + self.chunk] for first in steps[:: self.chunk]]

    def truth(self, trajectory: Trajectory, part: range) -> np.ndarray:
        """Reads one chunk. A short one is filled up with its last frame."""
        first, last = (self.start - 1 + self.stride * (step + 1) for step in (part[0], part[-1]))
        frames = np.asarray(self.binding.select(trajectory[first : last + 1 : self.stride]))
        return frames if len(part) == self.chunk else frames.take(range(self.chunk), axis=0, mode="clip")


def make_plan(
    models: Mapping[str, Simulator],
    data: Sequence[Trajectory],
    climate: Sequence[Trajectory],
    members: int,
    start: int | None,
    steps: int | None,
) -> EvaluationPlan:
    """Refuses models and data that cannot be scored together."""
    if members < 2 or (steps is not None and steps < 1) or (start is not None and start < 1):
        raise InputError(f"members must be at least 2, and start and steps at least 1; got {members}, {start}, {steps}")
    sims = list(models.values())
    for sim in sims:
        require_forecasts(sim)
        sim.binding.require_adapted(data[0])
    binding = _shared_fields(models)
    methods = {(sim.binding.grid, sim.binding.resampling) for sim in sims}
    if len(methods) > 1 and any(grid != data[0].grid and method == "linear" for grid, method in methods):
        raise InputError(
            "one model interpolates the data to its grid and another does not, so they have no truth in common"
        )
    history = max(sim.binding.span(sim.history_length) for sim in sims)
    stride = math.lcm(*(sim.time_stride for sim in sims))
    start = start or _first_start(data, history, stride)
    for trajectory in data:
        if len(trajectory) < start + stride:
            raise InputError(
                f"{trajectory.source} has {len(trajectory)} frames, but scoring one takes {start + stride}"
            )
        for sim in sims:
            checked_conditions(sim, trajectory[:start], sim.history_length)
        if gaps := trajectory.gaps(range(start - history, start + stride)):
            raise InputError(
                f"{trajectory.source} has a gap where its forecast starts: {gaps[0]}; choose another start"
            )
    for trajectory in (*data, *climate):
        binding.locate(trajectory)
    for sim in sims:  # on each model's own grid, since perturbations are drawn on that
        require_one_grid([sim.binding.regrid(trajectory) for trajectory in (*data, *climate)])

    stops = [trajectory.stretch_at(start).stop for trajectory in data]
    lengths = tuple(len(range(start - 1 + stride, stop, stride)[:steps]) for stop in stops)
    for trajectory, stop, length in zip(data, stops, lengths, strict=True):
        if stop < len(trajectory) and length != steps:
            log.warning(
                "%s is scored only up to a gap: %s", trajectory.source, trajectory.gaps(range(start, stop + 1))[0]
            )
    unit = math.lcm(stride, *(sim.time_stride * sim.frames_per_call for sim in sims)) // stride
    chunk = _chunk_length(sims, data[0], members, stride, lengths, unit)
    return EvaluationPlan(binding, binding.regrid(data[0]).grid, start, stride, lengths, chunk, unit)


def _first_start(data: Sequence[Trajectory], history: int, stride: int) -> int:
    """At which no trajectory has a gap in its history or its first step. If there is none, the first of all."""
    starts = range(history, min(map(len, data)) - stride + 1)
    clear = (start for start in starts if not any(each.gaps(range(start - history, start + stride)) for each in data))
    return next(clear, history)


def _shared_fields(models: Mapping[str, Simulator]) -> Binding:
    first, binding = next((name, sim.binding) for name, sim in models.items())
    for name, sim in models.items():
        if set(sim.names) != set(binding.names):
            raise InputError(f"{first} forecasts {listing(binding.names)}, but {name} forecasts {listing(sim.names)}")
    # Scores on different grids do not compare, so all rows take the coarsest.
    grids = [sim.binding.grid for sim in models.values() if sim.binding.grid]
    return dataclasses.replace(binding, grid=tuple(map(min, zip(*grids, strict=True))) or None)


def _chunk_length(
    sims: list[Simulator], example: Trajectory, members: int, stride: int, lengths: Sequence[int], unit: int
) -> int:
    """Of the multiples of `unit` up to a stream's usual chunk, the one that wastes least."""
    most = min(
        default_chunk(members, (*sim.binding.regrid(example).grid, len(sim.names))) * sim.time_stride // stride
        for sim in sims
    )

    def cost(chunk: int) -> int:
        return sum(math.ceil(length / chunk) * (chunk + 1) for length in lengths)  # a launch counts as one frame

    return min(range(unit, max(most, unit) + 1, unit), key=cost)
