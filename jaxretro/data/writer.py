"""Writing files in The Well's format."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from jaxtyping import ArrayLike, Float

from jaxretro._util.files import Hdf5Target, require_space
from jaxretro.core.scales import FILE, compute_statistics
from jaxretro.core.trajectory import Boundaries
from jaxretro.data.dataset import open_data
from jaxretro.data.statistics import write_statistics

_CONSTANT = {"sample_varying": False, "time_varying": False}


def write_well_file(
    path: Path, name: str, fields: Mapping[str, Float[np.ndarray, "trajectory time ..."]], **description: Any
) -> None:
    """Writes whole arrays into a `new_well_file`."""
    with new_well_file(path, name, {key: values.shape for key, values in fields.items()}, **description) as stored:
        for key, values in fields.items():
            stored[key][...] = np.asarray(values, np.float32)


@contextmanager
def new_well_file(
    path: Path,
    name: str,
    shapes: Mapping[str, tuple[int, ...]],
    *,
    time: Float[np.ndarray, " time"],
    coordinates: Mapping[str, Float[np.ndarray, " _"]],
    boundaries: Boundaries,
    scalars: Mapping[str, Float[ArrayLike, "*trajectory_and_time"]],
    constant_shapes: Mapping[str, tuple[int, ...]] | None = None,
) -> Iterator[dict[str, h5py.Dataset]]:
    """Yields the fields by name, to be filled.

    A field is `(trajectory, time, *space)`, followed by one axis for a vector or two for a tensor; a constant one has
    no time axis. A scalar is one number, `(trajectory,)` or `(trajectory, time)`.
    """
    require_space(path, 4 * sum(map(math.prod, shapes.values())), f"the dataset {name}")
    path.parent.mkdir(parents=True, exist_ok=True)
    with Hdf5Target(path) as target, h5py.File(target, "w") as file:
        parameters = {key: np.asarray(values) for key, values in scalars.items() if np.ndim(values) < 2}
        file.attrs.update({key: values.flat[0] for key, values in parameters.items() if np.ptp(values) == 0})
        # Second, so that no scalar's name can replace them.
        file.attrs.update(
            dataset_name=name,
            grid_type="cartesian",
            n_spatial_dims=len(coordinates),
            n_trajectories=next(iter(shapes.values()))[0],
            simulation_parameters=list(file.attrs),
        )
        dimensions = file.create_group("dimensions")
        dimensions.attrs["spatial_dims"] = list(coordinates)
        for key, points in {"time": time, **coordinates}.items():
            _write(dimensions, key, points, _type_for(points), sample_varying=False, time_varying=key == "time")
        group = file.create_group("scalars")
        group.attrs["field_names"] = list(scalars)
        for key, values in scalars.items():
            _write(group, key, values, np.float32, sample_varying=np.ndim(values) > 0, time_varying=np.ndim(values) > 1)
        _write_boundaries(file, coordinates, boundaries)
        yield _create_fields(file, shapes, constant_shapes or {}, len(coordinates))


def chunk_path(dataset: Path, split: str, name: str, first: int) -> Path:
    """Of the file that starts at trajectory `first`. Readers order files by name."""
    return dataset / "data" / split / f"{name}_{first:08}.hdf5"


def add_statistics(dataset: Path) -> None:
    data = open_data(dataset, "train")
    write_statistics(dataset / FILE, data.fields + data.constant_fields, compute_statistics(data), len(data.grid))


def _create_fields(
    file: h5py.File, shapes: Mapping[str, tuple[int, ...]], constant_shapes: Mapping[str, tuple[int, ...]], axes: int
) -> dict[str, h5py.Dataset]:
    fields = {}
    for order in range(3):
        group = file.create_group(f"t{order}_fields", track_order=True)
        flags = {"sample_varying": True, "dim_varying": [True] * axes}
        flags |= {"symmetric": False, "antisymmetric": False} if order == 2 else {}
        for key, shape in {**shapes, **constant_shapes}.items():
            if len(shape) == 1 + (key in shapes) + axes + order:
                fields[key] = group.create_dataset(key, shape, np.float32)
                fields[key].attrs.update(flags, time_varying=key in shapes)
        group.attrs["field_names"] = list(group)
    return fields


def _write_boundaries(
    file: h5py.File, coordinates: Mapping[str, Float[np.ndarray, " _"]], boundaries: Boundaries
) -> None:
    for (axis, points), ends in zip(coordinates.items(), boundaries, strict=True):
        for kind in sorted(set(ends)):
            group = file.create_group(f"boundary_conditions/{axis}_{kind.name.lower()}")
            group.attrs.update(bc_type=kind.name, associated_dims=[axis], associated_fields=[], **_CONSTANT)
            mask = np.zeros(len(points), bool)
            mask[[0, -1]] = [end == kind for end in ends]
            group["mask"] = mask


def _type_for(points: Float[np.ndarray, " _"]) -> type:
    """The Well's float32, unless that would blur the steps, as of seconds since 1970."""
    steps, rounded = (np.diff(np.asarray(points, kind)) for kind in (np.float64, np.float32))
    return np.float32 if np.allclose(rounded, steps, rtol=1e-4, atol=0) else np.float64


def _write(group: h5py.Group, key: str, values: ArrayLike, dtype: type, **attributes: bool) -> None:
    group.create_dataset(key, data=values, dtype=dtype).attrs.update(attributes)
