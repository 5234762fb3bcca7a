"""Which of the truth's frames a forecast from elsewhere predicts, by whichever coordinates it has."""

import re
from collections.abc import Mapping

import numpy as np
import xarray as xr
from jaxtyping import Float, Int
from xarray.coders import CFDatetimeCoder

from jaxretro._util.errors import InputError
from jaxretro.core.trajectory import Trajectory

#: Names for the time of the last given frame, and for the time or the frames since then.
REFERENCE_TIMES = "forecast_reference_time", "init_time", "initial_time", "start_time", "init"
PERIODS = "forecast_period", "prediction_timedelta", "lead_time", "leadtime"
LEADS = "lead", "step"

_SECONDS: dict[str, float] = {"d": 86400, "day": 86400, "h": 3600, "hr": 3600, "hour": 3600, "min": 60, "minute": 60}
_SECONDS |= {"s": 1, "sec": 1, "second": 1, "millisecond": 1e-3, "microsecond": 1e-6}
_JITTER = 0.15  # of the time between frames


def find_frames(
    labels: Mapping[str, xr.Variable], count: int, truth: Trajectory, start: int | None, usual: int, stride: int
) -> tuple[int, Int[np.ndarray, " lead"], bool]:
    """The frames that one forecast was given; the index of each that it predicts, or -1 where the truth has none; and
    whether the first is known, and not guessed.

    Args:
        labels: its coordinates and attributes, each one value or one for each lead.
        count: its leads.
        truth: its trajectory.
        start: the frames given according to the user, which count where the forecast does not tell.
        usual: the frames given if nothing tells.
        stride: that of the simulators beside it.
    """

    def find(names: tuple[str, ...], ndim: int) -> xr.Variable | None:
        return next((labels[name] for name in names if name in labels and labels[name].ndim == ndim), None)

    reference = find((*REFERENCE_TIMES, "time"), 0)
    given = _whole(find(("frames_given",) if reference is not None else ("frames_given", "start"), 0))
    reference = find(("start",), 0) if reference is None else reference
    if given is None and reference is not None:
        given = 1 + int(_frames_at(_times(reference, truth).reshape(1), truth, "a forecast starts at")[0])
    valid, numbered, period, lead = (
        find(("valid_time", "time"), 1),
        find(("frame",), 1),
        find(PERIODS, 1),
        find(LEADS, 1),
    )
    if lead is not None and (lead.dtype.kind not in "iu" or "units" in lead.attrs):
        period, lead = lead if period is None else period, None

    is_known = given is not None or start is not None
    if numbered is not None:
        frames = np.nan_to_num(numbered.values, nan=-1).astype(int)
        if given is not None and lead is not None and len(set((frames + 1 - given) / np.maximum(lead.values, 1))) > 1:
            raise InputError(f"its `lead` and its `frame` disagree on a forecast that is given {given} frames")
        frames[frames >= len(truth)] = -1
        if valid is not None and truth.interval is not None:
            _require_times(_times(valid, truth)[frames >= 0], frames[frames >= 0], truth)
            if reference is not None and period is not None and count:
                ends = _times(reference, truth) + _times(period, truth, since=False)
                if np.abs(ends - _times(valid, truth)).max() > _tolerance(truth):
                    raise InputError("its times are not those of its starts plus its lead times")
    elif valid is not None:
        frames = _frames_at(_times(valid, truth), truth, "it predicts")
    else:
        given = (start or usual) if given is None else given
        if not 0 < given <= len(truth):
            return given, np.full(count, -1), is_known
        if period is not None:
            frames = _frames_at(_clock(truth)[given - 1] + _times(period, truth, since=False), truth, "it predicts")
        else:
            frames = given - 1 + _leads(lead, count, stride)
            frames[frames >= len(truth)] = -1
    if given is None:
        known = np.unique(frames[frames >= 0]).tolist() or [usual]
        given = start or max(known[0] + 1 - (known[1] - known[0] if len(known) > 1 else stride), 1)
    return given, frames, is_known or (valid is None and (lead is not None or period is not None))


def _whole(label: xr.Variable | None) -> int | None:
    return int(label.values) if label is not None and label.dtype.kind in "iu" and "units" not in label.attrs else None


def _leads(lead: xr.Variable | None, count: int, stride: int) -> Int[np.ndarray, " lead"]:
    if lead is None and stride > 1:
        raise InputError(f"it has no times or leads, and the models' steps are {stride} frames long; give it a `lead`")
    if lead is not None and lead.values.min(initial=1) < 1:
        raise InputError(
            "its leads count from 0, which may be the last given frame or the first predicted one; "
            "number the predicted frames from 1"
        )
    return np.arange(1, count + 1) if lead is None else lead.values.astype(int)


def _clock(truth: Trajectory) -> Float[np.ndarray, " frame"]:
    """Without times, frames go by their numbers."""
    return np.arange(len(truth), dtype=float) if truth.interval is None else np.asarray(truth.time, float)


def _tolerance(truth: Trajectory) -> float:
    rounding = 0 if truth.interval is None else np.spacing(np.abs(truth.time).max())
    return _JITTER * (truth.interval or 1) + float(rounding)


def _frames_at(times: Float[np.ndarray, " lead"], truth: Trajectory, what: str) -> Int[np.ndarray, " lead"]:
    """-1 before the truth, after it and in its gaps. A forecast that is finer than the truth has some of its times."""
    clock = _clock(truth)
    order = np.argsort(clock, kind="stable")
    frames = order[np.searchsorted((clock[order][1:] + clock[order][:-1]) / 2, times).clip(max=len(clock) - 1)]
    errors = np.abs(clock[frames] - times)
    steps = np.abs(np.diff(times))
    found = errors <= min(_tolerance(truth), steps[steps > 0].min(initial=np.inf) / 2.01)
    near = errors <= _tolerance(truth)
    passed = (clock[frames] >= times.min(initial=np.inf)) & (clock[frames] <= times.max(initial=-np.inf))
    # Times that drift off the truth's pass by its frames. Those in a gap are further from any.
    missed = passed & ~np.isin(frames, frames[near]) & (errors <= (truth.interval or 1) / 2)
    is_off = not found.any() and np.isfinite(times).any() and (len(times) > 1 or clock.min() <= times[0] <= clock.max())
    if is_off or missed.any():
        have = f"times from {clock[0]:g} to {clock[-1]:g}, {truth.interval:g} apart" if truth.interval else ""
        raise InputError(
            f"{what} time {times[0 if is_off else missed.argmax()]:g}, where {truth.source} has no frame: "
            f"it has {have or f'no times, so its frames go by their numbers, 0 to {len(truth) - 1}'}"
        )
    return np.where(found, frames, -1)


def _require_times(times: Float[np.ndarray, " lead"], frames: Int[np.ndarray, " lead"], truth: Trajectory) -> None:
    """Of the first frame, and roughly of the step: a forecast goes on evenly where the truth does not."""
    if not len(frames):
        return
    rounding = float(np.spacing(np.float32(abs(times[0])))) * (np.float32(times[0]) == times[0])
    for time, frame, slack in zip(times, frames, (1, 3), strict=False):
        is_off = not abs(time - (true := _clock(truth)[frame])) <= slack * (_tolerance(truth) + rounding)
        if is_off and not truth.gaps(range(min(frames[0], frame), frame + 1)):
            raise InputError(f"it has frame {frame} at time {time:g}, and {truth.source} has it at time {true:g}")


def _times(label: xr.Variable, truth: Trajectory, since: bool = True) -> Float[np.ndarray, "..."]:
    """In the truth's unit. They count `since` its epoch, or else they are durations."""
    attributes = truth.dataset.attributes_of("time")
    units, own = attributes.get("units", ""), label.attrs.get("units", "")
    if label.dtype.kind in "MO":
        if " since " not in units:
            raise InputError(f"its times are dates, and those of {truth.source} are plain numbers")
        encoding = {"units": units, "dtype": float} | {key: attributes[key] for key in attributes.keys() & {"calendar"}}
        return CFDatetimeCoder().encode(xr.Variable(label.dims, label.values, encoding=encoding)).values.astype(float)
    values, own = (label.values / np.timedelta64(1, "s"), "s") if label.dtype.kind == "m" else (label.values, own)
    if label.dtype.kind != "m" and (not own or not units or own == units):
        return values.astype(float)
    theirs, ours = (
        _SECONDS.get(re.sub(r"(?<=..)s$", "", each.partition(" since ")[0].lower())) for each in (own, units)
    )
    if not theirs or not ours or (since and own.partition(" since ")[2] != units.partition(" since ")[2]):
        raise InputError(f"its times are in {own!r}, and those of {truth.source} in {units or 'no unit'!r}")
    return values * (theirs / ours)
