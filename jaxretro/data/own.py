"""A user's own data, written as a Well dataset."""

import itertools
import logging
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from jaxtyping import ArrayLike, Float

from jaxretro._util.errors import InputError, by, listing
from jaxretro._util.files import require_free, staged
from jaxretro._util.settings import unparse, write_yaml
from jaxretro.core.components import components, find_tensors, lone_channels
from jaxretro.core.origins import DESCRIPTION
from jaxretro.core.spans import frames_per_read
from jaxretro.core.trajectory import Boundary, Trajectory
from jaxretro.data.arrays import Description, Times, as_trajectories
from jaxretro.data.reading.layout import SPLITS
from jaxretro.data.writer import add_statistics, chunk_path, new_well_file

log = logging.getLogger(__name__)

#: Arrays of any kind that has a `shape` and slices.
Split = Float[ArrayLike, "trajectory time *space channel"] | Sequence[Any]
#: For each field, where its channels lie, in the shape of its components.
Layout = dict[str, np.ndarray]

_PLAIN_NAME = re.compile(r"[^./\\\0][^/\\\0]*")


def write_well(
    path: str | os.PathLike[str],
    data: Mapping[str, Split] | Split,
    *,
    names: Sequence[str] | None = None,
    boundaries: Sequence[Any] | None = None,
    scalars: Mapping[str, Any] | None = None,
    time: Times | Mapping[str, Times] | None = None,
    coordinates: Mapping[str, Float[np.ndarray, " _"]] | None = None,
    constant_fields: Float[ArrayLike, "*space constant"] | None = None,
    constant_names: Sequence[str] | None = None,
    dataset_name: str | None = None,
) -> None:
    """Writes a dataset in The Well's format with its statistics: whole or not at all, and in bounded memory.

    Args:
        path: a folder that is new or empty.
        data: the splits `train`, `valid` and `test` by name, or the train split alone. A split is one array,
            `(trajectory, time, *space, channel)`; or a list of `(time, *space, channel)` arrays; or a list of
            `Trajectory`, which need none of the descriptions below.
        names: one per channel. `velocity_x` and `velocity_y` make a vector, and `C_xx` to `C_yy` a tensor.
        boundaries: per space axis, `"wall"`, `"open"` or `"periodic"`, or a (low, high) pair of them.
        scalars: parameters by name: one number, or one per trajectory, which several splits give by split.
        time: the interval between frames, 1 by default; or each frame's time; or either by split.
        coordinates: the grid points of each space axis, by the axis's name; by default x, y and z count from 0.
        constant_fields: `(*space, channel)`, the fields that do not change. Under one named `mask`, fields may be NaN.
        constant_names: one per constant channel.
        dataset_name: by default the one that the trajectories share; if they have none, the folder's name.
    """
    path = Path(path)
    require_free(path)
    given = dict(data) if isinstance(data, Mapping) else {"train": data}
    if not given or not set(given) <= set(SPLITS):
        raise InputError(f"the splits must be among {listing(SPLITS)}; got {listing(given)}")
    description = Description(names, boundaries, scalars or {}, time, coordinates, constant_fields, constant_names)
    splits = as_trajectories(given, description)
    if empty := [split for split, trajectories in splits.items() if not trajectories]:
        raise InputError(f"the {empty[0]} split has no trajectories; leave it out")
    name = _default_name(path, splits) if dataset_name is None else dataset_name
    first = next(iter(splits.values()))[0]
    for trajectory in itertools.chain(*splits.values()):
        _check_trajectory(trajectory)
        _require_alike(first, trajectory)
    _check_names(name, first)
    _warn_of_reordering(path, first)
    told = _description(list(itertools.chain(*splits.values())))

    with staged(path) as draft:
        for split, trajectories in splits.items():
            done = 0
            for _, run in itertools.groupby(trajectories, _shared_in_a_file):
                done += _write_file(chunk_path(draft, split, name, done), name, list(run))
        if told:
            write_yaml(draft / DESCRIPTION, told)
        if "train" in splits:
            add_statistics(draft)
        require_free(path)  # again, since writing takes a while


def _default_name(path: Path, splits: Mapping[str, Sequence[Trajectory]]) -> str:
    """Symmetries, rates and Walrus's transforms go by the name, so a copy must keep it."""
    names = {trajectory.dataset.name for trajectory in itertools.chain(*splits.values())}
    if len(names) > 1:
        raise InputError(
            f"the trajectories come from the datasets {listing(map(repr, sorted(names)))}; pass dataset_name="
        )
    return names.pop() or path.resolve().name.lstrip(".")


def _description(trajectories: Sequence[Trajectory]) -> dict[str, Any]:
    """What The Well's format has no place for."""
    first, told = trajectories[0], dict[str, Any]()
    known = {*(first.names or ()), *(first.constant_names or ()), *first.axes, *first.scalars, "time"}
    said = {(each.dataset.symmetries, frozenset(each.dataset.attributes)) for each in trajectories}
    if len(said - {(None, frozenset())}) > 1:
        raise InputError("the trajectories come from datasets with different units or symmetries")
    origin = next(
        (each.dataset for each in trajectories if each.dataset.symmetries or each.dataset.attributes), first.dataset
    )
    if attributes := {name: origin.attributes_of(name) for name, *_ in origin.attributes if name in known}:
        told["attributes"] = attributes
    if origin.symmetries:
        told["symmetries"] = unparse(origin.symmetries)
    return told | ({"fill_value": math.nan} if any(each.has_solid for each in trajectories) else {})


def _check_trajectory(trajectory: Trajectory) -> None:
    source, grid = trajectory.source, trajectory.grid
    if trajectory.names is None or trajectory.boundaries is None:
        raise InputError(f"{source} needs names= and boundaries=")
    if trajectory.constant_names is None and trajectory.constant_fields is not None:
        raise InputError(f"{source} has constant fields without names; pass constant_names=")
    if min(trajectory.shape[:-1]) < 2:
        raise InputError(
            f"{source} has shape {by(trajectory.shape)}, but needs two frames, and two points on each axis"
        )
    if any(ends.count(Boundary.PERIODIC) == 1 for ends in trajectory.boundaries):
        raise InputError(f"{source} has an axis that is periodic at one end only")
    points = _coordinates(trajectory)
    if [each.shape for each in points.values()] != [(size,) for size in grid]:
        shapes = listing(f"{axis}: {by(each.shape)}" for axis, each in points.items())
        raise InputError(f"coordinates must list the points of each axis of the {by(grid)} grid; got {shapes}")
    for key, values in [*points.items(), *trajectory.scalars.items(), *trajectory.varying_scalars.items()]:
        if not np.isfinite(values).all():
            raise InputError(f"{source}: {key} is not finite")
    if not (np.isfinite(_time(trajectory)).all() and (np.diff(_time(trajectory)) > 0).all()):
        raise InputError(f"{source}: time must rise from frame to frame")


def _require_alike(first: Trajectory, other: Trajectory) -> None:
    def traits(trajectory: Trajectory) -> dict[str, object]:
        return {
            "grids": by(trajectory.grid),
            "axes": trajectory.axes,
            "names": trajectory.names,
            "constant names": trajectory.constant_names or (),
            "scalars": sorted(trajectory.scalars),
            "time-varying scalars": sorted(trajectory.varying_scalars),
        }

    for (what, ours), theirs in zip(traits(first).items(), traits(other).values(), strict=True):
        if ours != theirs:
            raise InputError(f"the {what} differ: {first.source} has {ours}, and {other.source} has {theirs}")


def _check_names(dataset: str, trajectory: Trajectory) -> None:
    fields = [field for names in (trajectory.names, trajectory.constant_names) for field in _fields(names, trajectory)]
    names = [*(name for name, _ in fields), *trajectory.scalars, *trajectory.varying_scalars]
    if odd := [x for x in (dataset, *names, *trajectory.axes) if not (isinstance(x, str) and _PLAIN_NAME.fullmatch(x))]:
        raise InputError(f"{odd[0]!r} cannot be a name: it must be text, with no slash and no leading dot")
    if twice := {name for name in names if names.count(name) > 1} | {"time"} & set(trajectory.axes):
        raise InputError(f"{listing(sorted(twice))} would name two things in a file; rename one")


def _warn_of_reordering(path: Path, trajectory: Trajectory) -> None:
    for argument, names in {"names": trajectory.names or (), "constant_names": trajectory.constant_names or ()}.items():
        places = sorted(_layout(names, trajectory).values(), key=np.ndim)
        if (stored := tuple(names[index] for where in places for index in where.flat)) != names:
            log.warning(
                "%s will read back in The Well's order: %s. For a network that takes yours, list a Binding's channels "
                "in it, or pass standardising_binding %s=%s",
                *(path, listing(stored), argument, list(names)),
            )


def _fields(names: Sequence[str] | None, trajectory: Trajectory) -> list[tuple[str, int]]:
    """The name and the order of each."""
    names, axes = names or (), trajectory.axes
    return [*((name, 0) for name in lone_channels(names, axes)), *find_tensors(names, axes)]


def _layout(names: Sequence[str] | None, trajectory: Trajectory) -> Layout:
    axes, place = trajectory.axes, {name: index for index, name in enumerate(names or ())}
    return {
        field: np.reshape(
            [place[x] for x in (components(field, axes, order) if order else [field])], [len(axes)] * order
        )
        for field, order in _fields(names, trajectory)
    }


def _time(trajectory: Trajectory) -> Float[np.ndarray, " time"]:
    return np.asarray(np.arange(len(trajectory)) if trajectory.time is None else trajectory.time, np.float64)


def _coordinates(trajectory: Trajectory) -> dict[str, Float[np.ndarray, " _"]]:
    points = trajectory.coordinates or dict(zip(trajectory.axes, map(np.arange, trajectory.grid), strict=True))
    return {axis: np.asarray(values, np.float32) for axis, values in points.items()}


def _shared_in_a_file(trajectory: Trajectory) -> object:
    return trajectory.boundaries, [x.tobytes() for x in (_time(trajectory), *_coordinates(trajectory).values())]


def _write_file(path: Path, name: str, trajectories: Sequence[Trajectory]) -> int:
    first, count = trajectories[0], len(trajectories)
    assert first.boundaries is not None
    varying, constant = _layout(first.names, first), _layout(first.constant_names, first)
    scalars = [each.scalars | each.varying_scalars for each in trajectories]
    with new_well_file(
        path,
        name,
        {field: (count, len(first), *first.grid, *where.shape) for field, where in varying.items()},
        constant_shapes={field: (count, *first.grid, *where.shape) for field, where in constant.items()},
        time=_time(first),
        coordinates=_coordinates(first),
        boundaries=first.boundaries,
        scalars={key: np.stack([each[key] for each in scalars]) for key in scalars[0]},
    ) as stored:
        for index, trajectory in enumerate(trajectories):
            size = frames_per_read(trajectory)
            for frames in (slice(start, start + size) for start in range(0, len(trajectory), size)):
                _store(stored, (index, frames), trajectory[frames].fields, varying, trajectory)
            _store(stored, (index,), trajectory.constant_fields, constant, trajectory)
    return count


def _store(stored: Mapping[str, h5py.Dataset], place: tuple, channels: Any, layout: Layout, of: Trajectory) -> None:
    solid = of.solid
    for field, where in layout.items():
        values = np.asarray(channels).take(where, axis=-1)
        finite = np.isfinite(values).all(axis=tuple(range(-where.ndim, 0)))
        if not (finite if solid is None else finite | np.asarray(solid)).all():
            raise InputError(f"{of.source}: {field} has values that are missing, not finite, or too large for float32")
        stored[field][place] = values
