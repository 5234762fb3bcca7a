"""The one description of data: fields on a grid, with their names, boundaries and scalars."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import pairwise
from typing import Any, NoReturn, Self

import jax
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from jaxretro._util.errors import InputError, by, listing
from jaxretro.core.averaging import RESAMPLERS, Resampling
from jaxretro.core.cells import MASK, in_solid, solid_under
from jaxretro.core.clock import Clock, unit_of
from jaxretro.core.stored import Averaged, Stored, average_fields, hashed
from jaxretro.core.symmetries import Symmetries


class Boundary(IntEnum):
    """The Well's boundary codes."""

    WALL = 0
    OPEN = 1
    PERIODIC = 2

    @classmethod
    def parse(cls, value: Any) -> "Boundary":
        try:
            return cls[value.upper()] if isinstance(value, str) else cls(value)
        except (KeyError, ValueError):
            raise InputError(f"unknown boundary type {value!r}; the choices are wall, open and periodic") from None


Boundaries = tuple[tuple[Boundary, Boundary], ...]
#: A value for each channel name, under each kind of statistic, such as `rms_delta`.
Statistics = dict[str, dict[str, float]]


@dataclass(frozen=True)
class Measure:
    """Which statistics a network was trained with, where those are not simply its dataset's.

    Attributes:
        file: the file that holds them, by its path from the dataset's folder.
        transforms: pairs of a channel and the transform that it passes through first.
        stride: the frames over which a change is taken.
    """

    file: str | None = None
    transforms: tuple[tuple[str, Any], ...] = ()
    stride: int = 1


PLAIN = Measure()


@dataclass(frozen=True)
class Origin:
    """The dataset that a trajectory belongs to. Foundation models treat fields by the dataset's name and scales.

    Attributes:
        symmetries: those that its `dataset.yaml` declares.
        attributes: the name of a channel, an axis or `time`, one of its CF attributes such as `units`, and the value.
    """

    name: str
    symmetries: Symmetries | None = field(default=None, kw_only=True)
    attributes: tuple[tuple[str, str, str], ...] = field(default=(), kw_only=True)

    def attributes_of(self, name: str) -> dict[str, str]:
        return {key: value for owner, key, value in self.attributes if owner == name}

    def split(self, name: str) -> "Sequence[Trajectory] | None":
        """The trajectories of `train`, `valid` or `test`, if the dataset has that split."""
        return None

    @property
    def aliases(self) -> tuple[str, ...]:
        """The names that a config may know it by."""
        return (self.name,)

    @property
    def statistics(self) -> Statistics | None:
        """Those of the train split, where it is known."""
        return None

    def measured(self, measure: Measure) -> Statistics | None:
        """The same, as a network saw the data."""
        return self.statistics if measure == PLAIN else None


@jax.tree_util.register_pytree_node_class
class Trajectory:
    """Consecutive frames of one simulation, in physical units. Slicing is along time.

    Under `jit`, `vmap` and `grad` the arrays and scalars are traced; names, boundaries and `interval` are static.

    Args:
        fields: `(time, *space, channel)`, with one to three space axes.
        names: one per channel, such as `("pressure", "velocity_x", "velocity_y")`.
        boundaries: per space axis, `"wall"`, `"open"` or `"periodic"` (or 0, 1, 2), or a (low, high) pair of them.
        scalars: constant parameters by name, such as `{"Rayleigh": 1e8}`.
        constant_fields: `(*space, channel)`, the fields that do not change.
        constant_names: one per constant channel.
        solid: `(*space)`, true in the cells of land or an obstacle, whose values are never used. By default,
            those where the fields are NaN under a constant field named `mask`.
        varying_scalars: `(time,)` series by name.
        time: `(time,)`, the time of each frame. Without it, frames are taken to be as far apart as a model expects.
        coordinates: the grid points of each space axis, by the axis's name.
        dataset: the name of the dataset, by which a Walrus checkpoint chooses its field transforms.
        source: where the frames come from, for messages.
    """

    def __init__(
        self,
        fields: Float[ArrayLike, "time *space channel"] | Stored,
        *,
        names: Sequence[str] | None = None,
        boundaries: Sequence[Any] | np.ndarray | None = None,
        scalars: Mapping[str, Any] | None = None,
        constant_fields: Float[ArrayLike, "*space constant"] | Stored | None = None,
        constant_names: Sequence[str] | None = None,
        solid: Bool[ArrayLike, "*space"] | Stored | None = None,
        varying_scalars: Mapping[str, Float[np.ndarray, " time"]] | None = None,
        time: Float[np.ndarray, " time"] | None = None,
        coordinates: Mapping[str, Float[np.ndarray, " _"]] | None = None,
        dataset: str | Origin = "",
        source: str = "the trajectory",
    ) -> None:
        self._fields = _as_float32(fields)
        if not 3 <= len(self.shape) <= 5:
            raise InputError(f"fields must be (time, *space, channel) with 1 to 3 space axes; got {self.shape}")
        self._constant_fields = None if constant_fields is None else _as_float32(constant_fields)
        if self._constant_fields is not None and self._constant_fields.shape[:-1] != self.grid:
            shape = self._constant_fields.shape
            hint = "; to add the channel axis, use array[..., None]" if shape == self.grid else ""
            raise InputError(
                f"constant_fields has shape {shape}, but must be the grid, {self.grid}, and a channel axis{hint}"
            )
        constants = 0 if self._constant_fields is None else self._constant_fields.shape[-1]
        self.names = _checked_names("names", names, self.shape[-1])
        self.constant_names = _checked_names("constant_names", constant_names, constants)
        self._solid = self._masked_cells() if solid is None else _as_bool(solid)
        if self._solid is not None and self._solid.shape != self.grid:
            raise InputError(f"solid has shape {self._solid.shape}, but must be the grid, {self.grid}")
        self.boundaries = None if boundaries is None else _parse_boundaries(boundaries, len(self.grid))
        self.scalars = {name: _as_float32(value) for name, value in (scalars or {}).items()}
        self.varying_scalars = {name: _as_float32(series) for name, series in (varying_scalars or {}).items()}
        if not isinstance(coordinates, Mapping | None):
            raise InputError("coordinates must give each axis's points by its name, such as {'x': x, 'y': y}")
        self.coordinates = dict(coordinates or {})
        self.dataset = Origin(dataset) if isinstance(dataset, str) else dataset
        self.source = source
        if several := [name for name, value in self.scalars.items() if value.shape != ()]:
            raise InputError(f"scalars must be single numbers, unlike {listing(several)}")
        for name, series in [("time", time), *self.varying_scalars.items()]:
            if series is not None and np.shape(series) != (len(self),):
                raise InputError(f"{name} has shape {np.shape(series)}, but there are {len(self)} frames")
        self.time = time

    @property
    def time(self) -> Any:
        """In float64, unless it was given in float32."""
        return self._time

    @time.setter
    def time(self, time: Any) -> None:
        self._time, self._clock = time, Clock(np.empty(0), None)
        if time is not None and not isinstance(time, jax.core.Tracer):
            self._time = np.asarray(time, np.float32 if np.asarray(time).dtype == np.float32 else np.float64)
            self._clock = Clock.of(self._time)

    @property
    def interval(self) -> float | None:
        """The usual time from one frame to the next, if the times tell it."""
        return self._clock.interval

    @property
    def time_unit(self) -> str | None:
        """That of `interval`, such as `hours`, if the dataset names one."""
        return unit_of(self.dataset.attributes_of("time").get("units", ""))

    @property
    def stretches(self) -> list[range]:
        """The frames between one gap or uneven step and the next."""
        return [range(*ends) for ends in pairwise((0, *self._clock.gaps, len(self)))]

    def stretch_at(self, frame: int) -> range:
        return next(stretch for stretch in self.stretches if frame in stretch)

    def gaps(self, frames: range | None = None) -> list[str]:
        """Describes each gap or uneven step among these frames."""
        return [self._clock.describe_gap(gap) for gap in self._clock.gaps if frames is None or gap in frames[1:]]

    def times_from(self, start: int, frames: Int[np.ndarray, " frame"]) -> Float[np.ndarray, " frame"]:
        """The times that a forecast from `self[:start]` reaches at these frames; without an interval, their numbers.

        They are the data's as far as that goes on evenly.
        """
        if self.interval is None:
            return frames.astype(np.float64)
        inside = np.minimum(frames, self.stretch_at(start - 1)[-1])
        return np.asarray(self.time, np.float64)[inside] + (frames - inside) * self.interval

    @property
    def fields(self) -> Float[np.ndarray | Array, "time *space channel"]:
        """The frames. From a file, each access reads them: slice first. Solid cells are NaN."""
        if isinstance(self._fields, Stored):
            self.read_into(out := np.empty(self.shape, np.float32))
            return out
        return self._fields if self.solid is None else in_solid(self.solid, np.float32(np.nan), self._fields)

    @property
    def solid(self) -> Any:
        """`(*space)`, true in solid cells; or None."""
        return np.asarray(self._solid) != 0 if isinstance(self._solid, Stored) else self._solid

    @property
    def has_solid(self) -> bool:
        """This reads nothing."""
        return self._solid is not None

    def _masked_cells(self) -> np.ndarray | None:
        names, constants = self.constant_names or (), self._constant_fields
        if MASK not in names or not len(self) or not all(isinstance(x, np.ndarray) for x in (self._fields, constants)):
            return None
        return solid_under(np.asarray(constants)[..., names.index(MASK)], np.isnan(self._fields[0]).any(axis=-1))

    @property
    def constant_fields(self) -> Float[np.ndarray | Array, "*space constant"] | None:
        return _read(self._constant_fields)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._fields.shape)

    @property
    def grid(self) -> tuple[int, ...]:
        return self.shape[1:-1]

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of the space axes."""
        return tuple(self.coordinates) or tuple("xyz"[: len(self.grid)])

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, frames: slice) -> Self:
        if not isinstance(frames, slice) or (frames.step is not None and frames.step < 1):
            raise TypeError(f"a Trajectory takes a forward slice of time, such as [2:6]; got {frames!r}")
        part = copy.copy(self)
        part._fields = self._fields[frames]
        part._time, part._clock = None if self.time is None else self.time[frames], self._clock[frames]
        part.varying_scalars = {name: series[frames] for name, series in self.varying_scalars.items()}
        return part

    def read_into(self, out: Float[np.ndarray, "time *space channel"]) -> None:
        """`out[...] = self.fields`, with no copy between a file and `out`."""
        if isinstance(self._fields, Stored):
            self._fields.read_into(out)
        else:
            out[...] = self._fields
        if (solid := self.solid) is not None:
            out[:, solid] = np.nan

    def fingerprint(self) -> str:
        """Text that changes whenever the frames do. A file's are not read for it."""
        return self._fields.fingerprint() if isinstance(self._fields, Stored) else hashed(self._fields)

    def resized(self, grid: Sequence[int], resampling: Resampling = "average") -> Self:
        """On a coarser grid, by the mean of the cells under each or by interpolation, as frames are read."""
        grid = tuple(grid)
        if grid == self.grid:
            return self
        if len(grid) != len(self.grid) or not all(0 < new <= old for new, old in zip(grid, self.grid, strict=True)):
            raise InputError(f"{self.source} has a {by(self.grid)} grid, which cannot be averaged down to {by(grid)}")
        coarse = copy.copy(self)
        solid = self.solid
        coarse._fields, coarse._constant_fields = (
            None
            if x is None
            else (average_fields if isinstance(x, jax.Array) else Averaged)(x, grid, resampling, solid)
            for x in (self._fields, self._constant_fields)
        )
        if solid is not None:
            coarse._solid = RESAMPLERS[resampling]((~solid).astype(np.float32), grid, 0) == 0
        axes = zip(self.coordinates.items(), grid, strict=False)
        coarse.coordinates = {name: RESAMPLERS[resampling](points, [size], 0) for (name, points), size in axes}
        return coarse

    def __iter__(self) -> NoReturn:
        raise TypeError("a Trajectory is not iterable: its frames are .fields, and a dataset of one is [trajectory]")

    def __repr__(self) -> str:
        return f"Trajectory(frames={len(self)}, grid={self.grid}, names={self.names})"

    def tree_flatten(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        # JAX would sort a dict's keys, and the order of scalars and axes has meaning.
        tables = (self.scalars, self.varying_scalars, self.coordinates)
        arrays = (
            _read(self._fields),
            self.constant_fields,
            self.solid,
            self.time,
            *(tuple(table.values()) for table in tables),
        )
        static = (self.names, self.constant_names, self.boundaries, self.dataset, self._clock)
        return arrays, (*static, *(tuple(table) for table in tables))

    @classmethod
    def tree_unflatten(cls, static: tuple[Any, ...], arrays: tuple[Any, ...]) -> Self:
        self = object.__new__(cls)
        self._fields, self._constant_fields, self._solid, self._time, *values = arrays
        self.names, self.constant_names, self.boundaries, self.dataset, self._clock, *keys = static
        self.scalars, self.varying_scalars, self.coordinates = (
            dict(zip(*table, strict=True)) for table in zip(keys, values, strict=True)
        )
        self.source = "the trajectory"
        time = self._time
        if isinstance(time, np.ndarray | jax.Array) and time.ndim == 1 and len(time) != len(self._clock.times):
            self.time = time  # a `tree.map` has cut or joined frames
        return self


def require_one_grid(trajectories: Sequence[Trajectory]) -> None:
    first = trajectories[0]
    for other in trajectories:
        if other.grid != first.grid:
            raise InputError(f"the grids differ: {first.source} has {by(first.grid)}, {other.source} {by(other.grid)}")


def _as_bool(array: Any) -> Any:
    return (
        array if isinstance(array, Stored) else array != 0 if isinstance(array, jax.Array) else np.asarray(array) != 0
    )


def _as_float32(array: Any) -> Any:
    if isinstance(array, Stored):
        return array
    return array.astype(np.float32) if isinstance(array, jax.Array) else np.asarray(array, np.float32)


def _read(array: Any) -> Any:
    return np.asarray(array) if isinstance(array, Stored) else array


def _checked_names(argument: str, names: Sequence[str] | None, channels: int) -> tuple[str, ...] | None:
    if names is None:
        return None
    if isinstance(names, str) or not len(names) == len(set(names)) == channels:
        raise InputError(f"{argument} must list {channels} different names, one per channel (last axis); got {names!r}")
    return tuple(map(str, names))


def _parse_boundaries(boundaries: Any, axes: int) -> Boundaries:
    if isinstance(boundaries, str):
        boundaries = [boundaries] * axes
    entries = boundaries.tolist() if hasattr(boundaries, "tolist") else boundaries
    pairs = [(entry, entry) if np.ndim(entry) == 0 else entry for entry in entries]
    if len(pairs) != axes or any(len(pair) != 2 for pair in pairs):
        raise InputError(f"boundaries must give one type, or a (low, high) pair, for each of {axes} axes")
    return tuple((Boundary.parse(low), Boundary.parse(high)) for low, high in pairs)
