"""Writing results so that they appear whole or not at all."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from jaxretro.errors import InputError

PARTIAL_PREFIX = ".partial-"


def is_taken(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()


def require_free(path: Path) -> None:
    if is_taken(path):
        raise InputError(f"{path} already exists; choose another path, or remove it")


def require_space(folder: Path, size: int, what: str = "a checkpoint", remedy: str = "") -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise OSError(
            f"no space left on the disk for {what}: {size / 1e6:,.1f} MB needed, {free / 1e6:,.1f} free{remedy}"
        )


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a scratch path. If the block succeeds, the file or folder made there replaces `path`."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=PARTIAL_PREFIX, dir=path.parent) as scratch:
        draft = Path(scratch, "new")
        yield draft
        if draft.is_dir() and path.is_dir() and is_taken(path):
            path.rename(Path(scratch, "old"))
        draft.replace(path)
