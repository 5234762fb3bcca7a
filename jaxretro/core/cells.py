"""The cells of a grid: their sizes, and which are solid."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jaxtyping import ArrayLike, Bool, Float

if TYPE_CHECKING:
    from jaxretro.core.trajectory import Trajectory

#: The constant field that marks solid cells, with zeros or with all else.
MASK = "mask"
_LEAST_FILL = 99
_EVEN = 1e-3  # by how much, beyond rounding, the steps of an even axis may differ


def solid_under(mask: Float[np.ndarray, "*space"], missing: Bool[np.ndarray, "*space"]) -> np.ndarray | None:
    """The side of a mask that a frame's `missing` values mostly cover. A stray NaN must not make the fluid solid."""
    sides = (side for side in (mask != 0, mask == 0) if 2 * missing[side].sum() > side.sum() and not side.all())
    return next(sides, None)


def filled_under(
    mask: Float[np.ndarray, "*space"], frames: Float[np.ndarray, "time *space channel"]
) -> np.ndarray | None:
    """The side of a mask where a field holds a fill value that nothing declares: a large number, far from the rest."""
    for side in (mask != 0, mask == 0) if mask.any() and not mask.all() else ():
        under, fluid = (frames[:, cells].reshape(-1, frames.shape[-1]).astype(np.float64) for cells in (side, ~side))
        fill, low, high = under[0], fluid.min(axis=0), fluid.max(axis=0)
        is_apart = (low < high) & (np.maximum(fill - high, low - fill) > high - low)
        if ((under == fill).all(axis=0) & (np.abs(fill) >= _LEAST_FILL) & is_apart).any():
            return side
    return None


def in_solid(solid: Bool[ArrayLike, "*space"], values: ArrayLike, fields: Float[ArrayLike, "... channel"]) -> Any:
    """The fields with these values, one or one per channel, in the solid cells. NumPy arrays stay on the host."""
    xp: Any = jax.numpy if any(isinstance(x, jax.Array) for x in (solid, fields)) else np
    shape = np.shape(fields)
    return xp.where(xp.broadcast_to(xp.expand_dims(solid, -1), shape), xp.broadcast_to(values, shape), fields)


def cell_widths(trajectory: "Trajectory") -> list[Float[np.ndarray, " _"] | None]:
    """Along each axis, with mean 1; None where it is even. On a sphere, they include the narrowing to the poles."""
    return [_widths(trajectory, axis) for axis in trajectory.axes]


def cell_weights(trajectory: "Trajectory", by_size: bool = True) -> Float[np.ndarray, "*space"] | None:
    """Each cell's weight in a mean over the grid: its size, or 0 if it is solid. They average 1; None if all are 1."""
    widths, solid = cell_widths(trajectory) if by_size else [None] * len(trajectory.grid), trajectory.solid
    if solid is None and all(each is None for each in widths):
        return None
    factors = [np.ones(size) if each is None else each for each, size in zip(widths, trajectory.grid, strict=True)]
    weights = functools.reduce(np.multiply.outer, factors) * (1 if solid is None else ~solid)
    return (weights / (weights.mean() or 1)).astype(np.float32)


def _widths(trajectory: "Trajectory", axis: str) -> Float[np.ndarray, " _"] | None:
    if isinstance(stored := trajectory.coordinates.get(axis, ()), jax.core.Tracer):
        return None
    stored = np.asarray(stored)
    if stored.ndim != 1 or len(stored) < 3 or stored.dtype.kind not in "iuf":
        return None
    points, units = stored.astype(np.float64), trajectory.dataset.attributes_of(axis).get("units", "").lower()
    steps = np.diff(points)
    if not ((steps > 0).all() or (steps < 0).all()):  # labels, or longitudes that wrap around
        return None
    edges = np.concatenate([points[:1] - steps[0] / 2, points[1:] - steps / 2, points[-1:] + steps[-1] / 2])
    is_latitude = units.startswith(("degree_n", "degrees_n")) or (axis.lower() in ("lat", "latitude") and not units)
    if is_latitude and np.abs(points).max() <= 90:
        edges = np.sin(np.radians(edges.clip(-90, 90)))
    elif np.ptp(steps) <= _EVEN * np.abs(steps).max() + 4 * np.spacing(np.float32(np.abs(points).max())):
        return None
    widths = np.abs(np.diff(edges))
    return widths / widths.mean()
