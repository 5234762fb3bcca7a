"""The forecasts of one file: which they are, checked before any runs, and their chunks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from jaxretro._util.devices import local_devices
from jaxretro._util.errors import InputError
from jaxretro.core.calibration import Calibration
from jaxretro.core.observation import checked_conditions
from jaxretro.core.simulator import Simulator
from jaxretro.core.symmetries import Symmetries
from jaxretro.core.trajectory import Trajectory, require_one_grid
from jaxretro.forecast.ensembles import as_calibrated, require_forecasts, stream
from jaxretro.forecast.starts import plan_cases
from jaxretro.forecast.summaries import Contents

_MEMBERS = 16
_TRAJECTORY_STREAM = 2**31 - 1  # no network call has this number


class Source(NamedTuple):
    """A trajectory on the simulator's grid, with its number in the data, and the simulator as bound to it."""

    number: int
    trajectory: Trajectory
    sim: Simulator
    starts: tuple[int, ...]
    calibration: Calibration | None

    def frames(self, start: int, steps: range) -> Int[np.ndarray, " step"]:
        """Those of the data that these steps predict. Steps count from 0."""
        return start - 1 + self.sim.time_stride * np.arange(steps.start + 1, steps.stop + 1)

    def truth(self, start: int, steps: range) -> Float[np.ndarray, "frame *space channel"] | None:
        """As far as the data goes on evenly. Solid cells are NaN."""
        frames = self.frames(start, steps)
        if not len(frames := frames[frames < self.trajectory.stretch_at(start - 1).stop]):
            return None
        fields = self.trajectory[frames[0] : frames[-1] + 1 : self.sim.time_stride].fields
        return np.asarray(fields)[..., self.sim.binding.locate(self.trajectory)]


@dataclass(frozen=True)
class Collection:
    """`dimensions` has the sizes of `trajectory` and `start`, where they are no scalars."""

    sources: Sequence[Source]
    dimensions: dict[str, int]
    steps: int
    members: int
    seed: int
    perturbation: float
    climate: Sequence[Trajectory] | None
    symmetries: bool | Symmetries | Mapping[str, Any]
    contents: Contents
    memory_gb: float | None

    def __len__(self) -> int:
        return len(self.sources) * len(self.sources[0].starts)

    def __iter__(self) -> Iterator[tuple[tuple[int, ...], Source, int]]:
        """Each forecast's place along `dimensions`, its source and its start."""
        for row, source in enumerate(self.sources):
            for column, start in enumerate(source.starts):
                yield tuple({"trajectory": row, "start": column}[name] for name in self.dimensions), source, start

    def chunks(self, source: Source, start: int) -> Iterator[Float[Array, "member frame *space channel"]]:
        key = jax.random.key(self.seed)
        if source.number:  # the first is `rollout`'s with the seed's own key
            key = jax.random.fold_in(jax.random.fold_in(key, _TRAJECTORY_STREAM), source.number)
        return stream(
            source.sim,
            source.trajectory[:start],
            self.steps,
            members=self.members,
            key=key,
            perturbation=self.perturbation,
            climate=self.climate,
            symmetries=self.symmetries,
            devices=local_devices(),
            memory_gb=self.memory_gb,
        )


def collect(
    sim: Simulator,
    data: Trajectory | Sequence[Trajectory],
    *,
    trajectory: int | Sequence[int] | None = None,
    start: int | None = None,
    starts: int | None = None,
    steps: int | None = None,
    members: int | None = None,
    seed: int = 0,
    perturbation: float | None = None,
    climate: Sequence[Trajectory] | None = None,
    symmetries: bool | Symmetries | Mapping[str, Any] | None = None,
    memory_gb: float | None = None,
    **contents: Any,
) -> Collection:
    """Checks the arguments of `forecast_dataset`, and fills in their defaults. It reads no frames."""
    require_forecasts(sim)
    require_counts(seed, start=start, starts=starts, steps=steps, members=members)
    if isinstance(data, Trajectory):
        data, trajectory = [data], 0 if trajectory is None else trajectory
    perturbation, symmetries = as_calibrated(sim, members or _MEMBERS, perturbation, symmetries)
    members = members or (_MEMBERS if sim.is_probabilistic or perturbation or symmetries else 1)

    numbers = _numbers(trajectory, len(data))
    chosen = [data[number] for number in numbers]
    first = sim.bind(chosen[0])  # a foundation model takes its fields from that; the time stride may differ
    sims = [first.bind(each) for each in chosen]
    chosen = [own.binding.regrid(each) for own, each in zip(sims, chosen, strict=True)]
    _require_one_layout(chosen)
    planned, steps = (_spaced if starts and starts > 1 else _lone)(sims, chosen, start, starts or 1, steps)
    sources = [
        Source(number, each, own, at, own.calibration_for(each, perturbation, symmetries) if members > 1 else None)
        for number, each, own, at in zip(numbers, chosen, sims, planned, strict=True)
    ]
    dimensions = {} if isinstance(trajectory, int | np.integer) else {"trajectory": len(sources)}
    dimensions |= {} if starts is None else {"start": len(planned[0])}
    calibration = next((source.calibration for source in sources if source.calibration), None)
    if perturbation and climate is None:  # opened once, and not for each forecast
        climate = chosen[0].dataset.split("train")
    checked = Contents.checked(sims[0].names, members, calibration, **contents)
    return Collection(
        sources, dimensions, steps, members, int(seed), perturbation, climate, symmetries, checked, memory_gb
    )


def require_counts(seed: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int | np.integer) or count < 1):
            raise InputError(f"{name} must be a whole number of at least 1; got {count!r}")
    if not isinstance(seed, int | np.integer) or not -(2**63) <= seed < 2**63:
        raise InputError(f"seed must be a whole number of at most 64 bits; got {seed!r}")


def _numbers(wanted: int | Sequence[int] | None, count: int) -> list[int]:
    numbers = np.unique(range(count) if wanted is None else wanted)
    if not len(numbers):
        raise InputError("there are no trajectories to forecast")
    if wrong := [number for number in numbers.tolist() if type(number) is not int or not 0 <= number < count]:
        raise InputError(f"there is no trajectory {wrong[0]!r}: the data has {count}, counted from 0")
    return numbers.tolist()


def _require_one_layout(data: Sequence[Trajectory]) -> None:
    require_one_grid(data)
    first = data[0]
    for other in data[1:]:
        points = zip(first.coordinates.values(), other.coordinates.values(), strict=False)
        if first.axes != other.axes or not all(np.allclose(*pair, rtol=1e-5, atol=0) for pair in points):
            raise InputError(f"{first.source} and {other.source} have different grid points; forecast them apart")
        if first.dataset.attributes != other.dataset.attributes:
            raise InputError(f"{first.source} and {other.source} have different units or names; forecast them apart")


def _lone(
    sims: Sequence[Simulator], data: Sequence[Trajectory], start: int | None, _: int, steps: int | None
) -> tuple[list[tuple[int, ...]], int]:
    """One start in each trajectory, and the steps. Unlike a scored forecast, these may go past the data's end."""
    planned, longest = [], 0
    for sim, trajectory in zip(sims, data, strict=True):
        given = sim.binding.span(sim.history_length)
        at = start or given + next((frames.start for frames in trajectory.stretches if len(frames) > given), 0)
        if at > len(trajectory):
            raise InputError(f"{trajectory.source} has {len(trajectory)} frames, so a forecast cannot start from {at}")
        checked_conditions(sim, trajectory[:at], sim.history_length)
        if gaps := trajectory.gaps(range(at - given, at)):
            raise InputError(f"{trajectory.source} has a gap in the history: {gaps[-1]}; start at another frame")
        planned.append((at,))
        longest = max(longest, (trajectory.stretch_at(at - 1).stop - at) // sim.time_stride)
    if not (steps or longest):
        raise InputError(
            f"{trajectory.source} ends, or has a gap, after the {at} frames given; say how many steps to forecast"
        )
    return list(planned), steps or longest


def _spaced(
    sims: Sequence[Simulator], data: Sequence[Trajectory], start: int | None, starts: int, steps: int | None
) -> tuple[list[tuple[int, ...]], int]:
    """The starts that `evaluate` takes."""
    sim = sims[0]
    cases = plan_cases(data, sim.binding.span(sim.history_length), sim.time_stride, start, starts, steps)
    planned: list[tuple[int, ...]] = [() for _ in data]
    for case in cases:
        planned[case.trajectory] += (case.start,)
    for trajectory, own in zip(data, planned, strict=True):
        checked_conditions(sim, trajectory[: own[0]], sim.history_length)
        if len(own) != len(planned[0]):
            raise InputError(
                f"{data[0].source} has room for {len(planned[0])} starts and {trajectory.source} for {len(own)}, but a "
                "file takes as many from each; ask for fewer starts or steps"
            )
    return planned, steps or max(case.steps for case in cases)
