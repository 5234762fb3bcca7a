"""The layout of one Well file: what it holds and where, checked without reading a frame."""

import dataclasses
import itertools
import logging
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from jaxtyping import Float

from jaxretro.errors import InputError, by, listing
from jaxretro.trajectory import Boundaries, Boundary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Field:
    """A scalar, vector or tensor field. In `grid`, an axis along which it does not vary has length 1.

    `offset` is where its values start in the file, if they lie there as one run of float32.
    """

    name: str
    order: int
    channels: tuple[str, ...]
    sample_varying: bool
    time_varying: bool
    grid: tuple[int, ...]
    offset: int | None = dataclasses.field(compare=False)

    @property
    def key(self) -> str:
        return f"t{self.order}_fields/{self.name}"


@dataclass(frozen=True)
class WellFile:
    path: Path
    dataset_name: str
    trajectories: int
    coordinates: dict[str, Float[np.ndarray, " _"]]
    time: Float[np.ndarray, "trajectory time"]
    boundaries: Boundaries
    fields: tuple[Field, ...]
    scalars: dict[str, Float[np.ndarray, " trajectory"]]
    varying_scalars: dict[str, Float[np.ndarray, "trajectory time"]]

    @property
    def grid(self) -> tuple[int, ...]:
        return tuple(map(len, self.coordinates.values()))

    @property
    def frames(self) -> int:
        return self.time.shape[1]


def open_hdf5(path: Path) -> h5py.File:
    try:
        return h5py.File(path, "r")
    except OSError as error:
        if "truncated" in str(error):
            raise InputError(f"{path} is truncated, as by an incomplete download; fetch it again") from None
        if "signature" not in str(error):
            raise InputError(f"{path} cannot be opened: {error}") from None
        with path.open("rb") as file:
            page = file.read(256).lstrip().startswith(b"<")
        raise InputError(f"{path} is not an HDF5 file" + ("; it holds a web page" if page else "")) from None


def scan_file(path: Path) -> WellFile:
    with open_hdf5(path) as file:
        try:
            return _scan(file, path)
        except KeyError as error:
            raise InputError(f"{path} is not in The Well's format: {error.args[0]}") from None
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def _scan(file: h5py.File, path: Path) -> WellFile:
    dimensions = file["dimensions"]
    coordinates = {axis: np.asarray(dimensions[axis], np.float32) for axis in _texts(dimensions.attrs["spatial_dims"])}
    if not 1 <= len(coordinates) <= 3 or any(points.ndim != 1 for points in coordinates.values()):
        raise InputError("there must be one to three space axes, each with one list of coordinates")
    trajectories, frames = int(np.ravel(file.attrs["n_trajectories"])[0]), dimensions["time"].shape[-1]
    fields = tuple(
        _scan_field(dataset, name, order, coordinates, trajectories, frames, path)
        for order in range(3)
        for name, dataset in _listed(file, f"t{order}_fields").items()
    )
    if not any(field.time_varying for field in fields):
        raise InputError("no field varies in time")
    scalars = _listed(file, "scalars")
    varies = {name: bool(dataset.attrs["time_varying"]) for name, dataset in scalars.items()}
    return WellFile(
        path=path,
        dataset_name=_texts(file.attrs.get("dataset_name", path.stem))[0],
        trajectories=trajectories,
        coordinates=coordinates,
        time=_per_trajectory(dimensions["time"], trajectories, frames),
        boundaries=_scan_boundaries(file, list(coordinates), path),
        fields=fields,
        scalars={name: _per_trajectory(scalars[name], trajectories) for name in scalars if not varies[name]},
        varying_scalars={
            name: _per_trajectory(scalars[name], trajectories, frames) for name in scalars if varies[name]
        },
    )


def _texts(attribute: Any) -> list[str]:
    return [text.decode() if isinstance(text, bytes) else str(text) for text in np.ravel(attribute)]


def _listed(file: h5py.File, group: str) -> dict[str, h5py.Dataset]:
    """Only what `field_names` lists counts, and in that order."""
    if group not in file or not len(file[group]):
        return {}
    return {name: file[group][name] for name in _texts(file[group].attrs["field_names"])}


def _per_trajectory(dataset: h5py.Dataset, trajectories: int, *frames: int) -> np.ndarray:
    if dataset.size not in (math.prod(frames), trajectories * math.prod(frames)):
        raise InputError(f"{dataset.name} has shape {by(dataset.shape)}, not {by((trajectories, *frames))}")
    return np.broadcast_to(np.asarray(dataset, np.float32).reshape(-1, *frames), (trajectories, *frames))


def _scan_field(
    dataset: h5py.Dataset,
    name: str,
    order: int,
    coordinates: dict[str, np.ndarray],
    trajectories: int,
    frames: int,
    path: Path,
) -> Field:
    sample_varying, time_varying = bool(dataset.attrs["sample_varying"]), bool(dataset.attrs["time_varying"])
    shape = list(dataset.shape)
    for present, length, source in [(sample_varying, trajectories, "n_trajectories"), (time_varying, frames, "time")]:
        if present and shape and (found := shape.pop(0)) != length:
            raise InputError(f"{source} gives a length of {length}, but {name} holds {found}")

    grid, axes = tuple(map(len, coordinates.values())), len(coordinates)
    varying = np.resize(dataset.attrs.get("dim_varying", True), axes)
    kept = tuple(size if varies else 1 for size, varies in zip(grid, varying, strict=True))
    dropped = tuple(itertools.compress(grid, varying))
    # The specification, upstream's checker and its loader disagree on both counts, so every form is taken.
    components = [(axes,) * order, (axes**order,)]
    plain = dataset.dtype == np.float32 and dataset.file.filename == str(path)
    offset = dataset.id.get_offset() if plain and dataset.id.get_storage_size() == dataset.nbytes else None
    for space, tail in itertools.product([kept, dropped, grid], components):
        if tuple(shape) == space + tail:
            suffixes = ["".join(index) for index in itertools.product(coordinates, repeat=order)]
            channels = tuple(f"{name}_{suffix}" if suffix else name for suffix in suffixes)
            return Field(name, order, channels, sample_varying, time_varying, grid if space == grid else kept, offset)
    raise InputError(
        f"a frame of {name} has shape {by(shape)}, which does not match the {by(grid)} grid"
        + (f" with {by(components[0])} components" if order else "")
    )


def _scan_boundaries(file: h5py.File, axes: list[str], path: Path) -> Boundaries:
    ends = {(axis, end): Boundary.OPEN for axis in axes for end in (0, -1)}
    for name, group in sorted(file.get("boundary_conditions", {}).items()):
        kind = Boundary.parse(_texts(group.attrs["bc_type"])[0])
        spanned = _texts(group.attrs["associated_dims"])
        mask = np.asarray(group["mask"]).astype(bool)
        if not set(spanned) <= set(axes) or mask.ndim < len(spanned):
            raise InputError(f"the boundary {name} spans {listing(spanned)}, which fits neither its mask nor the grid")
        masks = mask.reshape(-1, *mask.shape[mask.ndim - len(spanned) :])  # any trajectory and time axes come first
        if not mask.any() and len(spanned) == 1:
            log.warning("%s: the mask of %s selects no point; taking both ends as %s", path, name, kind.name.lower())
            masks = ~masks
        for (index, axis), end in itertools.product(enumerate(spanned, 1), (0, -1)):
            edges = masks.take(end, index).reshape(len(masks), -1)
            marked = edges.all(axis=1) if kind == Boundary.WALL else edges.any(axis=1)
            if marked.any() != marked.all():
                raise InputError(f"the boundary {name} changes between trajectories or frames; split the file by it")
            if marked.all():
                ends[axis, end] = kind
    return tuple((ends[axis, 0], ends[axis, -1]) for axis in axes)
