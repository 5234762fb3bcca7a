"""The arrays in an HDF5 file, which a NetCDF-4 file is too."""

import functools
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from jaxretro._util.errors import InputError
from jaxretro.data.reading.arrays import NETCDF_FILL, Array, Dim, Reader, Store, plain
from jaxretro.data.reading.blocks import LZF, Chunked, Index, Strided, as_slices, can_undo
from jaxretro.data.reading.hdf5 import open_hdf5, texts

_MOST_OPEN_FILES = 64
_CHUNKS_WORTH_A_READ = 4096
_NO_VARIABLE = "This is a netCDF dimension but not a netCDF variable"
_BOOKKEEPING = ("DIMENSION_LIST", "REFERENCE_LIST", "_Netcdf4Coordinates", "_Netcdf4Dimid")
_LISTING = threading.Lock()


class Opener:
    """Opens a file's arrays, and keeps the last few files open: opening costs more than a small read."""

    def __init__(self) -> None:
        self.arrays = functools.lru_cache(_MOST_OPEN_FILES)(_open_arrays)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Opener, ()  # another process opens the files for itself


def _open_arrays(path: Path) -> Callable[[str], h5py.Dataset]:
    # Each open array has a cache of chunks, and a file may have a group for each of thousands of trajectories.
    return functools.lru_cache(8)(open_hdf5(path).__getitem__)


class _InHdf5:
    """Through h5py, or past it where the chunks need nothing of it."""

    def __init__(self, dataset: h5py.Dataset, path: Path, opener: Opener, filters: tuple[int, ...] | None) -> None:
        self.paths, self._name, self._opener, self._filters = (
            (path, *_sources(dataset, path)),
            dataset.name,
            opener,
            filters,
        )
        self._chunks: Chunked | None = None
        # Listing the chunks of a large file takes seconds, which a few reads would not win back.
        self._reads_to_go = dataset.size // math.prod(dataset.chunks or [1]) // _CHUNKS_WORTH_A_READ

    def read(self, index: Index) -> np.ndarray:
        if self._filters is not None and self._chunks is None:
            with _LISTING:
                self._reads_to_go -= 1
                if self._reads_to_go < 0 and self._chunks is None:
                    self._chunks = self._list_chunks(self._filters)
        values = self._chunks.read(index) if self._chunks else None
        return (
            np.asarray(self._opener.arrays(self.paths[0])(self._name)[as_slices(index)]) if values is None else values
        )

    def _list_chunks(self, filters: tuple[int, ...]) -> Chunked:
        with open_hdf5(self.paths[0]) as file:
            dataset = file[self._name]
            chunk, whole = dataset.chunks, math.prod(dataset.chunks) * dataset.dtype.itemsize
            starts = np.full([-(-size // each) for size, each in zip(dataset.shape, chunk, strict=True)], -1)
            sizes = np.zeros(starts.shape, np.int64) if filters else None

            def note(info: Any) -> None:
                place = tuple(map(int.__floordiv__, info.chunk_offset, chunk))
                skipped = 1 << filters.index(LZF) if LZF in filters and info.size >= whole else 0
                if info.filter_mask == skipped:
                    starts[place] = info.byte_offset
                    if sizes is not None:
                        sizes[place] = info.size

            dataset.id.chunk_iter(note)
            return Chunked(self.paths[0], dataset.dtype, chunk, filters, starts, sizes)


def hdf5_store(path: Path, opener: Opener) -> Store:
    arrays, attributes = {}, dict[str, Any]()
    with open_hdf5(path) as file:
        for key, node in _walk(file, "", ()):
            own = _attributes(node)
            if isinstance(node, h5py.Group):
                attributes |= {key + name: value for name, value in own.items()}
            elif node.shape is not None and not str(own.get("NAME")).startswith(_NO_VARIABLE):
                if node.dtype.kind == "f" and np.float32(NETCDF_FILL) == _fill_value(node):
                    own.setdefault("_FillValue", np.float64(NETCDF_FILL))
                key = key.replace("_nc4_non_coord_", "")
                arrays[key] = hdf5_array(node, path, opener, key, _dims(node, key, own), own)
    return Store(path, arrays, attributes)


def hdf5_array(
    dataset: h5py.Dataset, path: Path, opener: Opener, key: str, dims: tuple[Dim, ...], attributes: dict[str, Any]
) -> Array:
    file, dtype, shape = dataset.file, dataset.dtype, dataset.shape
    path = path if file.filename == str(path) else Path(file.filename).absolute()  # behind an external link
    is_plain = dtype.kind in "iuf" and not file.userblock_size and dataset.id.get_type() == h5py.h5t.py_create(dtype)
    settings = dataset.id.get_create_plist()
    filters = tuple(settings.get_filter(number)[0] for number in range(settings.get_nfilters()))
    reader: Reader
    if is_plain and (offset := dataset.id.get_offset()) and dataset.id.get_storage_size() == dataset.nbytes:
        strides = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        reader = Strided(path, shape, dtype, offset, strides)
    else:
        is_known = can_undo(filters) and hasattr(dataset.id, "chunk_iter")
        reader = _InHdf5(dataset, path, opener, filters if is_plain and is_known and dataset.chunks else None)
    return Array(key, dims, dtype, attributes, reader, dataset.chunks if filters else None)


def _walk(group: h5py.Group, prefix: str, above: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    """Unlike h5py's own, it follows links."""
    yield prefix, group
    for name in group:
        node = group.get(name)
        if isinstance(node, h5py.Dataset):
            yield prefix + name, node
        elif isinstance(node, h5py.Group) and node.id not in above:
            yield from _walk(node, f"{prefix}{name}/", (*above, group.id))


def _attributes(node: h5py.HLObject) -> dict[str, Any]:
    attributes = {}
    for name in node.attrs:
        if name not in _BOOKKEEPING:
            with suppress(OSError, TypeError):  # of a type that h5py lacks
                attributes[name] = plain(node.attrs[name])
    return attributes


def _fill_value(dataset: h5py.Dataset) -> Any:
    with suppress(RuntimeError):  # it may be undefined
        return dataset.fillvalue


def _dims(dataset: h5py.Dataset, key: str, attributes: dict[str, Any]) -> tuple[Dim, ...]:
    """Named by their labels, or else after their scales, which is how NetCDF stores its dimensions."""
    if attributes.get("CLASS") == "DIMENSION_SCALE" and dataset.ndim == 1:
        return (Dim(len(dataset), key.rpartition("/")[2], key),)
    labels = texts(attributes["DIMENSION_LABELS"]) if "DIMENSION_LABELS" in attributes else [None] * dataset.ndim
    scales = [""] * dataset.ndim
    if "DIMENSION_LIST" in dataset.attrs:
        with suppress(KeyError, ValueError, RuntimeError):  # a copied array may refer to scales in another file
            scales = [(dim[0].name or "").lstrip("/") if len(dim) else "" for dim in dataset.dims]
    return tuple(
        Dim(size, label or scale.rpartition("/")[2] or label, scale or None)
        for size, label, scale in zip(dataset.shape, labels, scales, strict=True)
    )


def _sources(dataset: h5py.Dataset, path: Path) -> list[Path]:
    """The files behind a virtual array. HDF5 would give zeros for one that is missing."""
    if not dataset.is_virtual:
        return []
    settings = dataset.id.get_create_plist()
    names = {settings.get_virtual_filename(number) for number in range(settings.get_virtual_count())}
    sources = []
    for name in sorted(name for name in names if name != "." and "%b" not in name):
        places = (path.parent / name, path.parent / Path(name).name if Path(name).is_absolute() else Path(name))
        if not (found := next((place for place in places if place.exists()), None)):
            raise InputError(f"{path}: the values of {dataset.name} lie in {places[0]}, which is missing")
        sources.append(found)
    return sources
