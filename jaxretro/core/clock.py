"""The times of a trajectory's frames: their usual interval, and the steps that break it."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float

#: An adaptive solver saves a frame a little early or late. One step may be this far from the usual one,
_STEP_JITTER = 0.15
#: and the mean steps of two trajectories this far from each other.
_INTERVAL_JITTER = 0.06
#: The units of time that NetCDF files have. xarray picks the longest that fits, so it differs from file to file.
_SECONDS = {
    name: seconds
    for names, seconds in {
        "nanosecond ns": 1e-9,
        "microsecond us": 1e-6,
        "millisecond ms": 1e-3,
        "second sec s": 1,
        "minute min": 60,
        "hour hr h": 3600,
        "day d": 86400,
    }.items()
    for name in (*names.split(), names.split()[0] + "s")
}


def unit_of(units: str) -> str | None:
    """That of durations, for times in `hours since 2000-01-01` or the like. None if it converts to no other."""
    return next((word for word in units.lower().split()[:1] if word in _SECONDS), None)


def converted(interval: float, unit: str | None, wanted: str | None) -> float:
    """As it is, if either unit is unknown."""
    return interval * _SECONDS[unit] / _SECONDS[wanted] if unit in _SECONDS and wanted in _SECONDS else interval


def agree(interval: float, other: float) -> bool:
    return abs(interval - other) <= _INTERVAL_JITTER * max(interval, other)


def common_interval(intervals: Iterable[float | None]) -> float | None:
    """The longest of those that are known, as estimated from them all."""
    known = np.array([interval for interval in intervals if interval])
    return float(f"{np.median(known * np.round(known.max() / known)):.6g}") if len(known) else None


@dataclass(frozen=True, eq=False)
class Clock:
    """It is static under `jit`, where the times themselves cannot be read. So clocks that differ by jitter are equal.

    `interval` is None where the times tell nothing, as when all are zero.
    """

    times: Float[np.ndarray, " time"]
    interval: float | None

    @classmethod
    def of(cls, times: Float[np.ndarray, " time"]) -> "Clock":
        steps = _steps(times)
        rising = np.sort(steps[(steps > 0) & np.isfinite(steps)])
        if not len(rising) or (usual := rising[(len(rising) - 1) // 2]) <= _rounding(times):
            return cls(times, None)
        return cls(times, float(steps[cls(times, usual)._even].mean()))

    def __getitem__(self, frames: slice) -> "Clock":
        """A part keeps the pace of the whole, which a frame or two could not tell, unless it has one of its own."""
        part = Clock(self.times[frames], self.interval and self.interval * (frames.step or 1))
        return Clock.of(part.times) if part.interval and len(part.times) > 2 and not part._even.any() else part

    @cached_property
    def gaps(self) -> tuple[int, ...]:
        """The frames that do not come one interval after the one before."""
        return () if self.interval is None else tuple((np.flatnonzero(~self._even) + 1).tolist())

    def describe_gap(self, frame: int) -> str:
        step = float(self.times[frame]) - float(self.times[frame - 1])
        return f"frame {frame} comes {step:.4g} after frame {frame - 1}, not {self.interval:.4g}"

    @cached_property
    def _even(self) -> Bool[np.ndarray, " step"]:
        assert self.interval is not None
        return np.abs(_steps(self.times) - self.interval) <= _STEP_JITTER * self.interval + _rounding(self.times)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Clock) and self.gaps == other.gaps and agree(self.interval or 0, other.interval or 0)

    def __hash__(self) -> int:
        return hash(self.gaps)


def _steps(times: np.ndarray) -> np.ndarray:
    return np.diff(np.where(np.isfinite(times), times, np.nan).astype(np.float64))


def _rounding(times: np.ndarray) -> float:
    return float(np.spacing(np.abs(times[np.isfinite(times)]).max(initial=0)))
