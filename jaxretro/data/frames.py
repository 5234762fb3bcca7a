"""Reading frames from Well files, no more than is asked for."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import h5py
import numpy as np

from jaxretro.data.well_file import Field, WellFile, open_hdf5
from jaxretro.errors import InputError
from jaxretro.trajectory import Stored

_MOST_OPEN_FILES = 64


class Opener:
    """Opens a file's fields, and keeps the last few files open: opening costs more than a small read."""

    def __init__(self) -> None:
        self.fields = functools.lru_cache(_MOST_OPEN_FILES)(_open_fields)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Opener, ()  # another process opens the files for itself


def _open_fields(path: Path) -> dict[str, h5py.Dataset]:
    file = open_hdf5(path)
    groups = [f"t{order}_fields" for order in range(3)]
    return {f"{group}/{name}": dataset for group in groups for name, dataset in file.get(group, {}).items()}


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

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        result = np.empty(self.shape, np.float32)
        if result.size:
            components = (component for field in self.fields for component in np.moveaxis(self._read(field), -1, 0))
            # One component at a time: NumPy is several times slower when its inner loop is over two or three entries.
            for channel, component in enumerate(components):
                result[..., channel] = component
        return result

    def _read(self, field: Field) -> np.ndarray:
        index: tuple[int | slice, ...] = (self.trajectory,) if field.sample_varying else ()
        if self.frames is not None:
            index += (slice(self.frames[0], self.frames[-1] + 1, self.frames.step),)
        try:
            values = np.asarray(self.opener.fields(self.file.path)[field.key][index], np.float32)
        except OSError as error:
            raise InputError(f"{self.file.path}: {field.name} cannot be read: {error}") from None
        values = values.reshape(*self.shape[: -1 - len(field.grid)], *field.grid, len(field.channels))
        if not (finite := np.isfinite(values)).all():
            first = "" if self.frames is None else f", first at frame {self.frames[np.argwhere(~finite)[0, 0]]}"
            raise InputError(
                f"{self.file.path}: {field.name} has non-finite values in trajectory {self.trajectory}{first}"
            )
        return values
