"""Averaging fields down to a coarser grid."""

from collections.abc import Sequence
from typing import Any

import numpy as np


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
