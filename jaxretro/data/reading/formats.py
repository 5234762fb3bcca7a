"""Opening HDF5, NetCDF, Zarr and NumPy files, and xarray's datasets, as stores of arrays."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from jaxretro._util.errors import InputError
from jaxretro._util.extras import import_extra
from jaxretro.data.reading.arrays import NETCDF_FILL, Array, Dim, Held, Store, fill_values, plain
from jaxretro.data.reading.blocks import Strided
from jaxretro.data.reading.hdf5_arrays import Opener, hdf5_store
from jaxretro.data.reading.times import as_numbers

#: The key of the one array in a `.npy` file.
LONE = "array"
#: Stands for the path of an `xarray.Dataset`.
IN_MEMORY = Path("the xarray.Dataset")


def is_zarr(path: Path) -> bool:
    """One that holds only groups, or a group for each split, is a folder of stores."""
    if (kind := _zarr_node(path)) != "group":
        return kind is not None
    return not _zarr_node(path / "train") and any(_zarr_node(each) == "array" for each in path.iterdir())


def _zarr_node(path: Path) -> str | None:
    if (path / "zarr.json").is_file():
        with _opening(path, "a Zarr store"):
            return json.loads((path / "zarr.json").read_bytes())["node_type"]
    return next((kind for kind in ("group", "array") if (path / f".z{kind}").is_file()), None)


def open_store(path: Path, opener: Opener) -> Store:
    """The first bytes tell the format, since `.nc` stands for two."""
    if path.is_dir():
        return _zarr(path)
    try:
        with path.open("rb") as file:
            start = file.read(6)
    except OSError as error:
        raise InputError(f"{path} cannot be opened: {error.strerror}") from None
    if start == b"\x93NUMPY":
        return _npy(path)
    if start.startswith(b"CDF"):
        return _netcdf5(path) if start[3:4] == b"\x05" else _netcdf3(path)
    if start.startswith(b"PK"):
        raise InputError(f"{path} is a zip archive, which cannot be read in place; unzip it into a folder")
    return hdf5_store(path, opener)


def xarray_store(data: Any, path: Path = IN_MEMORY) -> Store:
    """Its variables are read as they are sliced, and so stay on disk or in dask until then."""
    import xarray as xr

    if isinstance(data, xr.DataArray):
        data = data.to_dataset(name=data.name or LONE)
    if not isinstance(data, xr.Dataset):
        raise InputError(
            f"data must be a path or an xarray.Dataset, not {type(data).__name__}; see Trajectory for arrays"
        )
    arrays = {}
    for key, variable in data.variables.items():
        variable = as_numbers(variable)
        dims = tuple(Dim(size, str(dim), str(dim) if dim in data else None) for dim, size in variable.sizes.items())
        # Once xarray has decoded a variable, these are in its encoding.
        attributes = {name: variable.encoding[name] for name in ("bounds", "grid_mapping") if name in variable.encoding}
        attributes |= {name: plain(value) for name, value in variable.attrs.items()}
        if key in data.data_vars:
            attributes["coordinates"] = " ".join([attributes.get("coordinates", ""), *map(str, data.coords)])
        files = () if path == IN_MEMORY else (path / str(key) if path.is_dir() else path,)
        chunk = variable.encoding.get("chunks") or variable.encoding.get("chunksizes")
        chunk = chunk if chunk and len(chunk) == len(dims) else None
        arrays[str(key)] = Array(
            str(key),
            dims,
            variable.dtype,
            attributes,
            Held(variable, files),
            chunk,
            bool(fill_values(variable.encoding)),
        )
    return Store(path, arrays, {str(name): plain(value) for name, value in data.attrs.items()})


@contextmanager
def _opening(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, IndexError, EOFError) as error:
        raise InputError(f"{path} cannot be opened as {kind}: {' '.join(str(error).split())}") from None


def _npy(path: Path) -> Store:
    with _opening(path, "a whole NumPy array of numbers"):
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    reader = Strided(path, array.shape, array.dtype, array.offset, array.strides)
    return Store(path, {LONE: Array(LONE, tuple(map(Dim, array.shape)), array.dtype, {}, reader)})


def _zarr(path: Path) -> Store:
    """xarray describes it, and TensorStore reads it in a quarter of the time, unless it lacks one of its codecs."""
    import tensorstore
    import xarray as xr

    import_extra("zarr", "formats")
    with _opening(path, "a Zarr store with named dimensions"):
        # A consolidated description is out of date once frames are appended without it.
        data = xr.open_dataset(path, engine="zarr", decode_cf=False, cache=False, consolidated=False)
    store, driver = xarray_store(data, path), "zarr3" if (path / "zarr.json").is_file() else "zarr"
    arrays = dict(sorted(store.arrays.items()))  # zarr lists them in the order that they happen to load
    for key, array in store.arrays.items():
        if driver == "zarr" and array.attributes.get("_FillValue") == 0 and "scale_factor" not in array.attributes:
            # Zarr 2 has one value for missing cells and unwritten chunks, and by default that is a plain zero.
            attributes = {name: value for name, value in array.attributes.items() if name != "_FillValue"}
            arrays[key] = array = dataclasses.replace(array, attributes=attributes)
        if array.is_real and len(array.dims) > 1:
            with suppress(ValueError):
                spec = {"driver": driver, "kvstore": {"driver": "file", "path": str(path / key)}}
                arrays[key] = dataclasses.replace(
                    array, reader=Held(tensorstore.open(spec, read=True).result(), (path / key,))
                )
    return dataclasses.replace(store, arrays=arrays)


def _netcdf5(path: Path) -> Store:
    import xarray as xr

    import_extra("netCDF4", "formats")
    with _opening(path, "NetCDF"):
        return _with_default_fill(
            xarray_store(xr.open_dataset(path, engine="netcdf4", decode_cf=False, cache=False), path)
        )


def _netcdf3(path: Path) -> Store:
    import xarray as xr
    from scipy.io import netcdf_file

    with _opening(path, "a whole NetCDF file"):
        with xr.open_dataset(path, engine="scipy", decode_cf=False) as data:
            store = xarray_store(data, path)
        with netcdf_file(path, mmap=True) as file:
            readers = {key: _located(path, file.variables[key].data) for key in store.arrays}
    arrays = {key: dataclasses.replace(array, reader=readers[key]) for key, array in store.arrays.items()}
    return _with_default_fill(dataclasses.replace(store, arrays=arrays))


def _located(path: Path, view: np.ndarray) -> Strided:
    """Where a view into a map of the whole file lies in it."""
    whole = view
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    return Strided(path, view.shape, view.dtype, view.ctypes.data - whole.ctypes.data, view.strides)


def _with_default_fill(store: Store) -> Store:
    fill = {"_FillValue": np.float64(NETCDF_FILL)}
    arrays = {
        key: dataclasses.replace(array, attributes=fill | dict(array.attributes)) if array.dtype.kind == "f" else array
        for key, array in store.arrays.items()
    }
    return dataclasses.replace(store, arrays=arrays)
