"""Forecasts that were made elsewhere, in a file or an `xarray.Dataset`, as rows of an evaluation."""

import hashlib
import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count as counting
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xarray as xr
from jaxtyping import Float

from jaxretro._util.errors import MOST_MEMBERS, InputError, listing
from jaxretro.core.trajectory import Trajectory
from jaxretro.evaluation.outside_layout import Layout, find_layout, find_trajectories, on_true_grid
from jaxretro.evaluation.outside_times import find_frames
from jaxretro.evaluation.outside_values import find_shift, is_close, require_predicted
from jaxretro.forecast.starts import Case

log = logging.getLogger(__name__)

Source = xr.Dataset | xr.DataArray | str | os.PathLike

_SUFFIXES = ".nc", ".nc4", ".netcdf", ".cdf", ".h5", ".hdf5", ".zarr"
_CHECKED = 3  # trajectories


class _Forecast(NamedTuple):
    """Where one lies in the dataset, and the place along it of each lead, in frames of the data.

    Lead 0 is the last given frame, which some hold.
    """

    where: dict[str, int]
    leads: dict[int, int]
    is_start_known: bool


@dataclass(frozen=True)
class Outside:
    """A dataset that lines up with the truth. `forecasts` has those of each trajectory, by the frames given."""

    name: str
    dataset: xr.Dataset
    layout: Layout
    forecasts: list[dict[int, _Forecast]]
    file: Path | None

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.layout.variables)

    @property
    def members(self) -> int:
        return self.dataset.sizes[self.layout.dims["member"]] if "member" in self.layout.dims else 1

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(self.dataset.sizes[dim] for dim in self.layout.space)

    @property
    def stride(self) -> int:
        return math.gcd(*(lead for own in self.forecasts for each in own.values() for lead in each.leads))

    def read(
        self, case: Case, leads: Sequence[int], names: Sequence[str], ending: str = "", **picks: int
    ) -> Float[np.ndarray, "member frame *space channel"]:
        """With an `ending`, of the variables that go with the fields, such as `_truth`, as one member."""
        where, places, _ = self.forecasts[case.trajectory][case.start]
        dims = self.layout.dims
        wanted, back = np.unique([places[lead] for lead in leads], return_inverse=True)
        is_run = wanted[-1] - wanted[0] == len(wanted) - 1
        where = where | picks | {dims["lead"]: slice(wanted[0], wanted[-1] + 1) if is_run else wanted}  # type: ignore[assignment]

        def field(name: str) -> np.ndarray:
            variable = self.dataset[self.layout.variables[name] + ending].variable.isel(where).load()
            values = variable.transpose(..., dims["lead"], *self.layout.space).values
            return values.reshape(-1, len(wanted), *self.grid)

        return np.stack([field(name) for name in names], axis=-1, dtype=np.float32, casting="unsafe")[:, back]

    def has(self, ending: str) -> bool:
        return all(variable + ending in self.dataset for variable in self.layout.variables.values())

    def interval_at(self, level: float) -> int | None:
        """The place along `coverage` of its own intervals, as a calibrated checkpoint's file has them."""
        if not (self.has("_lower") and self.has("_upper") and "coverage" in self.dataset.dims):
            return None
        return next(iter(np.flatnonzero(np.isclose(self.dataset["coverage"], level)).tolist()), None)

    def fingerprint(self) -> str:
        """Text that changes whenever the forecasts do. A file is not read for it."""
        if self.file and self.file.is_file():
            return f"{self.file.resolve()} {self.file.stat().st_size} {self.file.stat().st_mtime_ns}"
        digest = hashlib.sha256(repr(self.forecasts).encode())
        for trajectory, own in enumerate(self.forecasts):
            for start, forecast in own.items():
                for lead in forecast.leads:
                    digest.update(self.read(Case(trajectory, start, 1), [lead], self.names).tobytes())
        return digest.hexdigest()


def is_forecast_file(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and not (path / "model.json").exists()


def line_up(
    name: str, source: Source, data: Sequence[Trajectory], start: int | None, usual_start: int, stride: int
) -> Outside:
    """Refuses a forecast that is not one of this data. See `find_frames` for the last three."""
    file = None if isinstance(source, xr.Dataset | xr.DataArray) else Path(source)
    dataset = _open(file) if file else source
    if isinstance(dataset, xr.DataArray):
        dataset = dataset.to_dataset(name=dataset.name or "an unnamed array")
    assert isinstance(dataset, xr.Dataset)
    with _lining_up(name):
        layout = find_layout(dataset, data[0])
        dataset, dims = on_true_grid(dataset, layout, data[0]), layout.dims
        labels = _labels(dataset, dims)
        forecasts: list[dict[int, _Forecast]] = []
        for truth, place in zip(data, find_trajectories(dataset, layout, data), strict=True):
            own: dict[int, _Forecast] = {}
            forecasts.append(own)
            for each in range(dataset.sizes[dims["start"]] if "start" in dims else 1):
                where = {dims[role]: index for role, index in [("trajectory", place), ("start", each)] if role in dims}
                told = {key: label.isel(where, missing_dims="ignore") for key, label in labels.items()}
                given, frames, known = find_frames(told, dataset.sizes[dims["lead"]], truth, start, usual_start, stride)
                leads = {frame + 1 - given: at for at, frame in enumerate(frames.tolist()) if frame + 1 >= given > 0}
                if any(leads) and own.setdefault(given, _Forecast(where, leads, known)).where != where:
                    raise InputError(f"two of its forecasts start from {given} frames; give `start` its coordinate")
            if not own:
                raise InputError(f"it predicts none of the {len(truth)} frames of {truth.source}")
        outside = Outside(name, dataset, layout, forecasts, file)
        if not 0 < outside.members <= MOST_MEMBERS:
            raise InputError(f"it has {outside.members} members, and scores take from 1 to {MOST_MEMBERS}")
        _require_its_truth(outside, data)
        _require_in_step(outside, data)
    return outside


def cases_in(
    outside: Sequence[Outside],
    data: Sequence[Trajectory],
    history: int,
    stride: int,
    start: int | None,
    starts: int | None,
    steps: int | None,
) -> list[Case]:
    """The starts that all of them have, as far as all go; of those, `starts` from `start` on."""
    cases = []
    for index, truth in enumerate(data):
        given = sorted(outside[0].forecasts[index])
        for each in outside:
            own = sorted(each.forecasts[index])
            with _lining_up(each.name):
                held = f"its forecasts of {truth.source} are given {listing(own)} frames"
                if start is not None and start not in own:
                    raise InputError(f"{held}, and not {start}")
                if own[-1] < history:
                    raise InputError(
                        f"{held}, and a model beside it needs {history}. If it begins with given frames, pass start"
                    )
                if not (common := [first for first in given if first in own and first >= (start or history)]):
                    raise InputError(f"{held}, and those of {outside[0].name} {listing(given)}")
                if max(map(len, each.forecasts)) < (starts or 1):
                    raise InputError(f"{held}, which is fewer than {starts} starts")
                given = common
        for place in np.linspace(0, len(given) - 1, min(starts or len(given), len(given))).round().astype(int).tolist():
            first = given[place]
            if gaps := truth.gaps(range(first - history, first + stride)):
                raise InputError(f"{truth.source} has a gap where a forecast of {outside[0].name} starts: {gaps[0]}")
            room = (truth.stretch_at(first).stop - first) // stride
            most = min(room, steps or room)
            cases.append(Case(index, first, min(_reach(each, index, first, stride, most) for each in outside)))
    if starts and len(cases) < starts * len(data):
        log.warning("The rows have only %d forecasts in common, and not %d", len(cases), starts * len(data))
    log.info("Scoring the starts and leads of %s", listing(each.name for each in outside))
    return cases


def _reach(outside: Outside, trajectory: int, start: int, stride: int, most: int) -> int:
    leads = outside.forecasts[trajectory][start].leads
    with _lining_up(outside.name):
        if stride not in leads:
            raise InputError(
                f"the first lead that is scored is {stride}, and its leads are {listing(leads)}, in frames"
            )
        reach = next(step for step in counting(1) if (step + 1) * stride not in leads)
        if reach < most and (later := [lead for lead in leads if lead > reach * stride and not lead % stride]):
            raise InputError(
                f"it has lead {min(later)} but lacks {(reach + 1) * stride}, in frames; to stop there, score "
                f"{reach} steps"
            )
    return min(reach, most)


@contextmanager
def _lining_up(name: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{name} does not line up with the truth: {error}") from None


def _open(file: Path) -> xr.Dataset:
    if not file.exists():
        raise InputError(f"{file} does not exist")
    try:
        return xr.open_dataset(file, engine="zarr" if file.is_dir() else None, cache=False, decode_timedelta=False)
    except (OSError, ValueError, ImportError) as error:
        raise InputError(f"{file} is no forecast that xarray can open: {str(error).splitlines()[0]}") from None


def _labels(dataset: xr.Dataset, dims: dict[str, str]) -> dict[str, xr.Variable]:
    """All that may tell a forecast's times."""
    along = {dim for role, dim in dims.items() if role != "member"}
    labels = {str(key).lower(): each.compute() for key, each in dataset.variables.items() if set(each.dims) <= along}
    start = dataset.attrs.get("start")
    return ({"start": xr.Variable((), start)} if isinstance(start, int | np.integer) else {}) | labels


def _require_its_truth(outside: Outside, data: Sequence[Trajectory]) -> None:
    """Where it carries the truth that it was made for, one frame of each trajectory tells whether that is ours."""
    if not outside.has("_truth") or outside.grid != data[0].grid:
        return
    for index, (truth, own) in enumerate(zip(data, outside.forecasts, strict=True)):
        start, forecast = next(iter(own.items()))
        lead = min(filter(None, forecast.leads))
        theirs = outside.read(Case(index, start, 1), [lead], outside.names, "_truth")[0]
        if not is_close(theirs, _true_frame(outside, truth, start, lead)):
            raise InputError(f"the truth that it holds is not frame {start - 1 + lead} of {truth.source}")


def _require_in_step(outside: Outside, data: Sequence[Trajectory]) -> None:
    """From a few frames of the first forecasts."""
    shifts = set()
    for index, (truth, own) in enumerate(zip(data[:_CHECKED], outside.forecasts, strict=False)):
        start, forecast = next(iter(own.items()))

        def members(lead: int, case: Case = Case(index, start, 1)) -> np.ndarray:  # noqa: B008
            return outside.read(case, [lead], outside.names)[:, 0]

        true = partial(_true_frame, outside, truth, start)
        if index == 0:
            require_predicted(members, true, list(forecast.leads), forecast.is_start_known)
        shifts.add(shift := find_shift(members, true, sorted(lead for lead in forecast.leads if lead > 0)))
        if not shift or len(shifts) > 1:
            return
    raise InputError(
        f"its frames match the truth one frame {'later' if shift > 0 else 'earlier'} far better than at their own "
        "times, so its times or leads are shifted"
    )


def _true_frame(outside: Outside, truth: Trajectory, start: int, lead: int) -> Float[np.ndarray, "*space channel"]:
    fields = np.asarray(truth[start - 1 + lead :][:1].resized(outside.grid).fields, np.float32)
    return fields[0][..., [*map((truth.names or ()).index, outside.names)]]
