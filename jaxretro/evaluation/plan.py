"""Which fields and frames all rows of an evaluation are scored on, and in what chunks."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import jax
import numpy as np
from jaxtyping import Array, Float, Int, Key

from jaxretro._util.errors import InputError, listing
from jaxretro.core.binding import Binding, Channel
from jaxretro.core.cells import cell_weights
from jaxretro.core.observation import checked_conditions
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory, require_one_grid
from jaxretro.evaluation.outside import Outside, cases_in
from jaxretro.forecast.ensembles import require_forecasts
from jaxretro.forecast.sizing import default_chunk
from jaxretro.forecast.starts import Case, plan_cases
from jaxretro.scores.bootstrap import FEWEST_TRAJECTORIES

#: Neighbouring blocks share frames, so the starts of one span this many forecasts' lengths.
_BLOCK_LENGTHS = 3
_MOST_BLOCKS = 12


@dataclass(frozen=True)
class EvaluationPlan:
    """
    Attributes:
        binding: the fields, and the grid if the data must be averaged down to it.
        grid: that of the scored frames.
        history: the frames of the data that every model can start from.
        stride: frames of the data from one scored frame to the next.
        cases: the forecasts that each row makes.
        chunk: scored frames at once. A forecast's last chunk is filled up, so each program is compiled for one shape.
        unit: the shortest chunk that holds whole network calls of every model.
        by_size: whether cells weigh by their size.
    """

    binding: Binding
    grid: tuple[int, ...]
    history: int
    stride: int
    cases: tuple[Case, ...]
    chunk: int
    unit: int
    by_size: bool = True

    @property
    def start(self) -> int:
        """The frames given to the first forecast."""
        return self.cases[0].start

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(case.steps for case in self.cases)

    @property
    def leads(self) -> Int[np.ndarray, " lead"]:
        return self.stride * np.arange(1, max(self.lengths) + 1)

    @property
    def by_trajectory(self) -> list[list[Case]]:
        return [list(cases) for _, cases in groupby(self.cases, lambda case: case.trajectory)]

    def blocks(self) -> list[int]:
        """For each case, which independent sample it is part of: its trajectory, or of a few long runs a block."""
        runs = self.by_trajectory
        counts = [_count_blocks(cases, self.stride) for cases in runs]
        if len(runs) == 1:  # too few for a verdict, maybe, but one would give intervals of no width
            counts = [max(counts[0], min(len(self.cases), 2))]
        elif len(runs) >= FEWEST_TRAJECTORIES or min(counts) < FEWEST_TRAJECTORIES:
            counts = [1] * len(runs)
        return [
            first + place * count // len(cases)
            for cases, count, first in zip(runs, counts, accumulate(counts, initial=0), strict=False)
            for place in range(len(cases))
        ]

    def keys(self, seed: int) -> list[Key[Array, ""]]:
        """For each case. The first of a trajectory does not depend on how many follow."""
        keys = []
        for first, *later in self.by_trajectory:
            key = jax.random.fold_in(jax.random.key(seed), first.trajectory)
            # Far from the numbers of network calls, which the first folds in.
            keys += [key, *(jax.random.fold_in(key, 2**30 + case.start) for case in later)]
        return keys

    def weights(self, trajectory: Trajectory) -> Float[np.ndarray, "*space"] | None:
        return cell_weights(self.binding.regrid(trajectory), self.by_size)

    def parts(self, index: int) -> list[range]:
        """The steps in each chunk of a case, counted from 0."""
        steps = range(self.cases[index].steps)
        return [steps[first : first + self.chunk] for first in steps[:: self.chunk]]

    def truth(self, trajectory: Trajectory, start: int, part: range) -> np.ndarray:
        """Reads one chunk. A short one is filled up with its last frame."""
        first, last = (start - 1 + self.stride * (step + 1) for step in (part[0], part[-1]))
        frames = np.asarray(self.binding.select(trajectory[first : last + 1 : self.stride]))
        return frames if len(part) == self.chunk else frames.take(range(self.chunk), axis=0, mode="clip")


def make_plan(
    models: Mapping[str, Simulator],
    data: Sequence[Trajectory],
    climate: Sequence[Trajectory],
    members: int,
    start: int | None,
    steps: int | None,
    starts: int | None = None,
    outside: Sequence[Outside] = (),
) -> EvaluationPlan:
    """Refuses models and data that cannot be scored together. Forecasts from `outside` set the starts."""
    if members < 2:
        raise InputError(f"members must be at least 2; got {members}")
    sims = list(models.values())
    for sim in sims:
        require_forecasts(sim)
        sim.binding.require_adapted(data[0])
    binding = _shared_fields(models, outside, data[0])
    methods = {(sim.binding.grid, sim.binding.resampling) for sim in sims}
    if len(methods) > 1 and any(grid != data[0].grid and method == "linear" for grid, method in methods):
        raise InputError(
            "one model interpolates the data to its grid and another does not, so they have no truth in common"
        )
    history, stride = frames_taken(sims)
    stride = math.lcm(stride, *(each.stride for each in outside))
    if outside:
        cases = cases_in(outside, data, history, stride, start, starts, steps)
    else:
        cases = plan_cases(data, history, stride, start, 1 if starts is None else starts, steps)
    require_suited(sims, binding, data, cases, climate)
    unit = math.lcm(stride, *(sim.time_stride * sim.frames_per_call for sim in sims)) // stride
    frames = [(members, sim.binding.regrid(data[0]).grid, sim.time_stride) for sim in sims]
    frames += [(max(each.members, members), each.grid, stride) for each in outside]
    most = min(default_chunk(count, (*grid, len(binding.names))) * own // stride for count, grid, own in frames)
    chunk = _chunk_length(most, [case.steps for case in cases], unit)
    return EvaluationPlan(binding, binding.regrid(data[0]).grid, history, stride, tuple(cases), chunk, unit)


def frames_taken(sims: Collection[Simulator]) -> tuple[int, int]:
    """The frames of the data that all can start from, and those from one frame that all predict to the next."""
    history = max((sim.binding.span(sim.history_length) for sim in sims), default=1)
    return history, math.lcm(*(sim.time_stride for sim in sims))


def require_suited(
    sims: Sequence[Simulator],
    binding: Binding,
    data: Sequence[Trajectory],
    cases: Sequence[Case],
    climate: Sequence[Trajectory],
) -> None:
    for case in {case.trajectory: case for case in reversed(cases)}.values():
        for sim in sims:
            checked_conditions(sim, data[case.trajectory][: case.start], sim.history_length)
    for trajectory in (*data, *climate):
        binding.locate(trajectory)
    for own in [sim.binding for sim in sims] or [
        binding
    ]:  # on each model's grid, since perturbations are drawn on that
        require_one_grid([own.regrid(trajectory) for trajectory in (*data, *climate)])


def _count_blocks(cases: list[Case], stride: int) -> int:
    spacing, length = (cases[-1].start - cases[0].start) / max(len(cases) - 1, 1), cases[0].steps * stride
    together = 1 if spacing >= length or not spacing else math.ceil(_BLOCK_LENGTHS * length / spacing)
    return min(len(cases) // together, _MOST_BLOCKS)


def _shared_fields(models: Mapping[str, Simulator], outside: Sequence[Outside], example: Trajectory) -> Binding:
    first, binding = next(((name, sim.binding) for name, sim in models.items()), (None, None))
    if binding is None:
        first, binding = outside[0].name, Binding(channels=tuple(Channel(name=name) for name in outside[0].names))
    for name, sim in models.items():
        if set(sim.names) != set(binding.names):
            raise InputError(f"{first} forecasts {listing(binding.names)}, but {name} forecasts {listing(sim.names)}")
    for each in outside:
        if missing := [name for name in binding.names if name not in each.names]:
            raise InputError(f"{first} forecasts {listing(binding.names)}, but {each.name} lacks {listing(missing)}")
    # Scores on different grids do not compare, so all rows take the coarsest.
    grids = [sim.binding.grid for sim in models.values() if sim.binding.grid]
    grids += [each.grid for each in outside if each.grid != example.grid]
    return dataclasses.replace(binding, grid=tuple(map(min, zip(*grids, strict=True))) or None)


def _chunk_length(most: int, lengths: Sequence[int], unit: int) -> int:
    """Of the multiples of `unit` up to a stream's usual chunk, the one that wastes least."""

    def cost(chunk: int) -> int:
        return sum(math.ceil(length / chunk) * (chunk + 1) for length in lengths)  # a launch counts as one frame

    return min(range(unit, max(most, unit) + 1, unit), key=cost)
