"""What `calibrate` fits and a checkpoint keeps: a correction of spread, and conformal intervals, by lead and field.

Rollouts call `rescale` themselves, so the members of a calibrated simulator reach every caller corrected.
`interval` takes those members. Ask `sim.calibration_for(trajectory, ...)` for the calibration that a forecast had.
"""

import dataclasses
import logging
import math
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from scipy.special import stdtrit

from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import settings
from jaxretro.core.binding import Binding, Channel
from jaxretro.core.clock import agree
from jaxretro.core.trajectory import Trajectory

log = logging.getLogger(__name__)

Members = Float[Array, "member frame *space channel"]
Frames = Float[Array, "frame *space channel"]
#: By lead and field.
Table = tuple[tuple[NonNegativeFloat, ...], ...]


@settings
class Calibration:
    """It acts on fields as the network sees them, so one whose logarithm is forecast stays positive.

    Leads count the simulator's steps from 1. Those beyond the last that was fitted take its values.

    Attributes:
        channels: the fields that it was fitted for.
        members: the size of the ensembles that it was fitted on.
        trajectories: how many independent trajectories it was fitted on.
        spread: the factor on each member's distance from the mean, by lead and field, for that size.
        levels: the probabilities that it has intervals for, such as 0.9.
        widths: for each level, the factor on Student's interval of the corrected members, by lead and field.
        floor: for each field, what is added to the spread in an interval, so that members which agree still have one.
        time_stride: the frames of the data in one step.
        step: the time in one step, if the data told it.
        perturbation: the amplitude of the ensembles' perturbed starts.
        symmetries: whether their members sampled symmetries.
    """

    channels: tuple[Channel, ...]
    members: Annotated[int, Field(ge=2)]
    trajectories: PositiveInt
    spread: Table
    levels: tuple[Annotated[float, Field(gt=0, lt=1)], ...]
    widths: tuple[Table, ...]
    floor: tuple[NonNegativeFloat, ...]
    time_stride: PositiveInt = 1
    step: PositiveFloat | None = None
    perturbation: NonNegativeFloat = 0.0
    symmetries: bool = False

    def __post_init__(self) -> None:
        rows = [self.floor, *(row for table in (self.spread, *self.widths) for row in table)]
        leads = [len(table) for table in self.widths]
        if not self.leads or leads != [self.leads] * len(self.levels) or {*map(len, rows)} != {len(self.channels)}:
            raise InputError("a calibration needs a value for each of its leads, fields and levels")

    @property
    def leads(self) -> int:
        """How many were fitted."""
        return len(self.spread)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(channel.name for channel in self.channels)

    def holds(self, binding: Binding, trajectory: Trajectory, perturbation: float | None, symmetries: bool) -> bool:
        """Whether these forecasts are of the kind that it was fitted on. The log says why not, once."""
        step = (interval := binding.interval_of(trajectory)) and interval * binding.time_stride
        if binding.channels != self.channels:
            cause = "other fields or scales"
        elif step and self.step and not agree(step, self.step):
            cause = f"steps of {self.step:.4g}, and these are {step:.4g}"
        elif not (step and self.step) and binding.time_stride != self.time_stride:
            cause = f"a time stride of {self.time_stride}, and this is {binding.time_stride}"
        elif (perturbation, symmetries) != (self.perturbation, self.symmetries):
            cause = f"ensembles with {self.sampling}, and this has {_sampling(perturbation, symmetries)}"
        else:
            return True
        say_once(f"This forecast is not calibrated: the calibration was fitted for {cause}")
        return False

    @property
    def sampling(self) -> str:
        return _sampling(self.perturbation, self.symmetries)

    def of(self, names: Sequence[str]) -> Self:
        """For these of its fields, in this order."""
        where = [self.names.index(name) for name in names]

        def picked(table: Table) -> Table:
            return tuple(tuple(row[index] for index in where) for row in table)

        return dataclasses.replace(
            self,
            channels=tuple(self.channels[index] for index in where),
            spread=picked(self.spread),
            widths=tuple(map(picked, self.widths)),
            floor=picked((self.floor,))[0],
        )

    def rescale(self, members: Members, leads: Int[ArrayLike, " frame"]) -> Members:
        """Moves a whole ensemble's members to or from their mean. One that is not finite leaves the others alone."""
        if len(members) == 1:
            return members
        binding = Binding(channels=self.channels)
        values = binding.normalise(members)
        finite = jnp.isfinite(values)
        values = jnp.where(finite, values, 0)
        mean = values.sum(axis=0, keepdims=True) / jnp.maximum(finite.sum(axis=0, keepdims=True), 1)
        factor = _at(self._spread_for(len(members)), leads, members.ndim - 1)[None]
        return jnp.where(finite, binding.denormalise(mean + factor * (values - mean)), members)

    def interval(self, members: Members, leads: Int[ArrayLike, " frame"], level: float = 0.9) -> tuple[Frames, Frames]:
        """The conformal interval's bounds, from at least two members that `rescale` has corrected."""
        self.require_level(level)
        count, binding = len(members), Binding(channels=self.channels)
        values = binding.normalise(members)
        floor = _at(self._spread_for(count) * np.array([self.floor]), leads, members.ndim - 1)
        width = _at(np.array(self.widths[self.levels.index(level)]) * student(count, level), leads, members.ndim - 1)
        mean, half = values.mean(axis=0), width * (values.std(axis=0, ddof=1) + floor)
        return binding.denormalise(mean - half), binding.denormalise(mean + half)

    def require_level(self, level: float) -> None:
        if level not in self.levels:
            raise InputError(
                f"the calibration has intervals at {listing(self.levels, 99)}; for one at {level}, "
                "calibrate again with that level"
            )

    def __str__(self) -> str:
        data = "1 trajectory" if self.trajectories == 1 else f"{self.trajectories} trajectories"
        sampled = f" with {self.sampling}" if self.perturbation or self.symmetries else ""
        return (
            f"fitted up to lead {self.leads} on {data} and {self.members} members{sampled}; "
            f"spread times {np.min(self.spread):.3g} to {np.max(self.spread):.3g}; "
            f"conformal intervals at {listing(self.levels, 99)}"
        )

    def _spread_for(self, members: int) -> Float[np.ndarray, "lead channel"]:
        """Part of the mean's error is the sampling of the members, and that part shrinks as they grow in number."""
        lasting = np.square(self.spread) * (1 + 1 / self.members) - 1 / self.members
        if members != self.members:
            lasting = np.maximum(lasting, 0)
        return np.sqrt(np.maximum(lasting + 1 / members, 0) / (1 + 1 / members))


def student(members: int, level: float) -> float:
    """The half-width, in standard deviations of normal members, that holds one more with probability `level`."""
    return float(stdtrit(members - 1, (1 + level) / 2)) * math.sqrt(1 + 1 / members)


def _sampling(perturbation: float | None, symmetries: bool) -> str:
    starts = f"a perturbation of {perturbation:g}" if perturbation else "no perturbation"
    starts = "other perturbations" if perturbation is None else starts
    return f"{starts} and {'sampled' if symmetries else 'no'} symmetries"


@cache
def say_once(message: str) -> None:
    log.warning("%s", message)


def _at(table: Float[np.ndarray, "lead channel"], leads: Int[ArrayLike, " frame"], ndim: int) -> Array:
    """Its rows for these leads, to broadcast against `(frame, *space, channel)`."""
    rows = jnp.asarray(table, jnp.float32)[jnp.clip(jnp.asarray(leads), 1, len(table)) - 1]
    return jnp.expand_dims(rows, range(1, ndim - 1))
