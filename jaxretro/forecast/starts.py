"""From which frames of some trajectories forecasts start, and how far they go."""

import logging
from collections.abc import Sequence
from statistics import median_low
from typing import NamedTuple

import numpy as np

from jaxretro._util.errors import InputError
from jaxretro.core.trajectory import Trajectory
from jaxretro.scores.bootstrap import FEWEST_TRAJECTORIES

log = logging.getLogger(__name__)


class Case(NamedTuple):
    """One forecast, of `steps` frames from `data[trajectory][:start]`."""

    trajectory: int
    start: int
    steps: int


def plan_cases(
    data: Sequence[Trajectory], history: int, stride: int, start: int | None, starts: int, steps: int | None
) -> list[Case]:
    """Forecasts that the data has the truth for, in the order of their trajectories and starts. None crosses a gap.

    Args:
        data: the trajectories.
        history: the frames of the data that a forecast starts from.
        stride: the frames of the data in one step.
        start: the frames given to the first forecast of each trajectory; by default, as few as possible.
        starts: the forecasts in each trajectory, evenly spaced. One that is too short for them has fewer.
        steps: at most so many. By default a lone forecast goes to the end, and each of several overlaps half the next.
            Six or more in a lone trajectory do not overlap, so that each can be scored as a sample.
    """
    for name, count in {"start": start, "starts": starts, "steps": steps}.items():
        if count is not None and (not isinstance(count, int | np.integer) or count < 1):
            raise InputError(f"{name} must be a whole number of at least 1; got {count!r}")
    first = start or (_first_start(data, history, stride) if starts == 1 else history)
    for trajectory in data:
        if len(trajectory) < first + stride:
            raise InputError(
                f"{trajectory.source} has {len(trajectory)} frames, but scoring one takes {first + stride}"
            )
    if starts == 1:
        return [Case(index, first, _steps_from(each, history, stride, first, steps)) for index, each in enumerate(data)]

    rooms = [_rooms(trajectory, history, stride, first) for trajectory in data]
    room = median_low(sum(map(len, own)) for own in rooms)
    is_sampled = len(data) == 1 and starts >= FEWEST_TRAJECTORIES
    steps = steps or max(room // stride // starts if is_sampled else 2 * room // stride // (starts + 1), 1)
    planned = [_spaced(index, own, stride, starts, steps) for index, own in enumerate(rooms)]
    if all(len(cases) == 1 for cases in planned):
        raise InputError(f"forecasts of {steps} steps fill the trajectories, so {starts} starts need fewer steps")
    if short := [cases for cases in planned if len(cases) < starts]:
        log.warning(
            "%d of %d trajectories have room for fewer than %d starts of %d steps: %s has %d",
            *(len(short), len(data), starts, steps, data[short[0][0].trajectory].source, len(short[0])),
        )
    return [case for cases in planned for case in cases]


def _first_start(data: Sequence[Trajectory], history: int, stride: int) -> int:
    """At which no trajectory has a gap in its history or its first step. If there is none, the first of all."""
    starts = range(history, min(map(len, data)) - stride + 1)
    clear = (start for start in starts if not any(each.gaps(range(start - history, start + stride)) for each in data))
    return next(clear, history)


def _steps_from(trajectory: Trajectory, history: int, stride: int, start: int, most: int | None) -> int:
    if gaps := trajectory.gaps(range(start - history, start + stride)):
        raise InputError(f"{trajectory.source} has a gap where its forecast starts: {gaps[0]}; choose another start")
    stop = trajectory.stretch_at(start).stop
    steps = len(range(start - 1 + stride, stop, stride)[:most])
    if stop < len(trajectory) and steps != most:
        log.warning("%s is scored only up to a gap: %s", trajectory.source, trajectory.gaps(range(start, stop + 1))[0])
    return steps


def _rooms(trajectory: Trajectory, history: int, stride: int, first: int) -> list[range]:
    """The frames of each stretch that can be predicted."""
    rooms = [range(max(stretch.start + history, first), stretch.stop) for stretch in trajectory.stretches]
    if not (rooms := [room for room in rooms if len(room) >= stride]):
        raise InputError(
            f"{trajectory.source} has no {history + stride} frames without a gap for a forecast to start in"
        )
    return rooms


def _spaced(trajectory: int, rooms: list[range], stride: int, starts: int, steps: int) -> list[Case]:
    steps = min(steps, max(map(len, rooms)) // stride)
    possible = np.concatenate([np.arange(room.start, room.stop - steps * stride + 1) for room in rooms])
    chosen = possible[np.linspace(0, len(possible) - 1, min(starts, len(possible))).round().astype(int)]
    return [Case(trajectory, start, steps) for start in chosen.tolist()]
