"""Reading frames from Well files, no more than is asked for."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, Self

import h5py
import numpy as np

from jaxretro._util.errors import InputError
from jaxretro.core.trajectory import Stored
from jaxretro.data.hdf5 import open_hdf5
from jaxretro.data.well_file import Field, WellFile

_MOST_OPEN_FILES = 64
_CACHED_VALUES = 2**18


class Opener:
    """Opens a file's fields, and keeps the last few files open: opening costs more than a small read."""

    def __init__(self) -> None:
        self.fields = functools.lru_cache(_MOST_OPEN_FILES)(_open_fields)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Opener, ()  # another process opens the files for itself


def _open_fields(path: Path) -> Callable[[str], h5py.Dataset]:
    return functools.cache(open_hdf5(path).__getitem__)


@dataclass(frozen=True)
class StoredFields(Stored):
    """Some fields of one trajectory as channels: `(time, *space, channel)`, or with no `frames`, the constant ones."""

    opener: Opener
    file: WellFile
    trajectory: int
    fields: tuple[Field, ...]
    frames: range | None

    @property
    def shape(self) -> tuple[int, ...]:
        time = () if self.frames is None else (len(self.frames),)
        return (*time, *self.file.grid, sum(len(field.channels) for field in self.fields))

    def __getitem__(self, frames: slice) -> Self:
        assert self.frames is not None
        return replace(self, frames=self.frames[frames])

    def fingerprint(self) -> str:
        status = self.file.path.stat()
        place = self.trajectory, self.frames, [field.key for field in self.fields]
        return f"{self.file.path.resolve()} {status.st_size} {status.st_mtime_ns} {place}"

    def read_into(self, out: np.ndarray) -> None:
        frames, by_frame = (range(1), out[None]) if self.frames is None else (self.frames, out)
        # A few frames at a time, so that they stay in the cache while they are checked and interleaved.
        size = max(_CACHED_VALUES // math.prod(by_frame.shape[1:]), 1)
        with self._open() as file:
            for start in range(0, len(frames), size):
                channel, part = 0, by_frame[start : start + size]
                for field in self.fields:
                    values = self._read(file, field, frames[start : start + size])
                    # As one item per point: NumPy is several times slower when its inner loop is over two or three.
                    point = f"V{values.shape[-1] * values.itemsize}"
                    part[..., channel : channel + values.shape[-1]].view(point)[..., 0] = values.view(point)[..., 0]
                    channel += values.shape[-1]

    def _open(self) -> IO[bytes]:
        try:
            return self.file.path.open("rb")
        except OSError as error:
            raise InputError(f"{self.file.path} cannot be opened: {error.strerror}") from None

    def _read(self, file: IO[bytes], field: Field, frames: range) -> np.ndarray:
        values = np.empty((len(frames), *field.grid, len(field.channels)), np.float32)
        try:
            if field.offset is None:
                values[...] = self._through_hdf5(field, frames).reshape(values.shape)
            else:
                self._directly(file, field, frames, values)
        except OSError as error:
            raise InputError(f"{self.file.path}: {field.name} cannot be read: {error}") from None
        if not (finite := np.isfinite(values)).all():
            first = "" if self.frames is None else f", first at frame {frames[np.argwhere(~finite)[0, 0]]}"
            raise InputError(
                f"{self.file.path}: {field.name} has non-finite values in trajectory {self.trajectory}{first}"
            )
        return values

    def _through_hdf5(self, field: Field, frames: range) -> np.ndarray:
        index: tuple[int | slice, ...] = (self.trajectory,) if field.sample_varying else ()
        if field.time_varying:
            index += (slice(frames[0], frames[-1] + 1, frames.step),)
        return np.asarray(self.opener.fields(self.file.path)(field.key)[index])

    def _directly(self, file: Any, field: Field, frames: Sequence[int], values: np.ndarray) -> None:
        """h5py has one lock for all threads, and The Well's fields need none of its decoding."""
        first = self.trajectory * field.sample_varying * field.frames
        for frame, target in zip(frames, values, strict=True):
            file.seek((field.offset or 0) + (first + frame) * target.nbytes)
            if file.readinto(target.data) != target.nbytes:
                raise OSError("the file has become shorter since it was opened")
