"""Writing a result: it appears whole, on the disk, and in place of nothing but an earlier result."""

import errno
import io
import itertools
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from jaxretro._util.errors import InputError, listing
from jaxretro._util.partials import ASIDE, READY, contents, scratch_in, sweep

_DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def claim(path: Path, overwrite: bool, what: str, find_earlier: Callable[[Path], list[Path]]) -> list[Path]:
    """Gives what a new result would replace. `find_earlier` finds one of its kind, and refuses all else in its way."""
    require_place(path)
    if (earlier := find_earlier(path)) and not overwrite:
        raise InputError(f"{path} already holds {what}; choose another path, or pass --overwrite or overwrite=True")
    return earlier


def require_free(path: Path) -> None:
    require_place(path)
    if contents(path) if path.is_dir() else path.exists():
        raise InputError(f"{path} already exists; choose another path, or remove it")


def require_place(path: Path) -> None:
    """Refuses a path that nothing can be written to, and finishes what a killed writer began there."""
    folder = _nearest(path if path.is_dir() else path.resolve().parent)
    if not folder.is_dir():
        raise InputError(f"{path} cannot be written, since {folder} is a file")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"{path} cannot be written, since {folder} is read-only")
    for each in {folder, path.resolve().parent}:
        sweep(each)


def require_space(path: Path, size: int, what: str = "a checkpoint", remedy: str = "") -> None:
    if (free := shutil.disk_usage(_nearest(path)).free) < size:
        raise OSError(
            f"no space left on the disk for {what}: {size // 10**6 + 1:,} MB needed, {free // 10**6:,} free{remedy}"
        )


@contextmanager
def staged(path: Path, replacing: Sequence[Path] | None = None) -> Iterator[Path]:
    """Yields a scratch path. If the block succeeds, the file or folder made there comes to `path`.

    `replacing` is an earlier result: the file `path`, or entries of the folder `path`. Anything else stays, as does
    what changes while the block runs. If that is in the way, the result is kept beside it, and an error says where.
    Without `replacing`, a file is one of our own records, and replaces whatever has its name.
    """
    path = path.resolve()
    earlier = {entry.name: _stamp(entry) for entry in replacing or ()}
    try:
        with folder_for(path.parent), scratch_in(path if path.is_dir() else path.parent) as scratch:
            yield (draft := scratch / "new")
            _flush([draft, *draft.rglob("*")])
            if draft.is_dir() and path.is_dir():
                _merge(draft, path, [name for name in earlier if _stamp(path / name) == earlier[name]])
            elif path.exists() and (replacing is not None or draft.is_dir()) and _stamp(path) not in earlier.values():
                _keep_beside(draft, path.with_stem(f"{path.stem}.new"), [path])
            else:
                draft.replace(path)
                _flush([path.parent])
    except OSError as error:
        if error.errno not in _DISK_FULL:
            raise
        raise OSError(error.errno, os.strerror(error.errno), str(path)) from error


@contextmanager
def folder_for(folder: Path) -> Iterator[None]:
    """Makes a folder and its parents, and removes them again if the block fails and leaves them empty."""
    made = list(itertools.takewhile(lambda each: not each.exists(), [folder, *folder.parents]))
    folder.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        with suppress(OSError):
            for each in made:
                each.rmdir()
        raise


def remove(folder: Path, names: Iterable[str]) -> None:
    """These entries, each at once, and then the folder unless it holds something else."""
    with scratch_in(folder.parent) as scratch:
        for name in names:
            with suppress(FileNotFoundError):
                (folder / name).rename(scratch / name)
        with suppress(OSError):
            folder.rmdir()


def unused(path: Path) -> Path:
    """`path`, with a number if it is taken."""
    numbered = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(2))
    return next(each for each in itertools.chain([path], numbered) if not os.path.lexists(each))


class Hdf5Target(io.FileIO):
    """A new file for HDF5, which crashes once a write has failed. So it is not told: `check` and leaving raise."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "x+")
        self._failure: BaseException | None = None

    def write(self, data: Any) -> int:
        rest = view = memoryview(data).cast("B")
        with self._noting_failure():
            while rest and not self._failure:
                rest = rest[super().write(rest) :]
        return len(view)

    def truncate(self, size: int | None = None) -> int:
        with self._noting_failure():
            super().truncate(size)
        return size or 0

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def __exit__(self, *_: object) -> None:
        self.close()
        self.check()

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyboardInterrupt) as error:
            self._failure = self._failure or error


def _merge(draft: Path, folder: Path, earlier: Sequence[str]) -> None:
    """The folder itself stays, since it may hold other files, or be a mount or someone's working folder."""
    wanted = [folder / entry.name for entry in contents(draft) if entry.name not in earlier]
    if taken := [entry for entry in wanted if os.path.lexists(entry)]:
        _keep_beside(draft, folder / "new", taken)
    with scratch_in(folder) as scratch:  # whose end moves in what is ready
        (scratch / ASIDE).mkdir()
        for name in earlier:  # all first, so that old and new are never mixed
            (folder / name).rename(scratch / ASIDE / name)
        draft.rename(scratch / READY)
    _flush([folder])


def _keep_beside(draft: Path, path: Path, taken: Sequence[Path]) -> None:
    kept = draft.rename(unused(path))
    raise InputError(f"{listing(taken)} appeared or changed meanwhile, and was left alone. The result is in {kept}")


def _nearest(path: Path) -> Path:
    return next(each for each in [path, *path.absolute().parents] if each.exists())


def _stamp(path: Path) -> list[tuple[int, ...]] | None:
    """What changes when a file does, or any in a folder."""
    if not os.path.lexists(path):
        return None
    statuses = [each.lstat() for each in [path, *sorted(path.rglob("*"))]]
    return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses]


def _flush(paths: Iterable[Path]) -> None:
    """Or a power cut could leave a name that leads to nothing."""
    for path in paths:
        if not path.is_symlink():
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            except OSError as error:
                if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some file systems cannot, for a folder
                    raise
            finally:
                os.close(descriptor)
