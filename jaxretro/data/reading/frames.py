"""The one reader of frames. It reads no more than is asked for, and refuses missing values outside solid cells."""

import hashlib
import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from jaxtyping import Bool, Float

from jaxretro._util.errors import InputError
from jaxretro.core.cells import filled_under, solid_under
from jaxretro.core.stored import Stored
from jaxretro.data.reading.arrays import Array
from jaxretro.data.reading.contents import DataFile, Field, channels_of

#: Starts a fingerprint that stands for all of a trajectory, and was taken without reading it.
STAMPED = "files"

_CACHED_VALUES = 2**20  # in smaller pieces, the threads mostly wait for the GIL


class FileReader:
    def __init__(self, file: DataFile) -> None:
        self.file = file
        self._solid: dict[int, np.ndarray | None] = {}

    def read(
        self, fields: Sequence[Field], trajectory: int, frames: range, out: Float[np.ndarray, "time *space channel"]
    ) -> None:
        """As they are stored, with NaN for fill values."""
        channel = 0
        for array, group in itertools.groupby(fields, lambda field: field.array):
            own = list(group)
            picks = [pick for field in own for pick in field.picks]
            try:
                values = self._values(array, trajectory, frames)
            except (OSError, RuntimeError, ValueError) as error:  # each codec has its own
                raise InputError(f"{self.file}: {own[0].name} cannot be read: {error}") from None
            _interleave(values, picks, out[..., channel : channel + len(picks)])
            channel += len(picks)
        if self.file.fill_value is not None and fields[0].time_varying:
            np.putmask(out, out == np.float32(self.file.fill_value), np.nan)

    def _values(self, array: Array, trajectory: int, frames: range) -> Float[np.ndarray, "#time *#space channel"]:
        entries = {}
        for name, count in reversed(list(self.file.counts.items())):
            trajectory, entries[name] = divmod(trajectory, count)
        index, places = [], {}
        for place, dim in enumerate(array.dims):
            if dim.role == "trajectory":
                index.append(range(entries[dim.name], entries[dim.name] + 1))
            else:
                index.append(frames if dim.role == "time" else range(dim.size))
            if dim.role in ("time", "space"):
                places[dim.name if dim.role == "space" else None] = place
        values, wanted = array.read(tuple(index)), [None, *self.file.coordinates]
        first = [places[name] for name in wanted if name in places]
        shape = [values.shape[places[name]] if name in places else 1 for name in wanted]
        return values.transpose(first + [place for place in range(values.ndim) if place not in first]).reshape(
            *shape, -1
        )

    @cached_property
    def has_solid(self) -> bool:
        """Unless the description says so, the first frame tells: that of the first trajectory with an obstacle."""
        file = self.file
        if file.solid_where or file.fill_value is not None:
            return True
        try:
            own = [field for field in file.masks if field.array.having("trajectory")]
            marked = (each for each in range(file.trajectories) if own and np.nan_to_num(self._first(own, each)).any())
            return self.marks_itself or (bool(file.masks) and self._find_solid(next(marked, 0)) is not None)
        except InputError:  # reading the frames will say so, and the audit goes on
            return False

    @cached_property
    def marks_itself(self) -> bool:
        """Whether its solid cells are those with a fill value. Many files declare one that they never use."""
        file = self.file
        if file.solid_where or file.fill_value is not None:
            return not file.solid_where
        return any(field.array.is_filled for field in file.varying) and bool(self._missing(0).any())

    def solid(self, trajectory: int) -> Bool[np.ndarray, "*space"] | None:
        if not self.has_solid:
            return None
        if self.file.solid_where and not self.file.masks[0].array.having("trajectory"):
            trajectory = 0
        if trajectory not in self._solid:
            found = self._find_solid(trajectory)
            self._solid[trajectory] = None if found is None or not found.any() else np.packbits(found)
        if (bits := self._solid[trajectory]) is None:
            return None
        return np.unpackbits(bits, count=math.prod(self.file.grid)).view(bool).reshape(self.file.grid)

    def _find_solid(self, trajectory: int) -> np.ndarray | None:
        masks = (np.nan_to_num(self._first([field], trajectory)[..., 0]) for field in self.file.masks)
        if self.file.solid_where:
            if (solid := (next(masks) == 0) == (self.file.solid_where == "zero")).all():
                raise InputError(f"{self.file}: `mask` makes every cell of trajectory {trajectory} solid")
            return solid
        if not (missing := self._missing(trajectory)).any() and self.file.masks:
            ends = np.empty((2, *self.file.grid, len(channels_of(self.file.varying))), np.float32)
            self.read(self.file.varying, trajectory, range(0, self.file.frames, max(self.file.frames - 1, 1)), ends)
            return next((side for mask in masks if (side := filled_under(mask, ends)) is not None), None)
        if not missing.any() or missing.all():
            return None
        if self.marks_itself:
            return missing
        return next((side for mask in masks if (side := solid_under(mask, missing)) is not None), None)

    def _missing(self, trajectory: int) -> Bool[np.ndarray, "*space"]:
        return np.isnan(self._first(self.file.varying, trajectory)).any(axis=-1)

    def _first(self, fields: Sequence[Field], trajectory: int) -> Float[np.ndarray, "*space channel"]:
        out = np.empty((1, *self.file.grid, len(channels_of(fields))), np.float32)
        self.read(fields, trajectory, range(1), out)
        return out[0]

    @cached_property
    def stamp(self) -> str | None:
        """Changes whenever a file does, or how it is read. None for data in memory."""
        file, digest = self.file, hashlib.sha256()
        for path in file.paths:
            for each in sorted(path.rglob("*")) if path.is_dir() else [path.resolve()]:
                status = each.stat()
                digest.update(os.fsencode(f"{each} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"))
        fields = [(each.channels, each.array.key, each.array.dims, each.picks) for each in file.fields + file.masks]
        digest.update(repr((file.group, list(file.coordinates), fields, file.solid_where, file.fill_value)).encode())
        return digest.hexdigest() if file.paths else None


def _interleave(values: np.ndarray, picks: list[int], out: np.ndarray) -> None:
    """NumPy is several times slower when its inner loop is over two or three channels."""
    with np.errstate(over="ignore"):  # what float32 cannot hold is refused as infinite
        if len(picks) > 1 and picks == list(range(values.shape[-1])) and values.flags.c_contiguous:
            point = f"V{len(picks) * out.itemsize}"
            out.view(point)[..., 0] = values.astype(np.float32, copy=False).view(point)[..., 0]
        else:
            for channel, pick in enumerate(picks):
                out[..., channel] = values[..., pick]


@dataclass(frozen=True)
class StoredFields(Stored):
    """The fields of one trajectory as channels: `(time, *space, channel)`, or with no `frames`, the constant ones."""

    reader: FileReader
    trajectory: int
    frames: range | None

    @property
    def fields(self) -> tuple[Field, ...]:
        return self.reader.file.constant if self.frames is None else self.reader.file.varying

    @property
    def shape(self) -> tuple[int, ...]:
        time = () if self.frames is None else (len(self.frames),)
        return (*time, *self.reader.file.grid, sum(len(field.channels) for field in self.fields))

    def __getitem__(self, frames: slice) -> Self:
        assert self.frames is not None
        return replace(self, frames=self.frames[frames])

    def fingerprint(self) -> str:
        stamp = self.reader.stamp
        return f"{STAMPED} {stamp} {self.trajectory} {self.frames}" if stamp else super().fingerprint()

    def read_into(self, out: np.ndarray) -> None:
        frames, by_frame = (range(1), out[None]) if self.frames is None else (self.frames, out)
        solid = self.reader.solid(self.trajectory)
        # A few frames at a time, so that they stay in the cache while they are interleaved and checked.
        size = max(_CACHED_VALUES // math.prod(by_frame.shape[1:]), 1)
        if any(field.array.decodes_several_frames for field in self.fields):
            size = max(len(frames), 1)
        for start in range(0, len(frames), size):
            part = by_frame[start : start + size]
            self.reader.read(self.fields, self.trajectory, frames[start : start + size], part)
            self._check(part, frames[start : start + size], solid)

    def _check(self, values: np.ndarray, frames: range, solid: np.ndarray | None) -> None:
        file, finite = self.reader.file, np.isfinite(values)
        if solid is not None:
            if self.frames is None:
                if file.fill_value:  # a zero is a mask's own
                    values[solid[None, ..., None] & (values == np.float32(file.fill_value))] = np.nan
            elif self.reader.marks_itself and (filled := finite[:, solid].all(axis=-1).any(axis=-1)).any():
                raise InputError(
                    f"{file}: trajectory {self.trajectory} has missing values in frame 0 where frame "
                    f"{frames[filled.argmax()]} has none. Solid cells must be the same in every frame"
                )
            finite |= np.repeat(solid, values.shape[-1]).reshape(1, *values.shape[1:])
        if not finite.all():
            frame, *_, channel = np.unravel_index(finite.argmin(), finite.shape)
            name = [field.name for field in self.fields for _ in field.channels][channel]
            said = f"{file}: {name} has non-finite values in trajectory {self.trajectory}"
            said += "" if self.frames is None else f", first at frame {frames[frame]}"
            if solid is not None:
                said += ", outside the solid cells"
            elif self.frames is not None and (~finite).any(axis=-1).all(axis=0).any():
                said += ". If they are land or an obstacle, write `mask: FIELD` or `fill_value: .nan` in dataset.yaml"
            raise InputError(said)


@dataclass(frozen=True)
class StoredSolid(Stored):
    reader: FileReader
    trajectory: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.reader.file.grid

    def read_into(self, out: np.ndarray) -> None:
        solid = self.reader.solid(self.trajectory)
        out[...] = 0 if solid is None else solid
