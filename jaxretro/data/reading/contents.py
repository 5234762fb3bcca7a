"""What a file holds, in the same terms for every layout."""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np
from jaxtyping import Float

from jaxretro.core.trajectory import Boundaries
from jaxretro.data.reading.arrays import Array

#: Found in the name of a constant field that may mark solid cells.
MASK_NAMES = re.compile(r"mask|(?<![a-z])(land|lsm|obstacles?|walls?|solid|fluid|wet|ocean|sea)(?![a-z])", re.I)


@dataclass(frozen=True)
class Field:
    """A scalar, a vector, a tensor or some loose channels. `picks` are their places among the array's channels."""

    name: str
    order: int
    channels: tuple[str, ...]
    time_varying: bool
    array: Array = dataclasses.field(compare=False)
    picks: tuple[int, ...] = dataclasses.field(compare=False)

    @classmethod
    def whole(cls, name: str, order: int, channels: Sequence[str], array: Array) -> "Field":
        return cls(name, order, tuple(channels), bool(array.having("time")), array, tuple(range(len(channels))))


@dataclass(frozen=True, eq=False, kw_only=True)
class DataFile:
    """A file, a group in one, or the files that a run is joined from.

    Attributes:
        name: that of its dataset, if the file or its layout says it.
        counts: the size of each dimension that counts trajectories.
        time: None where nothing tells the times.
        attributes: the CF attributes of each channel, each axis and `time`.
        masks: the constant fields that may mark solid cells, whether or not they are among `fields`.
        solid_where: `zero` or `nonzero`, if the description names the mask.
        left_out: the arrays that are not read, each with the reason.
    """

    path: Path
    group: str = ""
    layout: str
    name: str | None = None
    counts: Mapping[str | None, int]
    frames: int
    coordinates: dict[str, Float[np.ndarray, "trajectory _"]]
    time: Float[np.ndarray, "trajectory time"] | None
    boundaries: Sequence[Boundaries] | None = None
    fields: tuple[Field, ...]
    scalars: dict[str, Float[np.ndarray, " trajectory"]]
    varying_scalars: dict[str, Float[np.ndarray, "trajectory time"]]
    attributes: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    masks: tuple[Field, ...] = ()
    solid_where: Literal["zero", "nonzero"] | None = None
    fill_value: float | None = None
    left_out: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"{self.path}, group {self.group}" if self.group else str(self.path)

    @property
    def trajectories(self) -> int:
        return math.prod(self.counts.values())

    @cached_property
    def grid(self) -> tuple[int, ...]:
        return tuple(points.shape[1] for points in self.coordinates.values())

    @cached_property
    def varying(self) -> tuple[Field, ...]:
        return tuple(field for field in self.fields if field.time_varying)

    @cached_property
    def constant(self) -> tuple[Field, ...]:
        return tuple(field for field in self.fields if not field.time_varying)

    @cached_property
    def paths(self) -> list[Path]:
        return list(dict.fromkeys(path for field in self.fields + self.masks for path in field.array.reader.paths))


def channels_of(fields: Iterable[Field]) -> tuple[str, ...]:
    return tuple(channel for field in fields for channel in field.channels)
