"""The layout of one Well file: what it holds and where, checked without reading a frame."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from jaxtyping import Float

from jaxretro._util.errors import InputError, by, listing
from jaxretro.core.components import components
from jaxretro.data.reading.arrays import Dim
from jaxretro.data.reading.contents import DataFile, Field
from jaxretro.data.reading.hdf5 import attribute, flag, member, names_in, open_hdf5, reading, require_numbers, texts
from jaxretro.data.reading.hdf5_arrays import Opener, hdf5_array
from jaxretro.data.reading.layout import WELL
from jaxretro.data.reading.well_boundaries import scan_boundaries

log = logging.getLogger(__name__)


def scan_file(path: Path, opener: Opener) -> DataFile:
    with open_hdf5(path) as file:
        try:
            return _scan(file, path, opener)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def _scan(file: h5py.File, path: Path, opener: Opener) -> DataFile:
    dimensions = member(file, "dimensions")
    axes = names_in(dimensions, "spatial_dims", among=dimensions)
    if not 1 <= len(set(axes)) == len(axes) <= 3:
        raise InputError(f"spatial_dims of /dimensions must name one to three space axes; it has {listing(axes)}")
    with reading("the attribute n_trajectories"):
        trajectories = int(np.ravel(attribute(file, "n_trajectories"))[0])
    if trajectories < 0:
        raise InputError(f"the attribute n_trajectories is {trajectories}")
    stored = [(order, *entry) for order in range(3) for entry in _listed(file, f"t{order}_fields").items()]
    shapes = [(order, _frame_shape(dataset, trajectories)) for order, _, dataset in stored]
    coordinates = {axis: _rows(member(dimensions, axis), trajectories).astype(np.float32) for axis in axes}
    coordinates = _fitted(coordinates, shapes, path)
    grid = {axis: points.shape[1] for axis, points in coordinates.items()}
    fields = _named_apart([_scan_field(*entry, grid, trajectories, path, opener) for entry in stored], path)
    time = _rows(member(dimensions, "time"), trajectories)
    lengths = {field.name: field.array.having("time")[0].size for field in fields if field.time_varying}
    if not lengths:
        raise InputError("no field in /t0_fields, /t1_fields or /t2_fields is time_varying")
    frames = min(time.shape[1], *lengths.values())
    if not frames:
        raise InputError(f"there are no frames: /dimensions/time holds {time.shape[1]}, and the fields {lengths}")
    if longer := [f"{name} holds {length}" for name, length in lengths.items() if length > frames]:
        log.warning("%s: only %d frames have a time and all fields, though %s", path, frames, listing(longer))
    scalars, varying_scalars = _scan_scalars(file, trajectories, frames, path)
    return DataFile(
        path=path,
        layout=WELL,
        name=(*texts(file.attrs.get("dataset_name", ())), path.stem)[0],
        counts={"trajectory": trajectories},
        frames=frames,
        coordinates=coordinates,
        time=time[:, :frames],
        boundaries=scan_boundaries(file, grid, trajectories, path),
        fields=fields,
        scalars=scalars,
        varying_scalars=varying_scalars,
    )


def _listed(file: h5py.File, group: str) -> dict[str, h5py.Dataset]:
    """Only what `field_names` lists counts, and in that order."""
    if group not in file or not len(file[group]):
        return {}
    return {name: member(file[group], name) for name in names_in(file[group], "field_names", among=file[group])}


def _rows(dataset: h5py.Dataset, trajectories: int) -> Float[np.ndarray, "trajectory _"]:
    """A list of times or points for each trajectory. Only float32 stays so: late times need their digits."""
    require_numbers(dataset)
    rows = math.prod(dataset.shape[:-1])
    if not dataset.ndim or (rows != 1 and rows < trajectories):
        raise InputError(
            f"{dataset.name} has shape {by(dataset.shape)}, but must be one list, or one for each of {trajectories} "
            "trajectories"
        )
    with reading(dataset.name):
        values = np.asarray(dataset[()], np.float32 if dataset.dtype == np.float32 else np.float64)
    length = dataset.shape[-1]
    return np.broadcast_to(values.reshape(rows, length)[:trajectories], (trajectories, length))


def _scan_scalars(
    file: h5py.File, trajectories: int, frames: int, path: Path
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """The constant ones, and those that vary in time. No model needs all of them, so an odd one is only left out."""
    constant, varying = {}, {}
    for name, dataset in _listed(file, "scalars").items():
        varies = flag(dataset, "time_varying")
        try:
            require_numbers(dataset)
            with reading(dataset.name):
                values = np.asarray(dataset[()], np.float32)
            values = values[..., 0] if values.ndim > 1 and values.shape[-1] == 1 else values
            per_trajectory = values.shape[:-1] if varies else values.shape
            count = math.prod(per_trajectory)
            if count not in (1, trajectories) or (varies and values.shape[-1:] < (frames,)):
                wanted = by((trajectories, frames) if varies else (trajectories,))
                raise InputError(f"{dataset.name} has shape {by(dataset.shape)}, not {wanted}")
        except InputError as error:
            log.warning("%s: %s, so it is left out", path, error)
            continue
        if varies:
            varying[name] = np.broadcast_to(values[..., :frames].reshape(-1, frames), (trajectories, frames))
        else:
            constant[name] = np.broadcast_to(values.ravel(), trajectories)
    return constant, varying


def _frame_shape(dataset: h5py.Dataset, trajectories: int) -> tuple[int, ...]:
    require_numbers(dataset)
    sample_varying, time_varying = flag(dataset, "sample_varying"), flag(dataset, "time_varying")
    if sample_varying and dataset.shape[:1] != (trajectories,):
        raise InputError(f"n_trajectories is {trajectories}, but {dataset.name} has shape {by(dataset.shape)}")
    return dataset.shape[sample_varying + time_varying :]


def _fitted(
    coordinates: dict[str, np.ndarray], shapes: Sequence[tuple[int, tuple[int, ...]]], path: Path
) -> dict[str, np.ndarray]:
    """The fields decide the grid where they agree on one that is not just the coordinates' with swapped axes."""
    axes, listed = len(coordinates), tuple(points.shape[1] for points in coordinates.values())
    grids = {shape[:axes] for order, shape in shapes if len(shape) >= axes and shape[axes:] == (axes,) * order}
    grid = tuple(map(max, zip(*grids, strict=True)))
    is_swapped = any(sorted(shape) == sorted(listed + (axes,) * order) for order, shape in shapes)
    if not grid or is_swapped or not all(grid):
        return coordinates
    fitted = dict(coordinates)
    for (axis, points), size in zip(coordinates.items(), grid, strict=True):
        if size not in (1, points.shape[1]):
            are_edges = points.shape[1] == size + 1
            counted = np.broadcast_to(np.arange(size, dtype=np.float32), (len(points), size))
            fitted[axis] = (points[:, 1:] + points[:, :-1]) / 2 if are_edges else counted
            log.warning(
                "%s: /dimensions/%s has %d points, and the fields %d; %s",
                *(path, axis, points.shape[1], size, "taking them as cell edges" if are_edges else "counting from 0"),
            )
    return fitted


def _scan_field(
    order: int, name: str, dataset: h5py.Dataset, sizes: dict[str, int], trajectories: int, path: Path, opener: Opener
) -> Field:
    shape, grid, axes = _frame_shape(dataset, trajectories), tuple(sizes.values()), list(sizes)
    sample_varying, time_varying = flag(dataset, "sample_varying"), flag(dataset, "time_varying")
    varying = np.resize(dataset.attrs.get("dim_varying", True), len(axes))
    kept = tuple(size if varies else 1 for size, varies in zip(grid, varying, strict=True))
    dropped = tuple(itertools.compress(grid, varying))
    # A flow in a plane may have a component across it.
    directions = [axes, [*axes, *(axis for axis in "xyz" if axis not in axes)][:3]]
    directions += [directions[1][:2], axes[:1]] if order == 1 else []
    # The specification, upstream's checker and its loader disagree on these counts, so every form is taken.
    for along, space in itertools.product(directions, [kept, dropped, grid]):
        tails = [(len(along),) * order, (len(along) ** order,), *[()] * (len(axes) == len(along) == 1)]
        if shape in [space + tail for tail in tails]:
            channels = tuple(components(name, along, order)) if order else (name,)
            spanned = axes if len(space) == len(axes) else itertools.compress(axes, varying)
            roles: list[Any] = [("trajectory", "trajectory")] * sample_varying + [("time", "time")] * time_varying
            roles += [(axis, "space") for axis in spanned] + [(None, "component")] * (len(shape) - len(space))
            dims = tuple(Dim(size, dim, role=role) for size, (dim, role) in zip(dataset.shape, roles, strict=True))
            array = hdf5_array(dataset, path, opener, f"t{order}_fields/{name}", dims, {})
            return Field.whole(name, order, channels, array)
    raise InputError(
        f"a frame of {dataset.name} has shape {by(shape)}, which does not match the {by(grid)} grid"
        + (f" with {by((len(axes),) * order)} components" if order else "")
    )


def _named_apart(fields: list[Field], path: Path) -> tuple[Field, ...]:
    """A file may hold `velocity_x` on its own as well as in `velocity`."""
    for index, field in enumerate(fields):
        if taken := set(field.channels) & {name for later in fields[index + 1 :] for name in later.channels}:
            renamed = tuple(f"t{field.order}_{name}" for name in field.channels)
            log.warning(
                "%s: two fields have a %s, so /%s is read as %s", path, min(taken), field.array.key, listing(renamed)
            )
            fields[index] = dataclasses.replace(field, channels=renamed)
    return tuple(fields)
