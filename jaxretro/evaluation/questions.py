"""What an evaluation measures besides the scores that every one has."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxretro._util.errors import InputError, listing
from jaxretro.core.trajectory import Boundary, Trajectory

Thresholds = Mapping[str, float | Sequence[float]]


class Event(NamedTuple):
    """That a field or a quantity, which is at `place` among those, exceeds a value."""

    name: str
    place: int
    value: float

    def __str__(self) -> str:
        return f"{self.name} > {self.value:.10g}"


class Questions(NamedTuple):
    """It is static under `jit`. `walls` are the space axes that have one; `has_solid` is of any trajectory."""

    walls: tuple[int, ...] = ()
    field_events: tuple[Event, ...] = ()
    quantity_events: tuple[Event, ...] = ()
    has_solid: bool = True

    @property
    def events(self) -> tuple[Event, ...]:
        return *self.field_events, *self.quantity_events


def ask(
    thresholds: Thresholds | None, fields: Sequence[str], quantities: Sequence[str], data: Sequence[Trajectory]
) -> Questions:
    if not isinstance(thresholds, Mapping | None):
        raise InputError(f"thresholds must give values by name, such as {{{fields[0]!r}: 0.8}}; got {thresholds!r}")
    values = {name: _numbers(name, given) for name, given in (thresholds or {}).items()}
    if unknown := [name for name in values if name not in (*fields, *quantities)]:
        raise InputError(
            f"a threshold is for {unknown[0]!r}, but the choices are {listing([*fields, *quantities], 32)}"
        )
    if both := [name for name in values if name in fields and name in quantities]:
        raise InputError(f"a threshold is for {both[0]}, which is a field and a quantity; rename the quantity")

    def events(names: Sequence[str]) -> tuple[Event, ...]:
        return tuple(Event(name, names.index(name), x) for name in values if name in names for x in values[name])

    walls = {axis for each in data for axis, ends in enumerate(each.boundaries or ()) if Boundary.WALL in ends}
    return Questions(tuple(sorted(walls)), events(fields), events(quantities), any(each.has_solid for each in data))


def _numbers(name: str, given: float | Sequence[float]) -> list[float]:
    numbers = np.asarray(given)
    if numbers.dtype.kind not in "iuf" or numbers.ndim > 1 or not numbers.size or not np.isfinite(numbers).all():
        raise InputError(f"the threshold for {name} must be a finite number, or a list of them; got {given!r}")
    return list(dict.fromkeys(numbers.astype(float).ravel().tolist()))
