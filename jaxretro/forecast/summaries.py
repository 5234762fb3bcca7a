"""What a forecast file holds of each field: its members, their statistics, and the truth."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxretro._util.errors import InputError, listing
from jaxretro.core.calibration import Calibration
from jaxretro.scores.intervals import central_interval, quantiles, require_level

Numbers = float | Iterable[float]

_USUAL_LEVEL = 0.9


@dataclass(frozen=True)
class Contents:
    """Levels and thresholds rise, as coordinates must. `thresholds` has an entry for each channel."""

    members: bool
    truth: bool
    mean: bool
    spread: bool
    quantiles: tuple[float, ...]
    intervals: tuple[float, ...]
    thresholds: tuple[tuple[float, ...], ...]

    @classmethod
    def checked(
        cls,
        names: Sequence[str],
        count: int,
        calibration: Calibration | None,
        *,
        keep_members: bool = True,
        truth: bool = False,
        mean: bool = False,
        spread: bool = False,
        quantiles: Numbers = (),
        intervals: Numbers | None = None,
        thresholds: Mapping[str, Numbers] | None = None,
    ) -> Self:
        """For `count` members of these fields."""
        if not isinstance(thresholds := thresholds or {}, Mapping):
            raise InputError(f"thresholds must name their fields, as in {{{names[0]!r}: 0.8}}")
        if unknown := [name for name in thresholds if name not in names]:
            raise InputError(f"there is a threshold for {listing(unknown)}, but the fields are {listing(names, 99)}")
        limits = tuple(_rising("thresholds", thresholds.get(name, ())) for name in names)
        quantiles, asked = _rising("quantiles", quantiles), _rising("intervals", () if intervals is None else intervals)
        for level in (*quantiles, *asked):
            require_level(level)
        if count == 1 and (spread or quantiles or asked):
            raise InputError("a spread, quantiles and intervals take at least 2 members")
        if not (keep_members or mean or spread or quantiles or asked or any(limits)):
            mean, spread = True, count > 1
        if calibration:
            asked = (_USUAL_LEVEL,) if intervals is None and _USUAL_LEVEL in calibration.levels else asked
            for level in asked:
                calibration.require_level(level)
        return cls(keep_members, truth, mean, spread, quantiles, asked, limits)

    def frames(self, count: int) -> int:
        """Of single fields, at each step of `count` members."""
        each = count * self.members + self.truth + self.mean + self.spread + len(self.quantiles + 2 * self.intervals)
        return sum(each + len(own) for own in self.thresholds)


@partial(jax.jit, static_argnames=("contents", "calibration"))
def summarise(
    chunk: Float[Array, "member frame *space channel"],
    leads: Int[np.ndarray, " frame"],
    contents: Contents,
    calibration: Calibration | None,
) -> dict[str, list[Array | None]]:
    """Each statistic of each channel, as `([level,] frame, *space)`. It is NaN wherever a member is not finite."""
    chunk = jnp.where(jnp.isfinite(chunk), chunk, jnp.nan)
    found = {}
    if contents.mean:
        found["mean"] = chunk.mean(axis=0)
    if contents.spread:
        found["spread"] = chunk.std(axis=0, ddof=1)
    if contents.quantiles:
        found["quantile"] = quantiles(chunk, contents.quantiles)
    if contents.intervals:
        bounds = (
            calibration.interval(chunk, leads, level) if calibration else central_interval(chunk, level)
            for level in contents.intervals
        )
        found["lower"], found["upper"] = map(jnp.stack, zip(*bounds, strict=True))
    by_channel: dict[str, list[Any]] = {kind: list(jnp.moveaxis(values, -1, 0)) for kind, values in found.items()}
    by_channel["exceedance"] = [
        _shares_above(chunk[..., channel], limits) if limits else None
        for channel, limits in enumerate(contents.thresholds)
    ]
    return by_channel


def _shares_above(members: Float[Array, "member ..."], limits: Sequence[float]) -> Float[Array, "limit ..."]:
    return jnp.stack([jnp.where(jnp.isnan(members), jnp.nan, members > limit).mean(axis=0) for limit in limits])


def _rising(name: str, values: Numbers) -> tuple[float, ...]:
    try:
        numbers = {float(value) for value in (values if isinstance(values, Iterable) else [values])}
    except (TypeError, ValueError):
        numbers = {math.nan}
    if isinstance(values, str) or not all(map(math.isfinite, numbers)):
        raise InputError(f"{name} must be finite numbers; got {values!r}")
    return tuple(sorted(numbers))
