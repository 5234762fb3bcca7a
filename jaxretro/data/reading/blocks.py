"""Reading values straight from their place in a file. h5py has one lock for all threads, and this has none."""

import functools
import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from isal import isal_zlib  # twice as fast as zlib
from jaxtyping import Int

#: The entries to read along each dimension.
Index = tuple[range, ...]

#: HDF5's numbers for the filters that are undone here.
DEFLATE, SHUFFLE, LZF = 1, 2, 32000
_SMALL_RUN, _FEW_RUNS = 512, 64
_SPARE_BYTES = 2**26


@functools.cache
def can_undo(filters: tuple[int, ...]) -> bool:
    compressor = filters[1:] if filters[:1] == (SHUFFLE,) else filters
    return compressor in ((), (DEFLATE,)) or (compressor == (LZF,) and find_spec("imagecodecs") is not None)


def as_slices(index: Index) -> tuple[slice, ...]:
    return tuple(slice(each.start, each.stop, each.step) for each in index)


@dataclass(frozen=True)
class Strided:
    """An array that lies in a file as it would in memory."""

    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int
    strides: tuple[int, ...]

    @property
    def paths(self) -> tuple[Path, ...]:
        return (self.path,)

    def read(self, index: Index) -> np.ndarray:
        outer, run = len(index), self.dtype.itemsize
        while outer and len(index[outer - 1]) == self.shape[outer - 1] and self.strides[outer - 1] == run:
            outer -= 1
            run *= self.shape[outer]
        if run < _SMALL_RUN and math.prod(map(len, index[:outer])) > _FEW_RUNS:  # as when time is the last dimension
            # Mapped anew each time, so that its pages do not add up in this process.
            whole = np.ndarray(self.shape, self.dtype, np.memmap(self.path, mode="r"), self.offset, self.strides)
            return whole[as_slices(index)].copy("K")
        starts = [self.offset]
        for entries, stride in zip(index[:outer], self.strides, strict=False):
            starts = [start + entry * stride for start in starts for entry in entries]
        values = np.empty(tuple(map(len, index)), self.dtype)
        _read_runs(self.path, starts, [run] * len(starts), values)
        return values


@dataclass(frozen=True)
class Chunked:
    """An HDF5 array in chunks. `starts` is -1 where only HDF5 can give one, and `sizes` None without filters."""

    path: Path
    dtype: np.dtype
    chunk: tuple[int, ...]
    filters: tuple[int, ...]
    starts: Int[np.ndarray, "*chunk"]
    sizes: Int[np.ndarray, "*chunk"] | None

    def read(self, index: Index) -> np.ndarray | None:
        """None where HDF5 does better: it can read part of a chunk, and holds only one at a time."""
        touched = tuple(
            slice(each.start, each.stop, each.step) if size == 1 else slice(each[0] // size, each[-1] // size + 1)
            for each, size in zip(index, self.chunk, strict=True)
        )
        starts, whole = self.starts[touched], math.prod(self.chunk) * self.dtype.itemsize
        wanted = math.prod(map(len, index)) * self.dtype.itemsize
        places = starts.ravel().tolist()
        if min(places) < 0 or len(places) * whole > 2 * wanted + _SPARE_BYTES * (self.sizes is not None):
            return None
        chunks = np.empty((*starts.shape, *self.chunk), self.dtype)
        if self.sizes is None:
            _read_runs(self.path, places, [whole] * len(places), chunks)
        else:
            self._decode(places, self.sizes[touched].ravel().tolist(), chunks.reshape(len(places), -1).view(np.uint8))
        tiles = chunks.transpose([axis + len(index) * inner for axis in range(len(index)) for inner in (0, 1)])
        values = tiles.reshape([count * size for count, size in zip(starts.shape, self.chunk, strict=True)])
        return values[
            tuple(
                slice(None) if size == 1 else slice(each[0] % size, each[0] % size + each[-1] - each[0] + 1, each.step)
                for each, size in zip(index, self.chunk, strict=True)
            )
        ]

    def _decode(self, starts: Sequence[int], sizes: Sequence[int], chunks: np.ndarray) -> None:
        _read_runs(self.path, starts, sizes, stored := np.empty(sum(sizes), np.uint8))
        for chunk, stop, size in zip(chunks, itertools.accumulate(sizes), sizes, strict=True):
            raw = stored[stop - size : stop]
            try:
                if DEFLATE in self.filters:
                    raw = np.frombuffer(isal_zlib.decompressobj().decompress(raw.data, len(chunk) + 1), np.uint8)
                elif LZF in self.filters and size < len(chunk):  # what it cannot shorten is stored as it is
                    raw = np.frombuffer(
                        import_module("imagecodecs").lzf_decode(raw, header=False, out=len(chunk)), np.uint8
                    )
            except (isal_zlib.error, RuntimeError) as error:  # type: ignore[misc]
                raise OSError(f"a compressed chunk is damaged ({error})") from None
            if len(raw) != len(chunk):
                raise OSError("a chunk has the wrong size")
            planes = raw.reshape(self.dtype.itemsize if SHUFFLE in self.filters else 1, -1)
            for byte, plane in enumerate(planes):
                chunk[byte :: len(planes)] = plane


def _read_runs(path: Path, starts: Sequence[int], sizes: Sequence[int], out: np.ndarray) -> None:
    """Runs that follow each other in the file take one call."""
    runs: list[list[int]] = []
    for start, size in zip(starts, sizes, strict=True):
        if runs and runs[-1][1] == start:
            runs[-1][1] += size
        else:
            runs.append([start, start + size])
    rest, file = out.reshape(-1).view(np.uint8).data, os.open(path, os.O_RDONLY)
    try:
        for start, stop in runs:
            while start < stop:
                if not (count := os.preadv(file, [rest[: stop - start]], start)):
                    raise OSError("the file ends early, as after an incomplete download")
                start, rest = start + count, rest[count:]
    finally:
        os.close(file)
