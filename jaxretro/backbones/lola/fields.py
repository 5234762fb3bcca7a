"""What Lola and its autoencoder ask of data."""

from collections.abc import Sequence

import numpy as np

from jaxretro._util.errors import InputError, by
from jaxretro.core.binding import Binding, Channel
from jaxretro.core.scales import standardising_binding
from jaxretro.core.trajectory import Trajectory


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
