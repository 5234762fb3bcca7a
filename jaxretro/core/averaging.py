"""Averaging fields down to a coarser grid."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

Resampling = Literal["average", "linear"]


def average_down(array: Any, grid: Sequence[int], first_axis: int) -> Any:
    """Each new cell is the mean of the old ones under it, by their overlap. Takes NumPy and JAX arrays."""
    for axis, new in enumerate(grid, first_axis):
        old = array.shape[axis]
        if new != old:
            # In units of 1 / (old * new) of the axis, all edges are whole numbers.
            starts = np.arange(new) * old
            cells = starts // new + np.arange(old // new + 2 * bool(old % new))[:, None]
            overlaps = (np.minimum((cells + 1) * new, starts + old) - np.maximum(cells * new, starts)).clip(0)
            weights = (overlaps / old).astype(np.float32).reshape(-1, *[1] * axis, new, *[1] * (array.ndim - axis - 1))
            array = sum(w * array.take(taken, axis) for w, taken in zip(weights, cells.clip(max=old - 1), strict=True))
    return array


def interpolate_down(array: Any, grid: Sequence[int], first_axis: int) -> Any:
    """Each new cell from the two old ones around its centre, on each axis: PyTorch's bilinear interpolation."""
    for axis, new in enumerate(grid, first_axis):
        old = array.shape[axis]
        centres = (np.arange(new) + 0.5) * old / new - 0.5
        below = centres.astype(int)
        share = (centres - below).astype(np.float32).reshape(*[1] * axis, new, *[1] * (array.ndim - axis - 1))
        array = (1 - share) * array.take(below, axis) + share * array.take((below + 1).clip(max=old - 1), axis)
    return array


RESAMPLERS = {"average": average_down, "linear": interpolate_down}
