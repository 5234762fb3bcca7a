"""Which dimension is time, which are space, and which count trajectories or channels."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, get_args

from jaxretro._util.errors import InputError, listing
from jaxretro.data.reading.arrays import Array, Dim, Role, Store
from jaxretro.data.reading.layout import Known

_NAMES: dict[Role, str] = {
    "time": r"t|times?|time_counter|(ocean|sim|valid)_time|time_?steps?|frames?|snapshots?|dates?"
    r"|n_?(t|times?|frames)",
    "trajectory": r"(n_?)?(traj(ectory|ectories)?|(sample|member|reali[sz]ation|run|case|sim|simulation|seed"
    r"|experiment|episode)(s|_id)?)|ens(emble)?|batch|number",
    "channel": r"channels?|fields?|variables?",
    "component": r"comp(onents?)?|vector|",
    "space": r"n?[xyz][123cfhtuvw]?|[xyz]_\w+|r?lat|r?lon|latitude|longitude|r|theta|phi|lev|plev|level|depth|height"
    r"|i|j|rows?|cols?|width|south_north|west_east|bottom_top|(xi|eta|s)_rho",
}
#: Time, unless another dimension is: beside that, they are a forecast's leads.
_STEPS = {"step", "steps", "iteration"}
_TIMES = re.compile("t|times?|(sim|valid)_time")


def role_by_name(name: str) -> Role | None:
    return next((role for role, pattern in _NAMES.items() if re.fullmatch(pattern, name.lower())), None)


def with_roles(store: Store, layout: Known) -> Store:
    """A dimension that neither the file nor the layout explains gets none."""
    table = layout.dimensions if isinstance(layout.dimensions, dict) else {}
    listed = {key: names for key, array in store.arrays.items() if (names := _listed(array, layout))}
    renames = {old: new for old, new in table.items() if isinstance(new, str)}
    present = {dim.name for array in store.arrays.values() for dim in array.dims}
    if absent := [old for old in renames if old not in present]:
        raise InputError(
            f"`dimensions` names {listing(absent)}, but the file's are {listing(sorted(filter(None, present)))}"
        )
    known = {*present, *renames.values(), *(name for names in listed.values() for name in names)} - {None}
    if known and not set(layout.axes) <= known:
        raise InputError(
            f"`axes` lists {listing(layout.axes)}, but the dimensions are {listing(sorted(map(str, known)))}"
        )
    for key, names in listed.items():  # for the arrays that share these dimensions
        renames = {dim.name: new for dim, new in zip(store.arrays[key].dims, names, strict=True) if dim.name} | renames
    if layout.time in present - {None}:
        renames = {str(layout.time): "time"} | renames
    dims_of_file = (dim for array in store.arrays.values() for dim in array.dims)
    if (steps := present & _STEPS) and not any(_role(dim, store, layout, False) == "time" for dim in dims_of_file):
        renames = renames if "time" in renames.values() else dict.fromkeys(map(str, steps), "time") | renames
    arrays = {}
    for key in [*(key for key in table if key in listed), *store.arrays]:
        array = store.arrays[key]
        given: Sequence[str | None] = (
            listed[key] if key in listed else [renames.get(dim.name or "") for dim in array.dims]
        )
        dims = tuple(
            _named(dim, new, layout)
            if new
            else dim._replace(role=_role(dim, store, layout, "time" in renames.values()))
            for dim, new in zip(array.dims, given, strict=True)
        )
        arrays[key] = dataclasses.replace(array, dims=dims)
    return dataclasses.replace(store, arrays=arrays)


def _listed(array: Array, layout: Known) -> list[str] | None:
    """The names that the layout gives to its dimensions. One list is for all arrays of its length."""
    table = layout.dimensions if isinstance(layout.dimensions, dict) else {"*": layout.dimensions}
    for pattern, names in table.items():
        if isinstance(names, tuple) and (array.key == pattern or fnmatchcase(array.key, pattern)):
            kept = [name for name in names if len(names) == len(array.dims) or not name.endswith("?")]
            if len(kept) == len(array.dims):
                return [name.removesuffix("?") for name in kept]
            if array.key == pattern:
                raise InputError(f"{array} does not have the {len(kept)} dimensions {listing(kept)}")
    return None


def _named(dim: Dim, name: str, layout: Known) -> Dim:
    """In a description, a name that has no other meaning is that of a space axis."""
    if name in get_args(Role):
        return dim._replace(name=dim.name or name, role=name)  # type: ignore[arg-type]
    return dim._replace(name=name, role="space" if name in layout.axes else role_by_name(name) or "space")


def _role(dim: Dim, store: Store, layout: Known, has_time: bool) -> Role | None:
    if dim.name in layout.axes:
        return "space"
    if dim.name is None:
        return None
    points = store.arrays.get(dim.coordinate or "")
    role = role_by_name(dim.name) or _role_by_attributes(points.attributes if points else {})
    if dim.name == "" and not layout.labelled:
        role = None
    if role is None and layout.labelled and not (points and points.dims[0].name == dim.name):
        role = "space"
    if (role == "time" and has_time) or (role == "space" and (layout.axes or dim.size == 1)):
        role = None
    return "channel" if role is None and dim.size == 1 else role


def _role_by_attributes(attributes: Mapping[str, Any]) -> Role | None:
    axis, name, units = (str(attributes.get(key, "")).lower() for key in ("axis", "standard_name", "units"))
    if axis == "t" or name == "time" or " since " in units:
        return "time"
    if axis in ("x", "y", "z") or re.match("degrees?_?[ne]", units):
        return "space"
    return "trajectory" if name == "realization" else None


def find_times(store: Store, layout: Known, dim: Dim) -> Array | None:
    """The array that holds the times along a time dimension."""
    if isinstance(layout.time, float):
        return None
    if layout.time is not None and layout.time in store.arrays:
        return store.arrays[layout.time]
    if layout.time not in (None, dim.name):
        raise InputError(f"`time` names {layout.time}, but the arrays are {listing(store.arrays)}")
    found = (store.arrays.get(key or "") for key in (dim.coordinate, dim.name))
    own = next((array for array in found if array and array.is_real), None)
    if own and _TIMES.fullmatch(own.key):
        return own
    lists = (array for array in store.arrays.values() if array.is_real and array.shape == (dim.size,))
    return next((each for each in lists if _TIMES.fullmatch(each.key) and each.dims[0].name in (None, dim.name)), own)
