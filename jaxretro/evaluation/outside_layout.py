"""What the variables and dimensions of a forecast from elsewhere stand for, checked against the truth."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import xarray as xr

from jaxretro._util.errors import InputError, by, listing
from jaxretro.core.trajectory import Trajectory
from jaxretro.evaluation.outside_times import LEADS, PERIODS, REFERENCE_TIMES

_NAMES = {
    "member": ("member", "realization", "realisation", "number", "ensemble", "ensemble_member", "members", "ens"),
    "trajectory": ("trajectory", "run", "simulation"),
    "lead": (*LEADS, *PERIODS, "frame", "valid_time", "time"),
    "start": ("start", *REFERENCE_TIMES, "time"),
}
_SPLITS = "train", "valid", "val", "validation", "test"
_SAME_POINT = 0.01  # of a cell


class Layout(NamedTuple):
    """`variables` are by field, and `dims` by role: member, trajectory, start and lead, where it has them."""

    variables: dict[str, str]
    dims: dict[str, str]
    space: tuple[str, ...]


def find_layout(dataset: xr.Dataset, truth: Trajectory) -> Layout:
    # A field that has a coordinate's name is written with an ending.
    found = (
        (name, each) for name in truth.names or () for each in (name, f"{name}_field") if each in dataset.data_vars
    )
    if not (variables := dict(found)):
        summaries = any(f"{name}_mean" in dataset for name in truth.names or ())
        raise InputError(
            f"it holds {listing(dataset.data_vars)}, and the truth's fields are {listing(truth.names or ())}"
            + "; scores need the members, and not only their summaries" * summaries
        )
    first, *others = (dataset[name] for name in variables.values())
    for other in others:
        if set(other.dims) != set(first.dims):
            raise InputError(f"{first.name} is over {listing(first.dims)}, and {other.name} over {listing(other.dims)}")
    for name, variable in variables.items():
        _require_units(name, dataset[variable].attrs.get("units"), truth.dataset.attributes_of(name).get("units"))

    left, dims = [str(dim) for dim in first.dims if dim not in truth.axes], {}
    for role, names in _NAMES.items():
        if dim := next((dim for name in names for dim in left if dim.lower() == name), None):
            dims[role] = dim
            left.remove(dim)
    unnamed = [axis for axis in truth.axes if axis not in first.dims]
    if len(left) != len(unnamed) or "lead" not in dims:
        raise InputError(
            f"its dimensions are {listing(first.dims)}. It needs the truth's axes, {listing(truth.axes)}, and time or "
            "lead, and may have member, trajectory and start; rename the others, or select one value of each"
        )
    renamed = dict(zip(unnamed, left, strict=True))
    return Layout(variables, dims, tuple(renamed.get(axis, axis) for axis in truth.axes))


def on_true_grid(dataset: xr.Dataset, layout: Layout, truth: Trajectory) -> xr.Dataset:
    """With its points in the truth's order. Its grid may be coarser, if its points are those of the averaged truth."""
    grid = tuple(dataset.sizes[dim] for dim in layout.space)
    labelled = truth.coordinates and all(dim in dataset.coords for dim in layout.space)
    if grid != truth.grid and not (labelled and all(map(int.__le__, grid, truth.grid))):
        raise InputError(f"its grid is {by(grid)}, and the truth's is {by(truth.grid)}")
    for dim, (axis, points) in zip(layout.space, truth.resized(grid).coordinates.items(), strict=False):
        own, points = dataset[dim].values, np.asarray(points)
        is_index = own.dtype.kind in "iu" and grid == truth.grid and (own == np.arange(len(own))).all()
        if (is_index and sorted(points) != list(own)) or not {own.dtype.kind, points.dtype.kind} <= set("iuf"):
            continue
        order = np.argsort(own)[np.argsort(np.argsort(points))]
        cell = np.diff(np.sort(points)).min() if len(points) > 1 else np.inf
        errors = np.abs(own[order].astype(float) - points)
        if not errors.max() <= _SAME_POINT * cell + 2 * np.spacing(np.float32(np.abs(points).max())):
            worst, coarse = errors.argmax(), f"its grid is {by(grid)}, and the truth's is {by(truth.grid)}; averaged, "
            raise InputError(
                f"{coarse * (grid != truth.grid)}the truth has a point at {axis} = {points[worst]:g}, "
                f"where its {dim} is {own[order][worst]:g}"
            )
        if (order != np.arange(len(order))).any():
            dataset = dataset.isel({dim: order})
    return dataset


def find_trajectories(dataset: xr.Dataset, layout: Layout, data: Sequence[Trajectory]) -> list[int]:
    """Where it keeps each of the truth's trajectories: by their sources, else their numbers, else their order."""
    dim = layout.dims.get("trajectory")
    count = dataset.sizes[dim] if dim else 1
    sources = [str(each) for each in np.atleast_1d(dataset.get("source", dataset.attrs.get("source", "")))]
    if len(sources) == count and all(map(_is_in_a_file, (*sources, *(each.source for each in data)))):
        places = {key: place for place, source in enumerate(sources) for key in (_wherever(source), source)}
        found = [places.get(each.source, places.get(_wherever(each.source))) for each in data]
        if None not in found and len(set(found)) == len(data):
            return [place for place in found if place is not None]
        missing = next((each for each, place in zip(data, found, strict=True) if place is None), data[-1])
        raise InputError(
            f"it has no forecast of {missing.source}, only of {listing(sources, 2)}. Forecast all the trajectories "
            "that are scored, or score fewer, as with --trajectories"
        )
    numbers = np.atleast_1d(dataset[dim].values).tolist() if dim and dim in dataset.coords else []
    if len(set(numbers)) == len(numbers) and set(range(len(data))) <= set(numbers):
        return [numbers.index(index) for index in range(len(data))]
    if count != len(data):
        raise InputError(
            f"it has {count} along `trajectory`, and the truth has {len(data)} trajectories. Forecast all that are "
            "scored, or score fewer, as with --trajectories"
        )
    return list(range(count))


def _is_in_a_file(source: str) -> bool:
    return re.search(r"\bof .*[/\\]", source) is not None


def _wherever(source: str) -> str:
    """What stays of a source when its dataset moves: the place in the file, the split and the file's name."""
    *folders, file = re.split(r"[/\\]", source)
    return " ".join(
        ["".join(folders[:1]).rpartition(" of ")[0], *(each for each in folders[-2:] if each in _SPLITS), file]
    )


def _require_units(field: str, own: str | None, true: str | None) -> None:
    if own and true and re.sub(r"[\s*^]", "", str(own)) != re.sub(r"[\s*^]", "", true):
        raise InputError(f"its {field} is in {own!r}, and the truth's in {true!r}; convert it, or spell them alike")
