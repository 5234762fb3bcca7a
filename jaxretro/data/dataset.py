"""A Well dataset as a sequence of trajectories."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeVar, overload

from jaxretro._util.errors import InputError, by, listing
from jaxretro.core.scales import FILE, completed, is_complete, still_valid
from jaxretro.core.trajectory import PLAIN, Measure, Origin, Statistics, Trajectory
from jaxretro.data.frames import Opener, StoredFields
from jaxretro.data.statistics import read_statistics
from jaxretro.data.well_file import Field, WellFile, scan_file

log = logging.getLogger(__name__)

T = TypeVar("T")

SPLITS = ("train", "valid", "test")
#: The split that a folder of each name holds.
_FOLDERS = {split: split for split in SPLITS} | {"val": "valid", "validation": "valid"}


@dataclass(frozen=True)
class DatasetOrigin(Origin):
    root: Path
    fields: tuple[Field, ...]

    @property
    def aliases(self) -> tuple[str, ...]:
        return self.root.name, self.name

    def split(self, name: str) -> "Dataset | None":
        return open_data(self.root, name) if name in find_splits(self.root) else None

    @property
    def statistics(self) -> Statistics | None:
        """Those in the dataset's file. What it lacks is computed from the train split, if there is one."""
        return self.measured(PLAIN)

    def measured(self, measure: Measure) -> Statistics | None:
        if measure not in self._measured:
            self._measured[measure] = self._measure(measure)
        return self._measured[measure]

    @cached_property
    def _measured(self) -> dict[Measure, Statistics | None]:
        return {}

    def _measure(self, measure: Measure) -> Statistics | None:
        if measure.file and (path := self._find(measure.file)):
            log.info("Taking the scales from %s", path)
            stored = read_statistics(path, self.fields)
        else:
            if measure.file:
                log.warning(
                    "The checkpoint was trained with the scales in %s, which %s lacks. Those of the data stand in",
                    *(measure.file, self.root),
                )
            path = self.root / FILE
            stored = still_valid(read_statistics(path, self.fields), measure) if path.is_file() else {}
        varying, constant = ([field for field in self.fields if field.time_varying == kind] for kind in (True, False))
        if is_complete(stored, _channels(varying), _channels(constant)) or "train" not in find_splits(self.root):
            return stored or None
        of = f", for {listing(f'{transform}({name})' for name, transform in measure.transforms)}"
        log.info("Computing the statistics that %s lacks from the train split%s", path, of * bool(measure.transforms))
        return completed(stored, open_data(self.root, "train"), measure)

    def _find(self, file: str) -> Path | None:
        """As The Well's reader does, which drops leading dots; or by its name, if the path is another machine's."""
        paths = [Path(file) if Path(file).is_absolute() else self.root / file.lstrip("./")]
        if Path(file).name != FILE:  # ours of that name describes the raw fields
            paths.append(self.root / Path(file).name)
        return next(filter(os.path.isfile, paths), None)


class Dataset(Sequence[Trajectory]):
    """The trajectories of some files, in the order of the files' names. Channels follow the first file's order."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.files = [scan_file(path.absolute()) for path in paths]
        first = self.files[0]
        for file in self.files:
            _require_alike(first, file)
        self.name = first.dataset_name
        self.grid = first.grid
        self.fields = tuple(field for field in first.fields if field.time_varying)
        self.constant_fields = tuple(field for field in first.fields if not field.time_varying)
        self.names = _channels(self.fields)
        self.constant_names = _channels(self.constant_fields)
        self.origin = DatasetOrigin(self.name, _dataset_folder(first.path), first.fields)
        self._opener = Opener()
        self._places = [(file, index) for file in self.files for index in range(file.trajectories)]
        if not self._places:
            raise InputError(f"{first.path} holds no trajectories: its n_trajectories is 0")

    @property
    def paths(self) -> list[Path]:
        """The files that it reads."""
        return [file.path for file in self.files]

    def __len__(self) -> int:
        return len(self._places)

    @overload
    def __getitem__(self, index: int) -> Trajectory: ...
    @overload
    def __getitem__(self, index: slice) -> list[Trajectory]: ...
    def __getitem__(self, index: int | slice) -> Trajectory | list[Trajectory]:
        if isinstance(index, slice):
            return [self._trajectory(*place) for place in self._places[index]]
        return self._trajectory(*self._places[index])

    def __repr__(self) -> str:
        return f"Dataset({self.name!r}, trajectories={len(self)}, grid={self.grid}, names={self.names})"

    def _trajectory(self, file: WellFile, index: int) -> Trajectory:
        first = self.files[0]
        fields = _ordered(*({field.key: field for field in each.fields} for each in (file, first))).values()
        varying, constant = (tuple(field for field in fields if field.time_varying == kind) for kind in (True, False))
        return Trajectory(
            StoredFields(self._opener, file, index, varying, range(file.frames)),
            names=_channels(varying),
            boundaries=file.boundaries[index],
            scalars={name: values[index] for name, values in _ordered(file.scalars, first.scalars).items()},
            constant_fields=StoredFields(self._opener, file, index, constant, None) if constant else None,
            constant_names=_channels(constant),
            varying_scalars={
                name: values[index] for name, values in _ordered(file.varying_scalars, first.varying_scalars).items()
            },
            time=file.time[index],
            coordinates={axis: points[index] for axis, points in file.coordinates.items()},
            dataset=self.origin,
            source=f"trajectory {index} of {file.path}",
        )


def open_data(path: str | os.PathLike[str], split: str | None = None) -> Dataset:
    """Opens data in The Well's format and checks its layout. Frames are read only when used.

    Args:
        path: a dataset's folder, which holds `data/train` and so on; or one file; or a folder of files.
        split: `train`, `valid` or `test`. Data without splits takes none, or counts as `train`.
    """
    path, split = Path(path), _FOLDERS.get(split or "", split)
    splits = find_splits(path)
    if splits:
        if split not in splits:
            asked = "needs a split" if split is None else f"has no split {split!r}"
            raise InputError(f"{path} {asked}; it has {listing(splits)}")
        return Dataset(_data_files(splits[split]))
    if split not in (None, "train"):
        raise InputError(f"{path} has no splits, so none named {split!r}")
    paths = [path] if path.is_file() else _data_files(path)
    if not paths:
        raise InputError(f"{path} has no .hdf5 or .h5 files, neither directly nor under data/train, valid or test")
    return Dataset(paths)


open_well = open_data


def open_preferring(path: Path, split: str | None, default: str) -> Dataset:
    """The split that was asked for; if none was, `default`, or everything where there are no splits."""
    return open_data(path, split or (default if find_splits(path) else None))


def find_splits(path: Path) -> dict[str, Path]:
    """The folder of each split that holds files."""
    if not path.exists():
        raise InputError(f"{path} does not exist")
    root = path / "data" if (path / "data").is_dir() else path
    filled = [name for name in _FOLDERS if _data_files(root / name)]
    if "valid" not in filled and {"val", "validation"} <= set(filled):
        raise InputError(f"{root} has both val and validation; name the one to use valid")
    found = {_FOLDERS[name]: root / name for name in reversed(filled)}
    return {split: found[split] for split in SPLITS if split in found}


def unused_folders(path: Path) -> list[Path]:
    """Those beside the splits that hold files too."""
    used = list(find_splits(path).values())
    return [each for each in sorted(used[0].parent.iterdir() if used else ()) if each not in used and _data_files(each)]


def _dataset_folder(file: Path) -> Path:
    """Above `train` and the like, and above `data`, where the file lies in those."""
    folder = file.parent
    if folder.name in _FOLDERS:
        folder = folder.parent
        if folder.name == "data" and not (folder / FILE).is_file():
            folder = folder.parent
    return folder


def _data_files(folder: Path) -> list[Path]:
    # Hidden files include the `._name.hdf5` companions that macOS leaves on other file systems.
    files = [file for file in folder.glob("[!.]*") if file.suffix.lower() in (".hdf5", ".h5") and not file.is_dir()]
    return sorted(files, key=lambda file: file.name)


def _channels(fields: Sequence[Field]) -> tuple[str, ...]:
    return tuple(channel for field in fields for channel in field.channels)


def _ordered(own: dict[str, T], first: dict[str, T]) -> dict[str, T]:
    return {key: own[key] for key in first | own if key in own}


def _require_alike(first: WellFile, other: WellFile) -> None:
    """A model finds fields and scalars by name, and refuses a trajectory that lacks one. Axes it takes by position."""
    if first.grid != other.grid:
        raise InputError(f"the grids differ: {first.path} has {by(first.grid)}, and {other.path} has {by(other.grid)}")
    ours, theirs = list(first.coordinates), list(other.coordinates)
    if any(axis in ours and ours.index(axis) != place for place, axis in enumerate(theirs)):
        raise InputError(f"the axes differ: {first.path} has {listing(ours)}, and {other.path} has {listing(theirs)}")
