"""Quantiles and central intervals of an ensemble, right for its size.

The truth falls below the k-th smallest of M members of its own law with probability k / (M + 1), whatever
that law is. So that is the level which each member stands for; NumPy's default, (k - 1) / (M - 1), is too narrow.

Between members the quantile is interpolated, as by NumPy's `method="weibull"`. Beyond the outermost it needs an
assumption. The members are mirrored in that one, so a short step outwards follows the ensemble's own tail and a long
one its whole side, and the step is the one that is right for normal members. Other laws come out close: a 90% interval
of 16 members covers 90 to 92% of uniform, exponential and lognormal ones. It knows of no bounds, so a level outside
1 / (M + 1) to M / (M + 1) may leave a field's range.
"""

import math
from collections.abc import Sequence
from functools import cache

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from scipy.optimize import brentq
from scipy.special import ndtr

from jaxretro._util.errors import InputError

_ROUNDING = 1e-9
_MOST_EXCHANGES = 160  # beyond these, a sort compiles faster than picking out the few outer members


def quantiles(members: Float[ArrayLike, "member *shape"], levels: Sequence[float]) -> Float[Array, "level *shape"]:
    """The values that the truth falls below with these probabilities, which are static under `jit`.

    One member is its own every quantile. Where any member is NaN, so is the result.
    """
    members = jnp.asarray(members)
    weights = [_weights(len(members), level) for level in levels]
    ranked = _ranked(members, {rank for row in weights for rank in row})

    def combine(row: dict[int, float]) -> Array:
        # As differences, so that equal members give exactly their value.
        base = ranked[next(iter(row))]
        return sum((weight * (ranked[rank] - base) for rank, weight in row.items()), base)

    return jnp.stack([combine(row) for row in weights])


def central_interval(
    members: Float[ArrayLike, "member *shape"], level: float = 0.9
) -> tuple[Float[Array, "*shape"], Float[Array, "*shape"]]:
    """The bounds that hold the truth with probability `level`, if the ensemble is perfect."""
    require_level(level)
    low, high = quantiles(members, ((1 - level) / 2, (1 + level) / 2))
    return low, high


def require_level(level: float) -> None:
    if not 0 < level < 1:
        raise InputError(f"a quantile or an interval's level must lie between 0 and 1, such as 0.9; got {level}")


def _weights(count: int, level: float) -> dict[int, float]:
    """Of the sorted members, by rank from 0. They add up to 1."""
    require_level(level)
    place = min(level, 1 - level) * (count + 1) - 1
    weights = (
        _at(count, max(place, 0.0)) if place > -_ROUNDING or count == 1 else _below(count, _step(count, place + 1))
    )
    weights = weights[::-1] if level > 0.5 else weights
    return {int(rank): float(weights[rank]) for rank in np.flatnonzero(np.abs(weights) > _ROUNDING)}


def _at(count: int, place: float) -> Float[np.ndarray, " member"]:
    return np.maximum(1 - np.abs(place - np.arange(count)), 0)


def _below(count: int, step: float) -> Float[np.ndarray, " member"]:
    """The weights `step` ranks below the smallest member. Past the mirrored median, the line goes straight on."""
    smallest, mirrored = _at(count, 0.0), min(step, (count - 1) / 2)
    return smallest + (smallest - _at(count, mirrored)) * (step / mirrored if step else 0)


@cache
def _step(count: int, share: float) -> float:
    """How far below the smallest normal member only this share is left of the probability that lies below it."""
    draws = np.sort(np.random.default_rng(0).standard_normal((max(2**18 // count, 2**10), count)))

    def left(step: float) -> float:
        return float(ndtr(draws @ _below(count, step)).mean())

    wanted = share * left(0.0)
    return math.expm1(brentq(lambda log: left(math.expm1(log)) - wanted, 0, 50, xtol=1e-4))


def _ranked(members: Array, ranks: set[int]) -> dict[int, Array]:
    """The members of these ranks. An interval needs only the outermost, and a sort is slow on a CPU."""
    count = len(members)
    depth = 1 + max(min(rank, count - 1 - rank) for rank in ranks)
    if depth * count > _MOST_EXCHANGES:
        ordered = jnp.sort(members, axis=0)
        return {rank: jnp.where(jnp.isnan(ordered[-1]), jnp.nan, ordered[rank]) for rank in ranks}
    low, high = _smallest(members, depth), _smallest(-members, depth)
    return {rank: low[rank] if rank < depth else -high[count - 1 - rank] for rank in ranks}


def _smallest(members: Array, count: int) -> list[Array]:
    kept: list[Array] = []
    for member in members:
        for place, other in enumerate(kept):
            kept[place], member = jnp.minimum(other, member), jnp.maximum(other, member)
        kept = [*kept, member][:count]
    return kept
