"""Which arrays of a store are fields, and what their channels are called."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence

from jaxretro._util.errors import InputError, listing
from jaxretro.core.components import components
from jaxretro.data.reading.arrays import Array, Dim, Store
from jaxretro.data.reading.contents import Field
from jaxretro.data.reading.drafting import unexplained
from jaxretro.data.reading.hdf5 import texts
from jaxretro.data.reading.layout import Known


def variables(store: Store, layout: Known) -> dict[str, Array]:
    """The arrays of numbers by name, but for those that describe the grid or the times of others."""
    describing = {layout.time, *layout.coordinates.values()}
    for array in store.arrays.values():
        describing |= {each for dim in array.dims if dim.role != "channel" for each in (dim.coordinate, dim.name)}
        describing |= {dim.coordinate for dim in array.dims}
        for key in ("bounds", "climatology", "grid_mapping"):
            describing |= set(str(array.attributes.get(key, "")).split())
    arrays = [array for key, array in store.arrays.items() if key not in describing and array.dtype.kind in "biufc"]
    short = Counter(array.key.rpartition("/")[2] for array in arrays)

    def name(key: str) -> str:
        last = key.rpartition("/")[2]
        return layout.names.get(key) or (last if short[last] == 1 else key.replace("/", "_"))

    return {name(array.key): array for array in arrays}


def is_chosen(name: str, array: Array, layout: Known) -> bool:
    """Whether `fields` may mean it, or one of its channels."""
    is_stack = any(dim.size > 1 for dim in array.having("channel"))
    return is_stack or any(old in (name, array.key) or old.startswith(f"{name}_") for old in layout.chosen.values())


def find_axes(store: Store, arrays: dict[str, Array], layout: Known) -> list[Dim]:
    """Those of the time series that have the most."""
    wanted = {name: array for name, array in arrays.items() if is_chosen(name, array, layout)} or arrays
    for name, array in wanted.items():
        _require_values(name, array, arrays)
    gridded = [array for array in wanted.values() if array.having("space") and not array.having(None)]
    if not (series := {name: array for name, array in wanted.items() if array in gridded and array.having("time")}):
        if gridded and not any(len(array.dims) > 2 and array.having(None) for array in wanted.values()):
            raise steady(f"{listing(gridded, 3)} has no time dimension", layout)
        raise InputError("no task varies in space") if layout.labelled else unexplained(store, layout)
    most = max((array.having("space") for array in series.values()), key=len)
    if len(most) > 3 or len({dim.name for dim in most}) < len(most):
        raise InputError(f"there must be one to three different space axes, not {listing(most)}; see `dimensions`")
    fitting = [
        name for name, array in series.items() if lies_on(array, most) and len(array.having("space")) == len(most)
    ]
    if others := [
        array for name, array in series.items() if name not in fitting and len(array.having("space")) == len(most)
    ]:
        raise InputError(
            f"{series[fitting[0]]} and {others[0]} lie on different grids. Choose those of one in dataset.yaml:\n\n"
            f"fields: [{', '.join(fitting)}]"
        )
    return most


def lies_on(array: Array, axes: Sequence[Dim]) -> bool:
    """Whether it has no dimension but time, trajectories, channels and some of these axes."""
    own = {(dim.name, dim.size) for dim in array.having("space")}
    return array.is_real and not array.having(None) and own <= {(dim.name, dim.size) for dim in axes}


def steady(reason: str, layout: Known) -> InputError:
    hint = (
        "; if each file is a piece of one run, write `join: time` in dataset.yaml, "
        "and if this one holds another's constant fields, `join: fields`"
    )
    return InputError(
        f"this is steady data: {reason}. A simulator needs frames that follow each other in time"
        + hint * (not layout.join and not layout.steady)
    )


def _require_values(name: str, array: Array, arrays: dict[str, Array]) -> None:
    def is_spectral(each: Array) -> bool:
        flags = each.attributes.get("grid_space", True)  # Dedalus's, for each axis
        return not (flags.all() if hasattr(flags, "all") else flags)

    if (is_spectral(array) or not array.is_real) and len(array.dims) > 1:
        others = [
            key for key, each in arrays.items() if each.is_real and not is_spectral(each) and each.having("space")
        ]
        what = "is stored as spectral coefficients" if is_spectral(array) else "holds complex numbers or coefficients"
        raise InputError(
            f"{name} {what}, but a simulator needs real values on the grid (in Dedalus, add_task(..., layout='g'))"
            + f". To read the others, write in dataset.yaml:\n\nfields: [{', '.join(others)}]" * bool(others)
        )


def as_fields(name: str, array: Array, store: Store, layout: Known) -> Iterator[Field]:
    dims = [dim for dim in array.having("channel", "component") if dim.size > 1 or dim.role == "component"]
    count = math.prod(dim.size for dim in dims)
    if given := _given_channels(name, array, count, layout):
        varies = bool(array.having("time"))
        yield from (Field(each, 0, (each,), varies, array, (pick,)) for pick, each in enumerate(given) if each)
        return
    labels = [_labels(dim, array, store, layout) for dim in dims]
    if dims and all(dim.role == "component" and each == labels[0] for dim, each in zip(dims, labels, strict=True)):
        yield Field.whole(name, len(dims), components(name, labels[0], len(dims)), array)
    elif len(dims) == 1 and not _numbers(labels[0]) and not set(labels[0]) <= set("xyz"):  # each is a field's name
        varies = bool(array.having("time"))
        yield from (Field(each, 0, (each,), varies, array, (pick,)) for pick, each in enumerate(labels[0]))
    else:
        yield Field.whole(name, 0, ["_".join([name, *entry]) for entry in itertools.product(*labels)], array)


def _given_channels(name: str, array: Array, count: int, layout: Known) -> list[str | None]:
    if isinstance(layout.channels, dict):
        given = layout.channels.get(array.key) or layout.channels.get(name, ())
    else:
        given = layout.channels if count > 1 or (len(layout.channels) == 1 and array.having("time")) else ()
    kept = [each for each in given if len(given) == count or not (each or "").endswith("?")]
    if given and len(kept) != count:
        raise InputError(f"{array} has {count} channels, not the {len(given)} in `channels`: {listing(given)}")
    return [each and each.removesuffix("?") for each in kept]


def _labels(dim: Dim, array: Array, store: Store, layout: Known) -> list[str]:
    points = store.arrays.get(dim.coordinate or "")
    if points and points.dtype.kind in "OSUT":
        rows = points.whole().reshape(dim.size, -1)  # NetCDF-3 keeps text letter by letter
        return ["".join(texts(row)).strip() for row in rows]
    axes = [str(each.name) for each in array.having("space")]
    if dim.role == "component" and layout.labelled and dim.size > len(axes):
        # A vector also has a component along each coordinate that nothing varies along.
        stored = [each for each in array.dims if each.role in ("space", "channel")]
        axes = [str(each.name) if each.role == "space" else letter for each, letter in zip(stored, "xyz", strict=False)]
    # With y before x, nothing says whether the components go by the axes or by the alphabet.
    is_clear = layout.labelled or axes == sorted(axes) or not set(axes) <= set("xyz")
    if dim.role == "component" and dim.size == len(set(axes)) and is_clear:
        return axes
    return [f"{value:g}" for value in (points.whole() if points and points.is_real else range(dim.size))]


def _numbers(labels: Sequence[str]) -> bool:
    return all(label.lstrip("-")[:1].isdigit() for label in labels)
