"""What Lola and its autoencoder ask of data."""

from collections.abc import Sequence

import numpy as np

from jaxretro.binding import Binding, Channel
from jaxretro.data.statistics import standardising_binding
from jaxretro.errors import InputError, by
from jaxretro.trajectory import Trajectory


def scaling_binding(data: Sequence[Trajectory]) -> Binding:
    """Lola reads no constant fields, and predicts no increments."""
    channels = standardising_binding(data).channels
    return Binding(channels=tuple(Channel(name=each.name, mean=each.mean, std=each.std) for each in channels))


def require_multiples(trajectory: Trajectory, cell: Sequence[int]) -> None:
    if len(trajectory.grid) != len(cell) or np.mod(trajectory.grid, cell).any():
        raise InputError(
            f"{trajectory.source} has a {by(trajectory.grid)} grid, "
            f"but this simulator needs {len(cell)} axes that are multiples of {by(cell)}"
        )
