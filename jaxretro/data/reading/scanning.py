"""From a store and its layout to what it holds, checked without reading a frame."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxretro._util.errors import InputError, by, listing
from jaxretro.data.reading.arrays import Array, Dim, Store
from jaxretro.data.reading.contents import MASK_NAMES, DataFile, Field
from jaxretro.data.reading.dimensions import find_times, role_by_name
from jaxretro.data.reading.fields import as_fields, find_axes, is_chosen, lies_on, steady, variables
from jaxretro.data.reading.layout import Known

Counts = Mapping[str | None, int]

_KEPT_ATTRIBUTES = ("units", "calendar", "long_name", "standard_name", "axis", "positive")


def scan_store(store: Store, layout: Known) -> DataFile:
    """The store's dimensions have their roles. What `amended` takes from a layout is left to it."""
    arrays = variables(store, layout)
    axes = find_axes(store, arrays, layout)
    fields, left_out = _fields(store, arrays, axes, layout)
    gridded = [field.array for field in fields]
    counts = _counts(gridded)
    if several := [array for array in gridded if len(array.having("time")) > 1]:
        raise InputError(f"{several[0]} has two dimensions of time; give one as `trajectory` in `dimensions`")
    clocks = [dim for array in gridded for dim in array.having("time")]
    if len({dim.name for dim in clocks}) > 1:
        raise InputError(f"the fields have different times, {listing(dict.fromkeys(clocks))}; choose some in `fields`")
    times = find_times(store, layout, clocks[0])
    time = _rows(times, counts) if times else None
    arrays = {name: array for name, array in arrays.items() if array is not times}
    frames = _count_frames(store, clocks, time, layout)
    points = {str(dim.name): _find_points(store, dim, layout) for dim in axes}
    scalars, varying_scalars = {}, {}
    for name, array in _parameters(store, arrays, counts).items():
        if not array.having("time"):
            scalars[name] = per_trajectory(array, counts)[:, 0].astype(np.float32)
        elif array.having("time")[0].size >= frames:
            varying_scalars[name] = per_trajectory(array, counts)[:, :frames].astype(np.float32)
    attributes = {name: _kept(array) for name, array in (points | {"time": times}).items() if array}
    for field in fields:
        own = _kept(field.array)
        is_alone = all(dim.size == 1 for dim in field.array.having("channel", "component"))
        attributes |= dict.fromkeys(
            field.channels, own if is_alone else {key: own[key] for key in own.keys() & {"units"}}
        )
    return DataFile(
        path=store.path,
        group=store.group,
        layout=str(layout.layout),
        counts=counts,
        frames=frames,
        coordinates={str(dim.name): _coordinates(dim, points[str(dim.name)], counts) for dim in axes},
        time=None if time is None else time[:, :frames],
        fields=tuple(fields),
        scalars=scalars,
        varying_scalars=varying_scalars,
        attributes=attributes,
        left_out=tuple(
            line for name, line in left_out.items() if name in arrays.keys() - scalars.keys() - varying_scalars.keys()
        ),
    )


def _fields(
    store: Store, arrays: dict[str, Array], axes: Sequence[Dim], layout: Known
) -> tuple[list[Field], dict[str, str]]:
    """One that lacks an axis, such as a mean profile, is a field only if it is asked for."""
    fields, left_out = list[Field](), {}
    auxiliary = {name for array in arrays.values() for name in str(array.attributes.get("coordinates", "")).split()}
    for name, array in arrays.items():
        is_asked = (layout.chosen and is_chosen(name, array, layout)) or name == (layout.mask or "").removeprefix(
            "not "
        )
        spans = len(array.having("space"))
        if lies_on(array, axes) and spans and (is_asked or spans == len(axes)):
            if is_asked or array.key not in auxiliary or array.having("time") or MASK_NAMES.search(name):
                fields += as_fields(name, array, store, layout)
        elif (
            not layout.chosen
            and name not in layout.scalars.values()
            and not (layout.labelled and array.key.startswith("scales/"))
        ):
            if spans == len(axes) and array.having("time") and (unknown := array.having(None)):
                raise InputError(
                    f"nothing explains the dimension {unknown[0]} of {array}. In dataset.yaml, say what it is, as in "
                    f"`dimensions: {{{unknown[0].name}: component}}` (or channel, trajectory or space), or choose "
                    "other `fields`"
                )
            reason = "has a dimension that nothing explains" if array.having(None) else "does not fill the grid"
            left_out[name] = f"{array}, which {reason}"
    return fields, left_out


def _counts(arrays: Sequence[Array]) -> Counts:
    sizes = dict.fromkeys((dim.name, dim.size) for array in arrays for dim in array.having("trajectory"))
    if len(counts := dict(sizes.keys())) < len(sizes):
        raise InputError(f"the fields hold different numbers of trajectories: {listing(arrays)}")
    for array in arrays:
        if len({dim.name for dim in array.having("trajectory")}) < len(array.having("trajectory")):
            raise InputError(f"two dimensions of {array} have one name; call the second `member`")
    return counts


def _count_frames(store: Store, clocks: Sequence[Dim], time: np.ndarray | None, layout: Known) -> int:
    """PDEBench has one time more than frames, and a solver that was stopped may have one fewer."""
    lengths = {dim.size for dim in clocks} | (set() if time is None else {time.shape[1]})
    if max(lengths) - min(lengths) > 1:
        raise InputError(f"the fields and their times differ in length: {listing(sorted(lengths))}")
    last = store.attributes.get(layout.last_frame or "", -1)
    frames = min(*lengths, int(last) + 1 if last >= 0 else math.inf)
    if frames < 2:
        raise steady("it has one frame", layout) if frames else InputError("it holds no frames")
    return int(frames)


def _rows(array: Array, counts: Counts) -> Float[np.ndarray, "trajectory _"]:
    """A list of times or points for each trajectory. Only float32 stays so: late times need their digits."""
    total = math.prod(counts.values())
    if not array.is_real or not array.dims:
        raise InputError(f"{array} must be a list of numbers")
    if array.having(None) and math.prod(array.shape[:-1]) not in (1, total):
        raise InputError(f"{array} must be one list, or one for each of {total} trajectories")
    values = (
        array.whole().reshape(-1, array.shape[-1] or 1)
        if array.having(None) or len(array.dims) == 1
        else per_trajectory(array, counts)
    )
    values = values.astype(np.float32 if values.dtype.newbyteorder("=") == np.float32 else np.float64, copy=False)
    return np.broadcast_to(values, (total, values.shape[1])) if values.size else np.empty((total, 0))


def per_trajectory(array: Array, counts: Counts) -> Float[np.ndarray, "trajectory _"]:
    names = [dim.name if dim.role == "trajectory" else "" for dim in array.dims]
    leading = [names.index(name) for name in counts if name in names]
    values = np.moveaxis(array.whole(), leading, range(len(leading)))
    values = values.reshape(*(size if name in names else 1 for name, size in counts.items()), -1)
    return np.broadcast_to(values, (*counts.values(), values.shape[-1])).reshape(-1, values.shape[-1])


def _find_points(store: Store, dim: Dim, layout: Known) -> Array | None:
    if isinstance(key := layout.coordinates.get(str(dim.name)), str):
        if key not in store.arrays:
            raise InputError(f"`coordinates` names {key}, but the arrays are {listing(store.arrays)}")
        return store.arrays[key]
    found = (store.arrays.get(each or "") for each in (dim.coordinate, dim.name))
    return next((array for array in found if array and array.is_real and len(array.dims) == 1), None)


def _coordinates(dim: Dim, array: Array | None, counts: Counts) -> Float[np.ndarray, "trajectory _"]:
    if array is None:
        return np.broadcast_to(np.arange(dim.size, dtype=np.float32), (math.prod(counts.values()), dim.size))
    points = _rows(array, counts)
    if points.shape[1] not in (dim.size, dim.size + 1):
        raise InputError(f"{array} has {by(array.shape)} points, but the fields have {dim}; check `dimensions`")
    return points if points.shape[1] == dim.size else (points[:, 1:] + points[:, :-1]) / 2  # they are cell edges


def _parameters(store: Store, arrays: dict[str, Array], counts: Counts) -> dict[str, Array]:
    """The arrays with one number for each trajectory or frame. That of a sweep is its dimension's coordinate."""
    swept = {name: store.arrays[name] for name in counts if name in store.arrays and name and not role_by_name(name)}
    return {
        name: array
        for name, array in (arrays | swept).items()
        if array.is_real
        and " since " not in str(array.attributes.get("units"))
        and all(dim.size == 1 or dim.role == "time" or counts.get(dim.name) == dim.size for dim in array.dims)
    }


def _kept(array: Array) -> dict[str, Any]:
    return {key: array.attributes[key] for key in _KEPT_ATTRIBUTES if isinstance(array.attributes.get(key), str)}
