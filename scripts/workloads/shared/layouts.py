"""One flow in each layout that the loader reads, stored as that layout's generator stores it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import h5py
import numpy as np

FRAMES, TRAJECTORIES = 21, 8
NAMES = ("density", "velocity_x", "velocity_y", "pressure")
CFD_KEYS, ARENA_KEYS = ("density", "Vx", "Vy", "pressure"), ("u", "vx", "vy")

#: Gives trajectory i as `(time, channel, x, y)`.
Flow = Callable[[int], np.ndarray]


def _fill(path: Path, count: int, arrays: Callable[[int], dict[str, np.ndarray]], chunked: bool = False) -> h5py.File:
    file = h5py.File(path, "w")
    for index in range(count):
        for key, values in arrays(index).items():
            chunks = (1, 1, *values.shape[1:]) if chunked else None
            file.require_dataset(key, (count, *values.shape), values.dtype, chunks=chunks)[index] = values
    return file


def _pdegym(folder: Path, count: int, flow: Flow) -> None:
    _fill(folder / "CE-RP.nc", count, lambda index: {"data": flow(index)}, chunked=True).close()
    (folder / "dataset.yaml").write_text("splits:\n")


def _pdebench(folder: Path, count: int, flow: Flow) -> None:
    with _fill(
        folder / "2D_CFD.hdf5", count, lambda i: dict(zip(CFD_KEYS, flow(i).swapaxes(0, 1), strict=True))
    ) as file:
        for axis, size in zip("txy", file["density"].shape[1:], strict=True):
            file[f"{axis}-coordinate"] = np.arange(size + (axis == "t"), dtype=np.float32)


def _lzf(folder: Path, count: int, flow: Flow) -> None:
    with h5py.File(folder / "2D_diff-react.h5", "w") as file:
        for index in range(count):
            data = file.create_dataset(
                f"{index:04}/data", data=np.moveaxis(flow(index)[:, :2], 1, -1), compression="lzf"
            )
            for axis, size in zip("txy", data.shape, strict=False):
                file[f"{index:04}/grid/{axis}"] = np.arange(size, dtype=np.float32)


def _pdearena(folder: Path, count: int, flow: Flow) -> None:
    def arrays(index: int) -> dict[str, np.ndarray]:
        values = flow(index).astype(np.float64).swapaxes(0, 1)
        points = {axis: np.arange(float(size)) for axis, size in zip("txy", values.shape[1:], strict=True)}
        return {f"train/{key}": each for key, each in (dict(zip(ARENA_KEYS, values, strict=False)) | points).items()}

    _fill(folder / "NavierStokes2D_train.h5", count, arrays).close()


def _dedalus(folder: Path, count: int, flow: Flow) -> None:
    for index in range(count):
        values = flow(index).astype(np.float64)
        with h5py.File(folder / f"run{index}_s1.h5", "w") as file:
            file["scales/sim_time"] = np.arange(float(FRAMES))
            for key, task in {"density": values[:, 0], "velocity": values[:, 1:3], "pressure": values[:, 3]}.items():
                data = file.create_dataset(f"tasks/{key}", (1, *task.shape[1:]), task.dtype, maxshape=task.shape)
                for dim, label in zip(data.dims, ["t", *[""] * (task.ndim - 3), "x", "y"], strict=True):
                    dim.label = label
                data.resize(FRAMES, axis=0)
                data[...] = task


def _labelled(count: int, flow: Flow) -> Any:
    import xarray as xr

    values = np.stack([flow(index) for index in range(count)])
    return xr.Dataset({name: (("run", "time", "x", "y"), values[:, :, place]) for place, name in enumerate(NAMES)})


def _netcdf(folder: Path, count: int, flow: Flow) -> None:
    _labelled(count, flow).to_netcdf(folder / "flow.nc", engine="h5netcdf")


def _deflate(folder: Path, count: int, flow: Flow) -> None:
    encoding = {"zlib": True, "complevel": 1, "shuffle": True, "chunksizes": (1, 1, *flow(0).shape[2:])}
    _labelled(count, flow).to_netcdf(folder / "flow.nc", engine="h5netcdf", encoding=dict.fromkeys(NAMES, encoding))


def _zarr(folder: Path, count: int, flow: Flow) -> None:
    encoding = dict.fromkeys(NAMES, {"chunks": (1, 1, *flow(0).shape[2:])})  # noqa: RUF024
    _labelled(count, flow).to_zarr(folder / "flow.zarr", encoding=encoding, consolidated=False)


def _npy(folder: Path, count: int, flow: Flow) -> None:
    np.save(folder / "flow.npy", np.stack([np.moveaxis(flow(index), 1, -1) for index in range(count)]))
    (folder / "dataset.yaml").write_text("dimensions: [trajectory, time, x, y, channel]\n")


#: Each one's title and writer.
LAYOUTS = {
    "pdegym": ("PDEgym", _pdegym),
    "pdebench": ("PDEBench's flows", _pdebench),
    "lzf": ("PDEBench's groups, lzf", _lzf),
    "pdearena": ("PDEArena", _pdearena),
    "dedalus": ("Dedalus", _dedalus),
    "netcdf": ("NetCDF", _netcdf),
    "deflate": ("NetCDF, deflate", _deflate),
    "zarr": ("Zarr, zstd", _zarr),
    "npy": (".npy", _npy),
}


def usual_reader(layout: str, folder: Path) -> Callable[[int, slice], list[np.ndarray]]:
    """What a PyTorch dataset for this layout does to read a window: `(time, channel, x, y)` arrays, to be joined.

    Files stay open and only the window is read, which is more than PDEBench's and PDEArena's own loaders do.
    """
    paths = sorted(path for path in folder.iterdir() if path.suffix != ".yaml")
    if layout in ("netcdf", "deflate", "zarr"):
        import netCDF4
        import xarray as xr

        netCDF4.set_chunk_cache(2**20)  # its default would hold all of this data, as it would no real dataset
        data = xr.open_dataset(paths[0], cache=False, **({"consolidated": False} if layout == "zarr" else {}))
        return lambda index, frames: [each.values[:, None] for each in data.isel(run=index, time=frames).values()]
    if layout == "npy":
        array = np.load(paths[0], mmap_mode="r")
        return lambda index, frames: [np.moveaxis(np.array(array[index, frames]), -1, 1)]
    files = [h5py.File(path) for path in paths]
    file = files[0]
    return {
        "pdegym": lambda index, frames: [file["data"][index, frames]],
        "pdebench": lambda index, frames: [file[key][index, frames][:, None] for key in CFD_KEYS],
        "lzf": lambda index, frames: [np.moveaxis(file[f"{index:04}/data"][frames], -1, 1)],
        "pdearena": lambda index, frames: [file["train"][key][index, frames][:, None] for key in ARENA_KEYS],
        "dedalus": lambda index, frames: [
            task[frames].reshape(frames.stop - frames.start, -1, *task.shape[-2:])
            for task in files[index]["tasks"].values()
        ],
    }[layout]
