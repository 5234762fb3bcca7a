"""Several files as one store: the pieces of a run in time, of a set of trajectories, or of its fields."""

import dataclasses
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jaxretro._util.errors import InputError
from jaxretro.data.reading.arrays import PACKING, Array, Dim, Held, Reader, Role, Store
from jaxretro.data.reading.blocks import Index
from jaxretro.data.reading.contents import MASK_NAMES
from jaxretro.data.reading.dimensions import find_times
from jaxretro.data.reading.layout import Known
from jaxretro.data.reading.times import in_units

log = logging.getLogger(__name__)

#: The end of the name of one of Dedalus's sets.
SET = re.compile(r"_s\d+$")


@dataclass(frozen=True, eq=False)
class _Joined:
    """Part i gives the entries from `starts[i]` to `starts[i + 1]` of `axis`."""

    parts: Sequence[Array]
    axis: int
    starts: np.ndarray

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(path for part in self.parts for path in part.reader.paths)

    def read(self, index: Index) -> np.ndarray:
        rest, pieces = index[self.axis], []
        while rest:
            number = int(self.starts.searchsorted(rest[0], "right")) - 1
            start, stop = self.starts[number : number + 2].tolist()
            own = range(rest.start - start, min(rest.stop, stop) - start, rest.step)
            pieces.append(self.parts[number].read((*index[: self.axis], own, *index[self.axis + 1 :])))
            rest = rest[len(own) :]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, self.axis)


@dataclass(frozen=True, eq=False)
class _Frame:
    """Puts a dimension of one frame before an array's own."""

    reader: Reader

    @property
    def paths(self) -> tuple[Path, ...]:
        return self.reader.paths

    def read(self, index: Index) -> np.ndarray:
        return np.asarray(self.reader.read(index[1:]))[None]


def is_snapshot(store: Store) -> bool:
    return not any(array.having("time") for array in store.arrays.values())


def _as_frame(store: Store, layout: Known) -> Store:
    """A snapshot with a time dimension. Its lone numbers, such as its time, are then one for each frame."""
    most = max((len(array.having("space")) for array in store.arrays.values()), default=0)
    grid = {*layout.coordinates.values(), *(dim.name for array in store.arrays.values() for dim in array.dims)}
    arrays = dict(store.arrays)
    for key, array in store.arrays.items():
        is_field = len(array.having("space")) == most and key not in grid and not MASK_NAMES.search(key)
        if (is_field and key != (layout.mask or "").removeprefix("not ")) or (array.is_real and not array.dims):
            dims = (Dim(1, "time", role="time"), *array.dims)
            arrays[key] = dataclasses.replace(array, dims=dims, reader=_Frame(array.reader), chunk=None)
    return dataclasses.replace(store, arrays=arrays)


def join(stores: Sequence[Store], layout: Known) -> Store:
    """Files that hold the same arrays follow each other, and those that hold others stand side by side."""
    if layout.join == "time" and all(map(is_snapshot, stores)):
        stores = [_as_frame(store, layout) for store in stores]
    series = defaultdict(list)
    for store in stores:
        gridded = frozenset(key for key, array in store.arrays.items() if array.having("space") and len(array.dims) > 1)
        series[gridded or frozenset(store.arrays)].append(store)
    whole = [
        _along_time(each, layout) if layout.join == "time" else _along_trajectories(each, layout)
        for each in series.values()
    ]
    arrays: dict[str, Array] = {}
    for store in whole:
        _require_same_points(whole[0], store, None)
        if twice := [
            key
            for key in store.arrays
            if key in arrays and store.arrays[key].having("time") and len(arrays[key].dims) > 1
        ]:
            raise InputError(f"{store} and {whole[0]} both hold {twice[0]}, but not the same other arrays")
        arrays |= {key: array for key, array in store.arrays.items() if key not in arrays}
    path = stores[0].path
    if len({store.path for store in stores}) > 1:
        path = path.with_stem(SET.sub("_s*", path.stem)) if SET.search(path.stem) else path.parent
    return dataclasses.replace(whole[0], arrays=arrays, path=path)


def _along_trajectories(stores: Sequence[Store], layout: Known) -> Store:
    if len(stores) > 1 and layout.join == "fields":
        raise InputError(f"{stores[0]} and {stores[1]} hold the same fields, so `join: fields` does not fit them")
    return _concatenated(stores, "trajectory", [_shortest(store, "trajectory") for store in stores])


def _along_time(stores: Sequence[Store], layout: Known) -> Store:
    """After a restart, the later file's frames replace those that they overlap."""
    dims = [dim for array in stores[0].arrays.values() for dim in array.having("time")]
    counts = [_shortest(store, "time") for store in stores]
    if not dims or not (clock := find_times(stores[0], layout, dims[0])):
        return _concatenated(stores, "time", counts)
    if odd := [store for store in stores if clock.key not in store.arrays or len(store.arrays[clock.key].dims) != 1]:
        raise InputError(f"{odd[0]}: to be joined in time, it needs one list of times in {clock.key}")
    runs = []
    for store, count in zip(stores, counts, strict=True):
        own = store.arrays[clock.key]
        if len(times := in_units(own.whole(), own.attributes, clock.attributes)[:count]):
            runs.append((store, times))
    if not runs:
        raise InputError(f"{stores[0]} holds no frames")
    if not all(SET.search(store.path.stem) for store in stores):  # sets are in the order that they were written in
        runs.sort(key=lambda run: run[1][0])
    steps = np.concatenate([np.diff(times) for _, times in runs])
    near, limit, kept = np.median(steps) / 2 if len(steps) else 0, np.inf, []
    for store, times in reversed(runs):
        count = int(np.count_nonzero(times < limit - near))
        if not count and not SET.search(store.path.stem):
            raise InputError(f"{store} starts at the same time as another file, so `join: time` does not fit them")
        if count < len(times) - 1:
            log.warning("%s: a later file replaces its last %d frames, as after a restart", store, len(times) - count)
        kept.append((store, times[:count]))
        limit = min(limit, times[0])
    kept = [run for run in reversed(kept) if len(run[1])]
    whole = _concatenated([store for store, _ in kept], "time", [len(times) for _, times in kept])
    times = np.concatenate([times for _, times in kept])
    attributes = {key: value for key, value in clock.attributes.items() if key not in PACKING}
    clock = Array(
        clock.key, (clock.dims[0]._replace(size=len(times), role="time"),), times.dtype, attributes, Held(times)
    )
    return dataclasses.replace(whole, arrays={**whole.arrays, clock.key: clock})


def _shortest(store: Store, role: Role) -> int:
    """A solver that is stopped while it writes leaves some arrays a frame short."""
    return min((dim.size for array in store.arrays.values() for dim in array.having(role)[:1]), default=0)


def _concatenated(stores: Sequence[Store], role: Role, counts: Sequence[int]) -> Store:
    first, starts = stores[0], np.cumsum([0, *counts])
    if len(stores) > 1 and not starts[-1]:
        raise InputError(f"{first} has no {role} dimension to be joined along")
    for store in stores[1:]:
        _require_same_points(first, store, role)
    arrays = dict(first.arrays)
    for key, array in first.arrays.items():
        if not (along := array.having(role)):
            continue
        axis, parts = array.dims.index(along[0]), [store.arrays.get(key) for store in stores]
        for store, part in zip(stores, parts, strict=True):
            if part is None or _outline(part, axis) != _outline(array, axis):
                raise InputError(
                    f"the files do not fit together: {first} has {array}, and {store} {part or 'lacks it'}"
                )
        dims = (*array.dims[:axis], along[0]._replace(size=int(starts[-1])), *array.dims[axis + 1 :])
        attributes = {name: value for name, value in array.attributes.items() if name not in PACKING}  # parts unpack
        joined = _Joined([part for part in parts if part], axis, starts)
        arrays[key] = dataclasses.replace(
            array, dims=dims, attributes=attributes, reader=joined, was_filled=array.is_filled
        )
    return dataclasses.replace(first, arrays=arrays)


def _outline(array: Array, axis: int) -> list[Dim]:
    return [dim._replace(coordinate=None, size=0) if place == axis else dim for place, dim in enumerate(array.dims)]


def _require_same_points(first: Store, other: Store, joined: Role | None) -> None:
    for key, array in first.arrays.items():
        theirs = other.arrays.get(key)
        is_shared = len(array.dims) == 1 and array.is_real and array.dims[0].role in {"space", "time"} - {joined}
        if (
            is_shared
            and theirs
            and theirs is not array
            and array.dims[0].coordinate == key
            and not np.array_equal(array.whole(), theirs.whole())
        ):
            raise InputError(f"the files do not fit together: {first} and {other} differ in {key}")
