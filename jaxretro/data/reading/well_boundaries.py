"""From the masks in a Well file to one boundary type for each end of each axis."""

import itertools
import logging
from pathlib import Path

import h5py
import numpy as np

from jaxretro._util.errors import InputError, by, listing
from jaxretro.core.trajectory import Boundaries, Boundary
from jaxretro.data.reading.hdf5 import attribute, member, names_in, reading, require_numbers, texts

log = logging.getLogger(__name__)


def scan_boundaries(file: h5py.File, grid: dict[str, int], trajectories: int, path: Path) -> list[Boundaries]:
    """Of each trajectory. As in The Well's reader, an end is a wall if all of it is, and else what any of it is."""
    axes = list(grid)
    codes = np.full((trajectories, len(axes), 2), Boundary.OPEN)
    conditions = file.get("boundary_conditions", {})
    for group in (member(conditions, name) for name in sorted(conditions)):
        if not (associated := names_in(group, "associated_dims", among=axes)):
            continue
        kinds = texts(attribute(group, "bc_type"))
        with reading(f"the bc_type of {group.name}"):
            kind = Boundary.parse(kinds[0])
        masks, spanned = _masks(group, associated, grid, trajectories)
        if not masks.any() and len(spanned) == 1:
            log.warning(
                "%s: the mask of %s selects no point; taking both ends as %s", path, group.name, kind.name.lower()
            )
            masks = ~masks
        for axis, end in itertools.product(associated, (0, -1)):
            edges = masks.take(end, 2 + spanned.index(axis)).reshape(len(masks), -1)
            marked = edges.all(axis=1) if kind == Boundary.WALL else edges.any(axis=1)
            codes[np.broadcast_to(marked, trajectories), axes.index(axis), end] = kind
    return [tuple((Boundary(low), Boundary(high)) for low, high in ends) for ends in codes.tolist()]


def _masks(
    group: h5py.Group, associated: list[str], grid: dict[str, int], trajectories: int
) -> tuple[np.ndarray, list[str]]:
    """As `(trajectory or 1, time or 1, *space)`, and the names of those space axes."""
    require_numbers(dataset := member(group, "mask"))
    if not set(associated) <= set(grid) or dataset.ndim < len(associated) or not dataset.size:
        raise InputError(
            f"{group.name} spans {listing(associated)}, which does not fit the axes {listing(grid)} "
            f"with a mask of shape {by(dataset.shape)}"
        )
    with reading(dataset.name):
        mask = dataset[()].astype(bool)
    leading = sum(bool(np.any(group.attrs.get(key))) for key in ("sample_varying", "time_varying"))
    is_whole_grid = len(associated) < len(grid) and mask.shape[leading:] == tuple(grid.values())
    spanned = list(grid) if is_whole_grid else associated
    while mask.ndim > len(spanned) and mask.shape[-1] == 1 != grid[spanned[-1]]:
        mask = mask[..., 0]
    outer, space = mask.shape[: -len(spanned)], mask.shape[-len(spanned) :]
    rows = trajectories if trajectories and outer[:1] == (trajectories,) else 1
    return mask.reshape(rows, -1, *space), spanned
