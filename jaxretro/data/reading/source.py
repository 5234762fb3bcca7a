"""A dataset as a whole: its description, its files and its splits. A split's files are scanned when it is asked for."""

import dataclasses
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from jaxretro._util.errors import InputError, listing
from jaxretro.core.origins import DESCRIPTION
from jaxretro.data.reading.amending import amended
from jaxretro.data.reading.arrays import Store
from jaxretro.data.reading.contents import DataFile
from jaxretro.data.reading.dimensions import with_roles
from jaxretro.data.reading.fields import steady
from jaxretro.data.reading.folders import (
    enclosing_dataset,
    find_files,
    in_natural_order,
    is_store,
    left_out,
    require_none_held_out,
)
from jaxretro.data.reading.formats import IN_MEMORY, LONE, open_store, xarray_store
from jaxretro.data.reading.groups import groups_in
from jaxretro.data.reading.hdf5_arrays import Opener
from jaxretro.data.reading.joining import SET, is_snapshot, join
from jaxretro.data.reading.layout import (
    SPLIT_NAMES,
    SPLITS,
    WELL,
    Known,
    checked,
    combined,
    find_description,
    overlaid,
    read_description,
    recognise,
)
from jaxretro.data.reading.scanning import scan_store
from jaxretro.data.reading.splits import Place, divided, fit_published, places_in, require_all_pieces
from jaxretro.data.reading.well_file import scan_file

_OTHER_HANDLERS = f"If that is another handler's output, choose yours in {DESCRIPTION}, as with `files: snapshots`"


class Source:
    """
    Attributes:
        root: the dataset's folder, which is above `path` if that is a file or one split.
        description: the file that describes it, or where that would be.
        paths: the files of each split that folders or names tell; under None if they tell none.
    """

    def __init__(self, data: Any, options: Mapping[str, Any]) -> None:
        self._options, self._opener = checked(options, "open_data"), Opener()
        self._scanned: dict[str | None, list[DataFile]] = {}
        self._descriptions: dict[Path, dict[str, Any]] = {}
        self._layouts: dict[tuple[str, str], Known] = {}
        self._heads: dict[Path, Store] = {}
        self.description: Path | None = None
        if not isinstance(data, str | os.PathLike):
            self.path = self.root = IN_MEMORY
            self._heads[IN_MEMORY], self._enclosing = xarray_store(data), None
            self.paths: dict[str | None, list[Path]] = {None: [IN_MEMORY]}
            return
        self.path = self._locate(Path(data).expanduser())
        self._enclosing = enclosing_dataset(self.path)
        self.root = self._enclosing or (self.path.parent if is_store(self.path) else self.path)
        self.description = self.description or find_description(self.root) or self.root / DESCRIPTION
        patterns = self._told(self.path.parent if is_store(self.path) else self.path).get("files", ())
        self.paths = find_files(self.path, [patterns] if isinstance(patterns, str) else list(map(str, patterns)))

    def _locate(self, path: Path) -> Path:
        """A description may stand for its data, which lies beside it or at its `path`."""
        if not path.exists():
            raise InputError(f"{path} does not exist")
        file = find_description(path) if path.is_dir() else path if path.suffix.lower() in (".yaml", ".yml") else None
        told = read_description(file) if file else {}
        if file and (file == path or "path" in told or is_store(path)):
            self.description, self._options = file, overlaid(told, self._options)
            path = file.parent / Path(str(self._options.pop("path", ".")).replace("\\", "/")).expanduser()
            if not path.exists():
                raise InputError(f"{file}: its path, {path}, does not exist")
        return Path(os.path.abspath(path))  # noqa: PTH100, since a link's own name may tell the layout

    @cached_property
    def whole(self) -> "Source":
        """The dataset that this is a part of, or itself."""
        return Source(self._enclosing, self._options) if self._enclosing else self

    @cached_property
    def told(self) -> dict[str, Any]:
        """What the user has said of the dataset as a whole."""
        return self._told(next(iter(self.paths.values()))[0].parent)

    @cached_property
    def splits(self) -> tuple[str, ...]:
        return tuple(split for split in SPLITS if split in self.paths or split in self._divided)

    def places(self, split: str | None) -> list[Place]:
        return self._divided.get(split or "") or places_in(self._files(split))

    @cached_property
    def first(self) -> DataFile:
        """The file whose order of axes and units of time the others take."""
        key = next(iter(self.paths))
        return (self._scanned.get(key) or self._scan(self._runs(self.paths[key])[:1]))[0]

    @cached_property
    def _divided(self) -> dict[str, list[Place]]:
        """The splits that groups within the files or a description make."""
        parts: dict[str, list[Place]] = {}
        if None in self.paths:
            if self._layout(self.paths[None][0]).layout != WELL:
                for file in self._files(None):
                    parts.setdefault(SPLIT_NAMES.get(file.group, ""), []).extend(places_in([file]))
            if "" in parts and len(parts) > 1:
                raise InputError(f"{self.path}: some files have groups that are named after splits, and others not")
            parts.pop("", None)
            if not (parts or self._enclosing or is_store(self.path) or "splits" in self.told):
                require_none_held_out(self.paths[None], self.path)
        elif not self.told.get("splits"):
            return parts
        taken, paths = [*parts, *filter(None, self.paths)], next(iter(self.paths.values()))
        layout = self._layout(paths[0])
        if self._enclosing or not layout.splits or (taken and layout.trajectories):
            return parts
        with _naming(self.description or self.path):
            if taken and (twice := [split for split in taken if split != "train" and split in layout.splits.shares]):
                raise InputError(f"`splits` gives {listing(twice)}, which the data has already")
            if taken and "train" not in taken:
                raise InputError("`splits` divides the train split, which the data lacks")
            places = parts.get("train") or places_in(self._files("train" if taken else None))
            is_part = "join" in self.told or (len(places) == 1 and layout.splits.by == "trajectory")
            if is_part and self._is_one_of_several:
                return parts
            is_counted = layout.splits.by == "trajectory" and not layout.splits.are_named
            if is_counted and "splits" in self.told.keys() - self._options.keys() and self._is_one_of_several:
                # Its own last trajectories may lie in the folder's train split.
                raise InputError(
                    f"`splits` counts the trajectories of all files in {self.root}, so open that folder. To divide "
                    f"one file alone, open a description of its own that has `path: {self.path.name}` and `splits`"
                )
            if layout.trajectories and not is_store(self.path):
                require_all_pieces([path.stem for path in itertools.chain(*self._runs(paths))], self.path)
            if layout.trajectories and not fit_published(layout.splits, layout.trajectories, places, self.path):
                return parts
            return parts | divided(places, layout.splits, self._label)

    @property
    def _is_one_of_several(self) -> bool:
        """Whether it is a file with others beside it, which are then what a description's `splits` are for."""
        return self.path != IN_MEMORY and is_store(self.path) and bool(left_out(self.root, [self.path]))

    def _files(self, split: str | None) -> list[DataFile]:
        if split not in self._scanned:
            self._scanned[split] = self._scan(self._runs(self.paths[split]))
        return self._scanned[split]

    def _runs(self, paths: Sequence[Path]) -> list[list[Path]]:
        """In order, with those together that are joined. The Well and PDEgym define theirs by the order of text."""
        layout = self._layout(paths[0])
        if layout.trajectories and (assembled := [path for path in paths if path.stem == layout.name]):
            paths = [path for path in paths if path in assembled or not path.stem.rpartition("_")[2].isdecimal()]
        if layout.layout != WELL and layout.join != "trajectory":
            paths = sorted(paths, key=in_natural_order)
        runs = defaultdict(list)
        for path in paths:
            run = SET.sub("", path.stem) if SET.search(path.stem) or layout.labelled else ""
            runs[(path.parent, run) if layout.join else (path, "")].append(path)
        return list(runs.values())

    def _scan(self, runs: Sequence[Sequence[Path]]) -> list[DataFile]:
        kind = self._layout(runs[0][0]).layout or ""
        files: list[DataFile] = []
        for run in runs:
            layout = self._combined(kind, run[0].parent)
            try:
                files += self._scan_run(run, layout)
            except InputError as error:
                if layout.labelled and run[0].parent != self.path and "\n" not in str(error) and self.path.is_dir():
                    raise InputError(f"{error}. {_OTHER_HANDLERS}") from None
                raise
        return files

    def _scan_run(self, run: Sequence[Path], layout: Known) -> Iterator[DataFile]:
        if layout.layout == WELL:
            file = scan_file(run[0], self._opener)
            with _naming(file):
                yield amended(file, layout, self._open(run[0]) if layout.scalars else None, self._label(file))
            return
        groups = defaultdict(list)
        for path in run:
            store = self._open(path)
            if "layout" not in self.told and (other := recognise(store)) != layout.layout:
                raise InputError(
                    f"{path} has the layout {other}, and another file {layout.layout}. Open one file, or choose some "
                    f"with `files` in {DESCRIPTION}"
                )
            with _naming(store):
                if path != self.path and str(store.attributes.get("history")).startswith("Written by jaxretro"):
                    raise InputError(f"this is a forecast among the data; move it, or choose `files` in {DESCRIPTION}")
                if layout.steady:
                    raise steady(f"{layout.layout} has one solution for each sample", layout)
                if layout.join == "fields" and LONE in store.arrays:
                    store = Store(path, {path.stem: dataclasses.replace(store.arrays[LONE], key=path.stem)})
                for group in groups_in(store, layout.groups):
                    group = with_roles(group, layout)
                    is_frame = layout.join == "time" and group.group not in SPLIT_NAMES and is_snapshot(group)
                    groups["" if is_frame else group.group].append(group)
        for name, stores in groups.items():
            store = dataclasses.replace(join(stores, layout), group=name) if layout.join else stores[0]
            with _naming(store):
                file = scan_store(store, layout)
                yield amended(file, layout, store, self._label(file))

    def _open(self, path: Path) -> Store:
        return self._heads.get(path) or open_store(path, self._opener)

    def _layout(self, path: Path) -> Known:
        """That of the first file of a split."""
        self._heads[path] = store = self._open(path)
        return self._combined(self._told(path.parent).get("layout") or recognise(store), path.parent)

    def _combined(self, kind: str, folder: Path) -> Known:
        told = self._told(folder)
        if (key := (kind, repr(told))) not in self._layouts:
            self._layouts[key] = combined(kind, told, self.description or self.path)
        return self._layouts[key]

    def _told(self, folder: Path) -> dict[str, Any]:
        """A description in a folder within the dataset's adds to the one above."""
        if self.path == IN_MEMORY:
            return self._options
        told: dict[str, Any] = {}
        for each in reversed([each for each in (folder, *folder.parents) if each.is_relative_to(self.root)]):
            if each not in self._descriptions:
                self._descriptions[each] = read_description(file) if (file := find_description(each)) else {}
            told = overlaid(told, self._descriptions[each])
        return overlaid(told, self._options)

    def _label(self, file: DataFile) -> str:
        path = file.path.relative_to(self.root) if file.path != self.root else Path(file.path.name)
        return (path / file.group).as_posix()


@contextmanager
def _naming(place: object) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None
