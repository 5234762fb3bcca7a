"""A dataset of any layout as a sequence of trajectories."""

import dataclasses
import logging
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, overload

from jaxretro._util.errors import InputError, by, listing
from jaxretro.core.trajectory import Trajectory
from jaxretro.data.origin import DatasetOrigin
from jaxretro.data.reading.contents import DataFile, channels_of
from jaxretro.data.reading.folders import splits_named
from jaxretro.data.reading.frames import FileReader, StoredFields, StoredSolid
from jaxretro.data.reading.layout import SPLIT_NAMES, WELL
from jaxretro.data.reading.source import Source
from jaxretro.data.reading.splits import Place
from jaxretro.data.reading.times import in_units

if TYPE_CHECKING:
    import xarray as xr

log = logging.getLogger(__name__)

T = TypeVar("T")


class Dataset(Sequence[Trajectory]):
    """The trajectories of one split, in the order of their files. Channels follow the first file's order."""

    def __init__(self, source: Source, split: str | None) -> None:
        self.places = source.places(split)
        self.files = list(dict.fromkeys(place.file for place in self.places))
        if not self.files:
            raise InputError(f"{source.path} holds no trajectories")
        first = self.files[0] if self.files[0].layout == WELL else source.first
        self._readers = {file: FileReader(_aligned(file, first)) for file in self.files}
        self.layout, self.grid = first.layout, first.grid
        self.fields, self.constant_fields = first.varying, first.constant
        self.names, self.constant_names = channels_of(first.varying), channels_of(first.constant)
        self.origin = DatasetOrigin.of(source, first, Dataset)
        self.name = self.origin.name

    @property
    def paths(self) -> list[Path]:
        """The files that it reads."""
        return list(dict.fromkeys(path for file in self.files for path in file.paths))

    def __len__(self) -> int:
        return len(self.places)

    @overload
    def __getitem__(self, index: int) -> Trajectory: ...
    @overload
    def __getitem__(self, index: slice) -> list[Trajectory]: ...
    def __getitem__(self, index: int | slice) -> Trajectory | list[Trajectory]:
        if isinstance(index, slice):
            return [self._trajectory(place) for place in self.places[index]]
        return self._trajectory(self.places[index])

    def __repr__(self) -> str:
        return f"Dataset({self.name!r}, trajectories={len(self)}, grid={self.grid}, names={self.names})"

    def _trajectory(self, place: Place) -> Trajectory:
        reader, index, frames = self._readers[place.file], place.trajectory, place.frames
        file, part = reader.file, slice(frames.start, frames.stop)
        source = f"trajectory {index} of {file}"
        return Trajectory(
            StoredFields(reader, index, frames),
            names=channels_of(file.varying),
            boundaries=file.boundaries and file.boundaries[index],
            scalars={name: values[index] for name, values in file.scalars.items()},
            constant_fields=StoredFields(reader, index, None) if file.constant else None,
            constant_names=channels_of(file.constant),
            solid=StoredSolid(reader, index) if reader.has_solid else None,
            varying_scalars={name: values[index, part] for name, values in file.varying_scalars.items()},
            time=None if file.time is None else file.time[index, part],
            coordinates={axis: points[index] for axis, points in file.coordinates.items()},
            dataset=self.origin,
            source=source if len(frames) == file.frames else f"frames {frames[0]} to {frames[-1]} of {source}",
        )


def open_data(path: "str | os.PathLike[str] | xr.Dataset", split: str | None = None, **description: Any) -> Dataset:
    """Opens a dataset where it lies, and checks its layout. Frames are read only when used.

    It recognises The Well, PDEgym, PDEBench, PDEArena, Dedalus, and NetCDF, Zarr or xarray with named dimensions. Other
    HDF5 and `.npy` files need a `dataset.yaml`, which the refusal drafts.

    Args:
        path: a dataset's folder, one file, a `dataset.yaml`, or an `xarray.Dataset`.
        split: `train`, `valid` or `test`. Data with one split needs none, and data without counts as `train`.
        **description: keys of `dataset.yaml`, such as `boundaries`, in place of the file's.
    """
    return _open_split(Source(path, description), split)


#: Another name for `open_data`.
open_well = open_data


def open_preferring(path: Path, split: str | None, default: str) -> Dataset:
    """The split that was asked for; if none was, `default`, or everything where there are no splits."""
    source = Source(path, {})
    return _open_split(source, split or (default if source.splits else None))


def splits_of(path: Path, wanted: Sequence[str] = ()) -> dict[str, Dataset]:
    """All, or the first of those `wanted` and such others as it has. Data without splits counts as `train`."""
    source = Source(path, {})
    splits = [split for split in source.splits if split in (wanted or source.splits)]
    return {split: _open_split(source, split) for split in dict.fromkeys([*wanted[:1], *splits] or ["train"])}


def find_splits(path: Path) -> tuple[str, ...]:
    return Source(path, {}).splits


def _open_split(source: Source, split: str | None) -> Dataset:
    split = SPLIT_NAMES.get(split or "", split)
    if split is None and len(source.splits) == 1:
        (split,) = source.splits
    if not source.splits and split in splits_named(source.path.relative_to(source.root)):  # it lies in that split
        split = None
    if source.splits and split not in source.splits:
        asked = "needs a split" if split is None else f"has no split {split!r}"
        raise InputError(f"{source.path} {asked}; it has {listing(source.splits)}")
    if not source.splits and split not in (None, "train"):
        raise InputError(
            f"{source.path} has no splits, so none named {split!r}. To make some, write in dataset.yaml: "
            "`splits: {valid: 0.1, test: 0.1}`, or for one long run, "
            "`splits: {by: time, gap: 10, valid: 0.1, test: 0.1}`"
        )
    data = Dataset(source, split if source.splits else None)
    if data.files[0].left_out:
        log.info("%s: leaving out %s", data.files[0], "; ".join(data.files[0].left_out))
    return data


def _aligned(file: DataFile, first: DataFile) -> DataFile:
    """In the first file's order and units. A model finds fields and scalars by name, but takes axes by position."""
    if file is first:
        return file
    ours, theirs = list(first.coordinates), list(file.coordinates)
    if file.layout != WELL:
        if set(channels_of(file.varying)) != set(channels_of(first.varying)):
            raise InputError(
                f"the fields differ: {first} has {listing(channels_of(first.varying))}, and {file} has "
                f"{listing(channels_of(file.varying))}. In dataset.yaml, choose `files` or `fields`; or if each file "
                "holds some of a run's fields, write `join: fields`"
            )
        if set(ours) == set(theirs) and ours != theirs:
            ends = file.boundaries and [tuple(each[theirs.index(axis)] for axis in ours) for each in file.boundaries]
            if ends and first.boundaries and ends[0] != first.boundaries[0]:
                raise InputError(f"{first} and {file} store their axes in different orders; give one in `axes`")
            file = dataclasses.replace(file, coordinates=_ordered(file.coordinates, first.coordinates), boundaries=ends)
    if first.grid != file.grid:
        raise InputError(f"the grids differ: {first} has {by(first.grid)}, and {file} has {by(file.grid)}")
    if any(axis in ours and ours.index(axis) != place for place, axis in enumerate(file.coordinates)):
        raise InputError(f"the axes differ: {first} has {listing(ours)}, and {file} has {listing(theirs)}")
    for axis in set(ours) & set(theirs):
        if math.prod(each.coordinates[axis][0, -1] - each.coordinates[axis][0, 0] for each in (file, first)) < 0:
            raise InputError(f"{first} and {file} store {axis} in opposite directions; choose those of one in `files`")
    for name, attributes in file.attributes.items():
        units = {each.get("units") for each in (attributes, first.attributes.get(name, {}))} - {None}
        if name != "time" and len(units) > 1:
            raise InputError(
                f"{first} and {file} have {name} in different units, {listing(sorted(map(str, units)))}. "
                "If those mean the same, give one in `units`"
            )
    try:
        clocks = (each.attributes.get("time", {}) for each in (file, first))
        time = None if file.time is None else in_units(file.time, *clocks)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    fields = _ordered(*({(field.name, field.order): field for field in each.fields} for each in (file, first)))
    return dataclasses.replace(
        file,
        time=time,
        fields=tuple(fields.values()),
        scalars=_ordered(file.scalars, first.scalars),
        varying_scalars=_ordered(file.varying_scalars, first.varying_scalars),
    )


def _ordered(own: dict[Any, T], first: dict[Any, T]) -> dict[Any, T]:
    return {key: own[key] for key in first | own if key in own}
