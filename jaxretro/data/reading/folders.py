"""Finding a dataset's files, and the folders and names that sort them into splits."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from jaxretro._util.errors import InputError
from jaxretro.core.scales import FILE
from jaxretro.data.reading.formats import is_zarr
from jaxretro.data.reading.layout import SPLIT_NAMES, SPLITS, find_description

#: Of a folder with several kinds, only the first is read, since the others are mostly copies or results.
_KINDS = ((".hdf5", ".h5", ".hdf", ".he5"), (".nc", ".nc4", ".cdf", ".netcdf"), (".zarr",), (".npy",))
_DEEPEST = 3
_WORD = re.compile("[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


def is_store(path: Path) -> bool:
    return not path.is_dir() or is_zarr(path)


def find_files(path: Path, patterns: Sequence[str]) -> dict[str | None, list[Path]]:
    """By split; under None if folders and names tell none."""
    if is_store(path):
        return {None: [path]}
    inner = path / "data" if (path / "data").is_dir() and not is_zarr(path / "data") else path
    for top in dict.fromkeys([inner, path]):
        folders = [each for each in _entries(top) if each.name.lower() in SPLIT_NAMES and each.is_dir()]
        if found := {each.name.lower(): files for each in folders if (files := _files(each, path, patterns))}:
            if "valid" not in found and {"val", "validation"} <= set(found):
                raise InputError(f"{top} has both val and validation; name the one to use valid")
            by_split = {SPLIT_NAMES[name]: found[name] for name in reversed(SPLIT_NAMES) if name in found}
            return {split: by_split[split] for split in SPLITS if split in by_split}
    if not (files := _files(path, path, patterns)):
        wanted = f"files that match {', '.join(patterns)}" if patterns else "HDF5, NetCDF, Zarr or .npy files"
        raise InputError(f"{path} has no {wanted}, neither directly nor in its folders")
    return _by_name(files, path)


def splits_named(path: Path) -> set[str]:
    """By the words in `flow_test.npy`, `TrainData.h5` or `testset/a.nc`."""
    words = (re.sub("(set|data)$", "", word.lower()) for word in _WORD.findall(str(path)))
    return {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}


def require_none_held_out(files: Sequence[Path], root: Path) -> None:
    """Of files that all count as `train`. One called `test` may be held out, or only a trial."""
    held = [file for file in files if splits_named(file.relative_to(root)) & {"valid", "test"}]
    if 0 < len(held) < len(files):
        name = held[0].relative_to(root)
        split = min(splits_named(name) - {"train"})
        raise InputError(
            f"{held[0]} is named after a split, but other files in {root} are not. Say in dataset.yaml whether it is "
            f'held out: `splits: {{{split}: ["{name.as_posix()}"]}}`, or an empty `splits:`'
        )


def _by_name(files: list[Path], root: Path) -> dict[str | None, list[Path]]:
    """`train.nc` and `flow_test.npy` would otherwise both be trained on."""
    named = {file: splits_named(file.relative_to(root)) for file in files}
    present = {split for splits in named.values() for split in splits}
    if len(present) < 2 or all(len(splits) > 1 for splits in named.values()):
        return {None: files}
    if unclear := [file for file, splits in named.items() if len(splits) != 1]:
        raise InputError(
            f"other files in {root} are named after splits, but {unclear[0].name} after none or several. "
            "Sort them into folders train, valid and test, or choose some with `files` in dataset.yaml"
        )
    return {split: [file for file in files if split in named[file]] for split in SPLITS if split in present}


def _entries(folder: Path) -> list[Path]:
    # Hidden files include the `._name.hdf5` companions that macOS leaves on other file systems.
    return sorted(folder.glob("[!.]*"), key=lambda each: each.name)


def _kind(path: Path) -> int | None:
    suffix = ".zarr" if is_zarr(path) else "" if path.is_dir() else path.suffix.lower()
    return next((number for number, suffixes in enumerate(_KINDS) if suffix in suffixes), None)


def _files(folder: Path, root: Path, patterns: Sequence[str]) -> list[Path]:
    if is_zarr(folder):
        return [folder]
    kinds = dict(_candidates(folder, root, patterns, _DEEPEST))
    first = min(kinds.values(), default=0)
    return [path for path, kind in kinds.items() if kind == first]


def _candidates(folder: Path, root: Path, patterns: Sequence[str], depth: int) -> Iterator[tuple[Path, int]]:
    """Below a folder that holds files lie their parts, such as those of each of Dedalus's processes."""
    entries, found = _entries(folder), False
    for entry in entries:
        if (
            (kind := _kind(entry)) is None
            and is_store(entry)
            and any(each.endswith(entry.suffix or "/") for each in patterns)
        ):
            kind = len(_KINDS)
        label = entry.relative_to(root).as_posix()
        if kind is not None and (not patterns or any(matches(label, pattern) for pattern in patterns)):
            found = True
            yield entry, kind
    for entry in entries if depth and not found else ():
        if not is_store(entry):
            yield from _candidates(entry, root, patterns, depth - 1)


def matches(label: str, pattern: str) -> bool:
    """Whether a pattern names a file, with or without its suffix, or its run, or a folder that it is in."""
    pattern = pattern.replace("\\", "/").removeprefix("./").strip("/")
    stem = label.removesuffix(PurePosixPath(label).suffix)
    run = re.sub(r"_s(\d+|\*)$", "", stem)  # without the number of one of Dedalus's sets
    return any(fnmatchcase(f"/{form}/", f"*/{pattern}/*") for form in (label, stem, run))


def in_natural_order(path: Path | str) -> list[tuple[int, str]]:
    """A key by which run_9 comes before run_10."""
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in re.split(r"(\d+)", str(path))]


def enclosing_dataset(path: Path) -> Path | None:
    """The folder above `train` and the like, and above `data`, if the path is one of its splits or lies in one."""
    folder = path.parent if is_store(path) else path
    for depth, split in enumerate([folder, *folder.parents][:_DEEPEST]):
        if split.name.lower() not in SPLIT_NAMES:
            continue
        root = split.parent
        if root.name == "data" and not (root / FILE).is_file():
            root = root.parent
        is_described = any(find_description(each) for each in {root, split.parent})
        others = [name for name in SPLIT_NAMES if name != split.name and (split.parent / name).is_dir()]
        is_split = split.name == "train" or others or root != split.parent or (root / FILE).is_file()
        return root if is_described or (is_split and not depth) else None
    return None


def left_out(path: Path, read: Sequence[Path]) -> list[Path]:
    """The files beside those that are read, and the folders beside theirs, that hold data too."""
    used = {each for file in read for each in (file, *file.parents)}
    folders = sorted(
        each
        for each in used
        if each.is_relative_to(path) and each.is_dir() and not any(map(is_zarr, (each, each.parent)))
    )
    others = (entry for folder in folders for entry in _entries(folder) if entry not in used)
    return [each for each in others if _kind(each) is not None or (each.is_dir() and _files(each, path, ()))]
