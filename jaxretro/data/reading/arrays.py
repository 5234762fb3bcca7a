"""The arrays in a file, whatever its format."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from jaxretro._util.errors import InputError
from jaxretro.data.reading.blocks import Index, as_slices

#: Along a `component` dimension lie the components of a vector or a tensor, in the order of the space axes.
Role = Literal["trajectory", "time", "space", "channel", "component"]

#: What NetCDF leaves in floats that were never written, or were masked without a `_FillValue`.
NETCDF_FILL = 9.969209968386869e36
PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")


class Dim(NamedTuple):
    """`coordinate` is the key of the array that holds its points."""

    size: int
    name: str | None = None
    coordinate: str | None = None
    role: Role | None = None

    def __str__(self) -> str:
        return f"{self.name}={self.size}" if self.name else str(self.size)


class Reader(Protocol):
    @property
    def paths(self) -> tuple[Path, ...]:
        """The files and folders that hold the values; none if they are in memory."""

    def read(self, index: Index) -> np.ndarray: ...


@dataclass(frozen=True, eq=False)
class Array:
    """
    Attributes:
        chunk: the shape of the blocks that can only be read whole, if there are such.
        was_filled: whether its reader has turned fill values into NaN already.
    """

    key: str
    dims: tuple[Dim, ...]
    dtype: np.dtype
    attributes: Mapping[str, Any]
    reader: Reader
    chunk: tuple[int, ...] | None = None
    was_filled: bool = False

    def __str__(self) -> str:
        return f"{self.key}({', '.join(map(str, self.dims))})"

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(dim.size for dim in self.dims)

    @property
    def is_real(self) -> bool:
        return self.dtype.kind in "biuf"

    def having(self, *roles: Role | None) -> list[Dim]:
        return [dim for dim in self.dims if dim.role in roles]

    @cached_property
    def decodes_several_frames(self) -> bool:
        return any(size > 1 and dim.role == "time" for size, dim in zip(self.chunk or (), self.dims, strict=False))

    @property
    def is_filled(self) -> bool:
        """Whether the file marks missing values on purpose. NaN alone may as well be a solver's failure."""
        return self.was_filled or bool(self.fill_values)

    @cached_property
    def fill_values(self) -> list[Any]:
        return fill_values(self.attributes)

    def read(self, index: Index) -> np.ndarray:
        """Unpacked as the CF conventions say, with NaN where a value is missing."""
        values = stored = self.reader.read(index)
        scale, offset = self.attributes.get("scale_factor"), self.attributes.get("add_offset")
        if self.attributes.get("_Unsigned") == "true" and values.dtype.kind == "i":
            values = values.view(values.dtype.str.replace("i", "u"))
        if scale is not None or offset is not None:
            factors = (np.asarray(each).dtype for each in (scale, offset) if each is not None)
            values = values.astype(np.result_type(values.dtype, np.float32, *factors))
            values *= 1 if scale is None else scale
            values += 0 if offset is None else offset
        for fill in self.fill_values if self.is_real else ():
            with np.errstate(over="ignore"):
                missing = stored == (fill.astype(stored.dtype) if stored.dtype.kind == "f" else fill)
            if missing.any():
                values = np.where(missing, np.nan, values)
        return values

    def whole(self) -> np.ndarray:
        """For small ones, such as times."""
        if not all(self.shape):
            return np.empty(self.shape, self.dtype)
        try:
            return self.read(tuple(map(range, self.shape)))
        except OSError as error:
            raise InputError(f"{self.key} cannot be read: {error}") from None


@dataclass(frozen=True, eq=False)
class Store:
    """A file, or a `group` in it. `attributes` of a group within go by their path, as arrays do."""

    path: Path
    arrays: Mapping[str, Array]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    group: str = ""

    def __str__(self) -> str:
        return f"{self.path}, group {self.group}" if self.group else str(self.path)


@dataclass(frozen=True, eq=False)
class Held:
    """An array in memory, or one that its library reads as it is sliced."""

    values: Any
    paths: tuple[Path, ...] = ()

    def read(self, index: Index) -> np.ndarray:
        # A range's stop may lie past the end, which TensorStore refuses.
        return np.asarray(self.values[as_slices(tuple(range(each[0], each[-1] + 1, each.step) for each in index))])


def fill_values(attributes: Mapping[str, Any]) -> list[Any]:
    """Those other than NaN that stand for a missing value."""
    given = (value for key in ("_FillValue", "missing_value") for value in np.ravel(attributes.get(key, ())))
    return list({value for value in given if isinstance(value, np.number) and not np.isnan(value)})


def plain(value: Any) -> Any:
    """An attribute as text or a number, where it is just one."""
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.ravel()[0]
    return value.decode(errors="replace") if isinstance(value, bytes) else value
