"""Forecasts as an `xarray.Dataset`, or streamed into a NetCDF file that opens as the same."""

import logging
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5netcdf
import h5py
import numpy as np
import psutil
import xarray as xr

from jaxretro._util.devices import local_devices
from jaxretro._util.errors import InputError, MemoryLimitError
from jaxretro._util.files import Hdf5Target, claim, require_space, staged
from jaxretro._util.memory import Fit
from jaxretro._util.progress import progress_bar
from jaxretro.core.simulator import Simulator
from jaxretro.core.symmetries import Symmetries
from jaxretro.core.trajectory import Trajectory
from jaxretro.forecast.cf import BROKEN, Layout, Variable
from jaxretro.forecast.collection import Collection, Source, collect
from jaxretro.forecast.ensembles import first_nonfinite, prepare
from jaxretro.forecast.sizing import fit_forecast
from jaxretro.forecast.summaries import Numbers, summarise

log = logging.getLogger(__name__)

_NAN = np.float32(np.nan)
_SMALLEST_CHUNK = 2**12  # values in one of HDF5's chunks, each of which costs an entry in an index
_MOST_WARNINGS = 16


def forecast_dataset(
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
    keep_members: bool = True,
    truth: bool = False,
    mean: bool = False,
    spread: bool = False,
    quantiles: Numbers = (),
    intervals: Numbers | None = None,
    thresholds: Mapping[str, Numbers] | None = None,
    memory_gb: float | None = None,
) -> xr.Dataset:
    """Forecasts from one or many trajectories, in memory, with their coordinates and units.

    Args:
        sim: the simulator.
        data: one whole trajectory, or several.
        trajectory: the numbers of those to take; all by default. A single number gives no `trajectory` dimension.
        start: the frames given, to the first forecast if there are several; by default, as few as possible.
        starts: how many forecasts to start in each trajectory, evenly spaced, along a `start` dimension.
        steps: the frames to predict. By default, to the end of the longest trajectory; with `starts`, so many that
            each forecast overlaps half the next; six or more in a lone trajectory do not overlap.
        members: 16 by default, or 1 where nothing would make them differ.
        seed: a forecast's draws follow from it and from its trajectory's number.
        perturbation: as for `rollout`.
        climate: as for `rollout`.
        symmetries: as for `rollout`.
        keep_members: False leaves only the statistics; those are the mean and spread, unless others are asked for.
        truth: adds the data's own frames.
        mean: adds the members' mean.
        spread: adds their standard deviation, with M - 1 in the divisor.
        quantiles: adds those at these levels, such as `(0.05, 0.5, 0.95)`, corrected for the ensemble's size.
        intervals: adds the central intervals at these levels. A calibrated simulator's are conformal, and it has
            the one at 0.9 by default.
        thresholds: adds the share of members above these values, such as `{"buoyancy": [0.5, 0.8]}`.
        memory_gb: what it may take on each device; by default, what is free there.
    """
    forecasts = collect(**locals())
    if (size := _size(forecasts)) > psutil.virtual_memory().available:
        raise MemoryLimitError(
            f"{_described(forecasts)} take {size / 1e9:,.1f} GB, more than is free; "
            "stream them to a file with write_forecast, or pass keep_members=False"
        )
    layout = Layout(forecasts)
    arrays = {
        name: np.full([layout.sizes[each] for each in dimensions], _NAN) if values is None else values
        for name, (dimensions, _, values) in layout.variables.items()
    }
    _fill(forecasts, layout, arrays, lambda: None)
    variables = {
        name: (dimensions, arrays[name], attributes | ({"_FillValue": _NAN} if values is None else {}))
        for name, (dimensions, attributes, values) in layout.variables.items()
    }
    dataset = xr.decode_cf(xr.Dataset(variables, attrs=layout.attributes)).load()
    for coordinate in dataset.coords.values():
        coordinate.encoding["_FillValue"] = None  # or `to_netcdf` would add one, which CF forbids
    return dataset


def write_forecast(
    sim: Simulator,
    data: Trajectory | Sequence[Trajectory],
    path: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    **options: Any,
) -> None:
    """Streams what `forecast_dataset` gives for these options into a NetCDF file, a few frames at a time.

    The file appears whole or not at all. `overwrite` replaces an earlier forecast, and nothing else.
    """
    write_collection(collect(sim, data, **options), Path(path), overwrite)


def write_collection(forecasts: Collection, path: Path, overwrite: bool) -> None:
    earlier = require_writable(path, overwrite)
    require_space(path, _size(forecasts), _described(forecasts), "; lower --members or --steps, or pass --no-members")
    layout = Layout(forecasts)
    with staged(path, earlier) as draft, Hdf5Target(draft) as target, h5netcdf.File(target, "w") as file:
        file.attrs.update(_as_characters(layout.attributes))
        file.dimensions = layout.sizes
        stored = {name: _create(file, layout, name, variable) for name, variable in layout.variables.items()}
        _fill(forecasts, layout, stored, target.check)


def estimate_forecast(sim: Simulator, data: Trajectory | Sequence[Trajectory], **options: Any) -> Fit:
    """Only plans and compiles the first forecast that `write_forecast` would run."""
    forecasts = collect(sim, data, **options)
    _, (_, trajectory, sim, *_), start = next(iter(forecasts))
    shape = forecasts.members, *trajectory.grid, len(sim.names)
    forecast = prepare(
        *(sim, trajectory[:start], forecasts.steps, forecasts.members),
        devices=local_devices(),
        perturbations=np.zeros(shape, np.float32) if forecasts.perturbation else None,
        symmetries=forecasts.symmetries,
        amplitude=forecasts.perturbation,
    )
    return fit_forecast(forecast, forecasts.steps, forecasts.memory_gb, streamed=True)


def require_writable(path: Path, overwrite: bool) -> list[Path]:
    if path.suffix.lower() in (".zarr", ".npy", ".npz"):
        raise InputError(f"forecasts are written as NetCDF, so name the file {path.with_suffix('.nc')}")
    return claim(path, overwrite, "a forecast", _earlier_forecast)


def _earlier_forecast(path: Path) -> list[Path]:
    if path.is_dir():
        raise InputError(f"{path} is a folder; name the file to write")
    if not path.exists():
        return []
    if not _is_forecast(path):
        raise InputError(f"{path} already exists, and is no forecast, so it is never replaced; choose another path")
    return [path.resolve()]


def _is_forecast(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file, suppress(OSError), h5py.File(file) as opened:
        return {"member", "time", "frame"} <= opened.keys() and {"seed", "precision"} <= opened.attrs.keys()
    return False


def _size(forecasts: Collection) -> int:
    frames = len(forecasts) * forecasts.steps * forecasts.contents.frames(forecasts.members)
    return 4 * frames * math.prod(forecasts.sources[0].trajectory.grid)


def _described(forecasts: Collection) -> str:
    several = f"{len(forecasts):,} forecasts with " if len(forecasts) > 1 else ""
    return f"{several}{forecasts.members:,} members of {forecasts.steps:,} frames"


def _create(file: h5netcdf.File, layout: Layout, name: str, variable: Variable) -> Any:
    dimensions, attributes, values = variable
    if values is None:
        # In chunks, since HDF5 would write the fill value all over a contiguous variable first.
        place = dimensions.index(layout.lead)
        steps, *grid = (layout.sizes[each] for each in dimensions[place:])
        chunks = (*[1] * place, min(math.ceil(_SMALLEST_CHUNK / math.prod(grid)), steps), *grid)
        stored = file.create_variable(name, dimensions, np.float32, fillvalue=_NAN, chunks=chunks)
    else:
        kind = h5py.string_dtype() if values.dtype == object else values.dtype
        stored = file.create_variable(name, dimensions, kind, data=values)
    stored.attrs.update(_as_characters(attributes))
    return stored


def _as_characters(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Many NetCDF programs take text in an attribute only as characters, and not as a string."""
    return {
        key: np.bytes_(value) if isinstance(value, str) and value.isascii() else value
        for key, value in attributes.items()
    }


def _fill(forecasts: Collection, layout: Layout, stored: Mapping[str, Any], check: Callable[[], None]) -> None:
    """Runs the forecasts, and assigns each chunk to its part of the `stored` variables."""
    warnings: list[str] = []
    with progress_bar() as progress:
        bar = progress.add_task("forecast", total=len(forecasts) * forecasts.steps)
        for place, source, start in forecasts:
            done, broken, solid = 0, np.zeros(forecasts.members, int), source.trajectory.solid
            for chunk in forecasts.chunks(source, start):
                steps, first = range(done, done + chunk.shape[1]), np.asarray(first_nonfinite(chunk, solid))
                _store(_values(forecasts, source, start, steps, chunk), layout, stored, place, done)
                check()
                broken, done = np.where((broken == 0) & (first > 0), done + first, broken), steps.stop
                progress.advance(bar, len(steps))
                del chunk  # or it would be held while the next is made
            stored[BROKEN][(*place, slice(None))] = broken
            where = f" from frame {start} of trajectory {source.number}" if place else ""
            warnings += [
                f"Member {member}{where} has non-finite values, first at step {broken[member]}"
                for member in np.flatnonzero(broken)
            ]
    for warning in warnings[:_MOST_WARNINGS]:
        log.warning("%s", warning)
    if len(warnings) > _MOST_WARNINGS:
        log.warning("So have %d more; %s lists them", len(warnings) - _MOST_WARNINGS, BROKEN)


def _values(forecasts: Collection, source: Source, start: int, steps: range, chunk: Any) -> dict[str, Any]:
    """By kind, and then by channel."""
    contents = forecasts.contents
    values: dict[str, Any] = summarise(chunk, np.array(steps) + 1, contents, source.calibration)
    if contents.members:
        values["members"] = np.moveaxis(np.asarray(chunk), -1, 0)
    if contents.truth and (truth := source.truth(start, steps)) is not None:
        values["truth"] = np.moveaxis(truth, -1, 0)
    return values


def _store(
    values: Mapping[str, Any], layout: Layout, stored: Mapping[str, Any], place: tuple[int, ...], done: int
) -> None:
    for (kind, channel), name in layout.names.items():
        if kind in values:
            part = np.asarray(values[kind][channel])
            own = layout.variables[name].dimensions.index(layout.lead) - len(place)
            stored[name][(*place, *[slice(None)] * own, slice(done, done + part.shape[own]))] = part
