"""Writing a file in The Well's format."""

from collections.abc import Mapping
from pathlib import Path

import h5py
import numpy as np
from jaxtyping import Float

from jaxretro.trajectory import Boundaries

_CONSTANT = {"sample_varying": False, "time_varying": False}


def write_well_file(
    path: Path,
    name: str,
    fields: Mapping[str, Float[np.ndarray, "trajectory time ..."]],
    *,
    time: Float[np.ndarray, " time"],
    coordinates: Mapping[str, Float[np.ndarray, " _"]],
    boundaries: Boundaries,
    scalars: Mapping[str, float],
) -> None:
    """A field is `(trajectory, time, *space)`, followed by one axis for a vector or two for a tensor."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "x") as file:
        file.attrs.update(
            dataset_name=name,
            grid_type="cartesian",
            n_spatial_dims=len(coordinates),
            n_trajectories=len(next(iter(fields.values()))),
            simulation_parameters=list(scalars),
        )
        file.attrs.update(scalars)
        dimensions = _write_group(file, "dimensions", {"time": time, **coordinates}, _CONSTANT)
        dimensions.attrs["spatial_dims"] = list(coordinates)
        dimensions["time"].attrs["time_varying"] = True
        _write_group(file, "scalars", scalars, _CONSTANT).attrs["field_names"] = list(scalars)
        for order in range(3):
            chosen = {field: values for field, values in fields.items() if values.ndim == 2 + len(coordinates) + order}
            flags = {"sample_varying": True, "time_varying": True, "dim_varying": [True] * len(coordinates)}
            flags |= {"symmetric": False, "antisymmetric": False} if order == 2 else {}
            _write_group(file, f"t{order}_fields", chosen, flags).attrs["field_names"] = list(chosen)
        for (axis, points), ends in zip(coordinates.items(), boundaries, strict=True):
            for kind in sorted(set(ends)):
                group = file.create_group(f"boundary_conditions/{axis}_{kind.name.lower()}")
                group.attrs.update(bc_type=kind.name, associated_dims=[axis], associated_fields=[], **_CONSTANT)
                mask = np.zeros(len(points), bool)
                mask[[0, -1]] = [end == kind for end in ends]
                group["mask"] = mask


def _write_group(
    file: h5py.File, name: str, arrays: Mapping[str, np.ndarray | float], attributes: Mapping[str, object]
) -> h5py.Group:
    group = file.create_group(name)
    for key, values in arrays.items():
        group.create_dataset(key, data=values, dtype=np.float32).attrs.update(attributes)
    return group
