"""Streaming a forecast into a NetCDF file that `xarray.open_dataset` opens."""

import logging
import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import h5netcdf
import h5py
import jax
import numpy as np

from jaxretro._util.devices import local_devices
from jaxretro._util.errors import InputError
from jaxretro._util.files import Hdf5Target, claim, require_space, staged
from jaxretro._util.memory import Fit
from jaxretro._util.progress import progress_bar
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.forecast.ensembles import first_nonfinite, prepare, require_forecasts, stream
from jaxretro.forecast.sizing import fit_forecast

log = logging.getLogger(__name__)


def require_writable(path: Path, overwrite: bool) -> list[Path]:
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
        return {"member", "time", "frame"} <= opened.keys()
    return False


def write_forecast(
    sim: Simulator,
    trajectory: Trajectory,
    path: Path,
    *,
    start: int | None,
    steps: int | None,
    members: int | None,
    seed: int,
    memory_gb: float | None = None,
    overwrite: bool = False,
) -> tuple[int, int]:
    """Forecasts from `trajectory[:start]`, one variable `(member, time, *space)` per channel.

    By default it starts as early as it can and runs to the trajectory's end. Returns the members and steps written.
    """
    earlier = require_writable(path, overwrite)
    sim, trajectory, start, steps, members = _with_defaults(sim, trajectory, start, steps, members)
    size = 4 * members * steps * math.prod(trajectory.grid) * len(sim.names)
    require_space(path, size, f"{members:,} members of {steps:,} frames", "; lower --members or --steps")
    key, devices = jax.random.key(seed), local_devices()
    chunks = stream(sim, trajectory[:start], steps, members=members, key=key, devices=devices, memory_gb=memory_gb)
    frames = start - 1 + sim.time_stride * np.arange(1, steps + 1)
    space = trajectory.coordinates or dict(zip(trajectory.axes, map(np.arange, trajectory.grid), strict=True))
    coordinates = {"member": np.arange(members), "time": trajectory.times_from(start, frames), **space}
    names = _variable_names(sim.names, [*coordinates, "frame", "first_nonfinite_step"])
    source = trajectory.source.encode(errors="backslashreplace").decode()  # a file's name need not be UTF-8

    with (
        staged(path, earlier) as draft,
        Hdf5Target(draft) as target,
        h5netcdf.File(target, "w") as file,
        progress_bar() as progress,
    ):
        file.attrs.update(source=source, start=start, seed=seed, precision=sim.precision)
        file.dimensions = {name: len(values) for name, values in coordinates.items()}
        for name, values in coordinates.items():
            file.create_variable(name, (name,), data=values)
        file.create_variable("frame", ("time",), data=frames)
        variables = [file.create_variable(name, tuple(coordinates), np.float32) for name in names]
        for variable in variables:
            variable.attrs["coordinates"] = "frame first_nonfinite_step"
        bar, done, broken = progress.add_task("forecast", total=steps), 0, np.zeros(members, int)
        for chunk in chunks:
            first = np.asarray(first_nonfinite(chunk))
            for channel, variable in enumerate(variables):
                variable[:, done : done + chunk.shape[1]] = np.asarray(chunk)[..., channel]
            target.check()
            broken = np.where((broken == 0) & (first > 0), done + first, broken)
            done += chunk.shape[1]
            progress.update(bar, completed=done)
            del chunk  # or it would be held while the next is made
        file.create_variable("first_nonfinite_step", ("member",), data=broken)
    for member in np.flatnonzero(broken):
        log.warning("Member %d has non-finite values, first at step %d", member, broken[member])
    return members, steps


def estimate_forecast(
    sim: Simulator,
    trajectory: Trajectory,
    *,
    start: int | None,
    steps: int | None,
    members: int | None,
    memory_gb: float | None = None,
) -> Fit:
    """Only plans and compiles what `write_forecast` would run."""
    sim, trajectory, start, steps, members = _with_defaults(sim, trajectory, start, steps, members)
    forecast = prepare(sim, trajectory[:start], steps, members, devices=local_devices())
    return fit_forecast(forecast, steps, memory_gb, streamed=True)


def _with_defaults(
    sim: Simulator, trajectory: Trajectory, start: int | None, steps: int | None, members: int | None
) -> tuple[Simulator, Trajectory, int, int, int]:
    require_forecasts(sim)
    sim = sim.bind(trajectory)
    trajectory = sim.binding.regrid(trajectory)
    given = sim.binding.span(sim.history_length)
    start = start or given + next((frames.start for frames in trajectory.stretches if len(frames) > given), 0)
    if start > len(trajectory):
        raise InputError(f"{trajectory.source} has {len(trajectory)} frames, so a forecast cannot start from {start}")
    steps = steps or (trajectory.stretch_at(start - 1).stop - start) // sim.time_stride
    if not steps:
        raise InputError(
            f"{trajectory.source} ends, or has a gap, after the {start} frames given; say how many steps to forecast"
        )
    return sim, trajectory, start, steps, members or (16 if sim.is_probabilistic else 1)


def _variable_names(channels: Sequence[str], coordinates: Collection[str]) -> list[str]:
    """A field may have a coordinate's name, such as `x`."""
    names: list[str] = []
    for name in channels:
        while name in (*coordinates, *names):
            name += "_field"
        names.append(name)
    return names
