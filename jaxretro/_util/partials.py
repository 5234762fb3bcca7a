"""Hidden folders for work under way, and clearing those of processes that were killed."""

import os
import re
import shutil
import signal
import socket
import tempfile
import threading
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

PREFIX = ".partial-"
#: When a scratch folder is cleared, what is `READY` moves into the folder around it; or else what was put `ASIDE`.
READY, ASIDE = "ready", "aside"

_NAME = re.compile(rf"{re.escape(PREFIX)}([0-9a-f]{{8}})-(\d{{1,9}})-\w+")
_PROCESSES = Path("/proc/self/ns/pid")
# Where a process's number means the same as here. A container has numbers of its own.
_MACHINE = f"{zlib.crc32(repr((socket.gethostname(), _PROCESSES.exists() and _PROCESSES.stat().st_ino)).encode()):08x}"
_ABANDONED_SECONDS = 24 * 3600

_open: list[Path] = []


@contextmanager
def scratch_in(folder: Path) -> Iterator[Path]:
    sweep(folder)
    scratch = Path(tempfile.mkdtemp(prefix=f"{PREFIX}{_MACHINE}-{os.getpid()}-", dir=folder))
    with _cleared_on_sigterm(scratch):
        try:
            yield scratch
        finally:
            _clear(scratch)


def contents(folder: Path) -> list[Path]:
    """But for scratch folders."""
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith(PREFIX))


def sweep(folder: Path) -> None:
    """Clears the scratch folders of processes that have ended, as far as we may."""
    for scratch in folder.glob(f"{PREFIX}*"):
        with suppress(OSError):
            if _is_abandoned(scratch):
                _clear(scratch)


def _is_abandoned(scratch: Path) -> bool:
    if not (name := _NAME.fullmatch(scratch.name)) or scratch.is_symlink():
        return False
    if name[1] == _MACHINE:
        return not psutil.pid_exists(int(name[2]))
    # Locks do not reach across all the file systems that machines share.
    return time.time() - max(each.lstat().st_mtime for each in [scratch, *scratch.rglob("*")]) > _ABANDONED_SECONDS


def _clear(scratch: Path) -> None:
    kept = scratch / (READY if (scratch / READY).exists() else ASIDE)
    if kept.is_dir() and not kept.is_symlink():
        for entry in contents(kept):
            if not os.path.lexists(place := scratch.parent / entry.name):
                entry.rename(place)
        shutil.rmtree(scratch / ASIDE, ignore_errors=True)  # while `READY` still says that it is not wanted back
    shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _cleared_on_sigterm(scratch: Path) -> Iterator[None]:
    """Only where the signal would otherwise end the process on the spot."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.getsignal(signal.SIGTERM)
    if earlier == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _clear_and_end)
    _open.append(scratch)
    try:
        yield
    finally:
        _open.remove(scratch)
        if earlier == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, earlier)


def _clear_and_end(number: int, _: object) -> None:
    for scratch in _open[::-1]:
        _clear(scratch)
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
