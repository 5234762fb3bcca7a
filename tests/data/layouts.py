"""Small files in other people's layouts, as their generators write them."""

import h5py
import netCDF4
import numpy as np
import xarray as xr
import yaml

from jaxretro import open_data


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def hdf5(path, arrays, attributes=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.attrs.update(attributes or {})
        for key, values in arrays.items():
            file.create_dataset(key, data=values, **(options if np.ndim(values) > 1 else {}))
    return path


def pdegym(path, **arrays):
    path.parent.mkdir(parents=True, exist_ok=True)
    with netCDF4.Dataset(path, "w") as file:
        for key, values in arrays.items():
            dims = ("sample", *("time", "channel")[: values.ndim - 3], "x", "y")
            for dim, size in zip(dims, values.shape, strict=True):
                if dim not in file.dimensions:
                    file.createDimension(dim, size)
            file.createVariable(key, "f4", dims, chunksizes=(1, 1, *values.shape[2:]))[:] = values
    return path


def flow(frames=6, seed=0, start=0):
    dims = ("time", "x", "y")
    fields = {name: (dims, normal(frames, 5, 4, seed=seed + index)) for index, name in enumerate("pq")}
    return xr.Dataset(
        fields, {"time": 0.5 * np.arange(start, start + frames), "x": np.arange(5.0), "y": [0, 1, 3, 7.0]}
    )


def describe(folder, **keys):
    (folder / "dataset.yaml").write_text(yaml.safe_dump(keys, sort_keys=False))


def frames_of(path, split=None, **description):
    """`(trajectory, time, *space, channel)`."""
    return np.stack([trajectory.fields for trajectory in open_data(path, split, **description)])


def stacked(dataset, *names):
    return np.stack([dataset[name].values for name in names], axis=-1).astype(np.float32)
