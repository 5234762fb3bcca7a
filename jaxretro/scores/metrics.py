"""Scores per frame and field: those of the paper's section D.1, which are plain means over the grid, and more.

Squares are taken of values scaled to about 1, since float32 holds the squares only of those from 1e-19 to 1e19.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from jaxretro._util.devices import on_cpu
from jaxretro._util.errors import InputError
from jaxretro.scores.conventions import DEFAULT, find_conventions
from jaxretro.scores.crps import as_ensemble, fair_crps
from jaxretro.scores.layout import or_one_field

Forecast = Shaped[ArrayLike, "member time ... channel"]
Truth = Shaped[ArrayLike, "..."]
Score = Float[Array, "time channel"]

#: A field that varies by less than this share of its size is constant.
_ROUNDING = 1e-6


@or_one_field
def crps(forecast: Forecast, truth: Truth) -> Score:
    """The fair CRPS; for one member, the mean absolute error."""
    return grid_mean(fair_crps(forecast, truth))


@or_one_field
def skill(forecast: Forecast, truth: Truth) -> Score:
    """The RMSE of the ensemble mean."""
    forecast, truth = as_ensemble(forecast, truth)
    # Subtracting first keeps the digits of a small error on a large offset.
    return grid_rms(member_sum(lambda member: member - truth, forecast)) / len(forecast)


@or_one_field
def spread(forecast: Forecast) -> Score:
    """The root of the unbiased ensemble variance; NaN for one member."""
    forecast, first = as_ensemble(forecast, jnp.asarray(forecast)[0])
    # Measured from one of them, equal members give exactly 0, which the rounding of their mean would spoil.
    mean = member_sum(lambda member: member - first, forecast) / len(forecast)
    unit = unit_of(member_sum(lambda member: abs(member - first), forecast))
    squares = member_sum(lambda member: ((member - first - mean) / unit) ** 2, forecast)
    return per_frame(unit) * jnp.sqrt(squares.mean(axis=grid_axes(squares)) / (len(forecast) - 1))


@or_one_field
def vrmse(forecast: Forecast, truth: Truth, conventions: str = DEFAULT) -> Score:
    """The RMSE of the ensemble mean, over the root of the truth's variance in space plus a little.

    By default that is 1e-6 of the field's variance over all these frames, and a field that never varies has NaN.

    Args:
        forecast: `(member, time, *space, channel)`. For one field, leave the channel axis out; the keyword
            `channels=True` or `False` says which is meant, where the shape does not.
        truth: the shape of one member.
        conventions: `unit_free`, `paper`, `lola` or `the_well`.

    Returns:
        `(time, channel)`, or `(time,)` for one field.
    """
    forecast, truth = as_ensemble(forecast, truth)
    scale = vrmse_scale(*grid_moments(truth), truth[0, ..., 0].size, conventions)
    return skill(forecast, truth, channels=True) / scale


def vrmse_scale(
    mean: Float[ArrayLike, "time channel"],
    deviation: Float[ArrayLike, "time channel"],
    points: int,
    conventions: str,
    xp: Any = jnp,
) -> Float[ArrayLike, "time channel"]:
    """What the VRMSE divides by, from the truth's `grid_moments`. `xp` is NumPy or its JAX twin."""
    ddof, epsilon, _, share = find_conventions(conventions)
    overall = xp.expand_dims(pooled_deviation(mean, deviation, xp), 0)
    floor = share**0.5 * overall if share else epsilon**0.5
    return xp.hypot(deviation * xp.sqrt(xp.divide(points, points - ddof)), floor)


def pooled_deviation(
    mean: Float[ArrayLike, "time channel"], deviation: Float[ArrayLike, "time channel"], xp: Any = jnp
) -> Float[ArrayLike, " channel"]:
    """Each field's standard deviation over all frames; NaN if it is constant but for float32's rounding."""
    mean, deviation = xp.asarray(mean), xp.asarray(deviation)
    unit = xp.maximum(abs(mean), deviation).max(axis=0, keepdims=True)
    unit = xp.where(unit > 0, unit, 1)
    pooled = xp.sqrt(((deviation / unit) ** 2).mean(axis=0) + ((mean - mean[:1]) / unit).var(axis=0))
    return xp.where(pooled > _ROUNDING, unit[0] * pooled, xp.nan)


@or_one_field
def spread_skill_ratio(forecast: Forecast, truth: Truth, conventions: str = DEFAULT) -> Score:
    """Spread over skill, times sqrt((M + 1) / M): near 1 if calibrated, and below 1 if overconfident.

    It takes and gives the same as `vrmse`, with `channels=` too.
    """
    forecast, truth = as_ensemble(forecast, truth)
    members, epsilon = len(forecast), find_conventions(conventions).ratio_epsilon
    corrected = spread(forecast, channels=True) * ((members + 1) / members) ** 0.5
    return (corrected + epsilon) / (skill(forecast, truth, channels=True) + epsilon)


@or_one_field
def peak_error(forecast: Forecast, truth: Truth) -> Score:
    """The largest error of any member at any point. The fair CRPS does not see how far off a lone member is."""
    forecast, truth = as_ensemble(forecast, truth)
    return jax.vmap(lambda member: _magnitude(member - truth))(forecast).max(axis=0)


@or_one_field
def energy_score(forecast: Forecast, truth: Truth) -> Score:
    """The fair CRPS with a whole field's Euclidean norm for the absolute value, so it sees how points vary together."""
    forecast, truth = as_ensemble(forecast, truth)
    members, unit = len(forecast), as_unit(peak_error(forecast, truth, channels=True))
    errors = rearrange(forecast - truth[None], "member time ... channel -> time channel member (...)")
    errors /= unit[..., None, None]
    # Distances come from inner products, with no array of pairs. Centring keeps those from cancelling.
    anomalies = errors - errors.mean(axis=2, keepdims=True)
    products = jnp.einsum("tcjx,tckx->tcjk", anomalies, anomalies, precision="highest")
    squares = jnp.diagonal(products, axis1=2, axis2=3)
    distances = jnp.sqrt(jnp.maximum(squares[..., None] + squares[..., None, :] - 2 * products, 0))
    between_members = distances.sum(axis=(2, 3)) / max(2 * members * (members - 1), 1)
    return unit * (jnp.linalg.norm(errors, axis=3).mean(axis=2) - between_members)


@or_one_field
def rank_histogram(forecast: Forecast, truth: Truth, draws: Truth) -> Int[Array, "time channel rank"]:
    """At how many points 0, 1, ... M members lie below the truth. Flat if the truth is like one more member.

    `draws` are uniform in [0, 1), one for each point. They break ties, or a constant field would look biased.
    """
    forecast, truth = as_ensemble(forecast, truth)
    below = member_sum(lambda member: (member < truth).astype(int), forecast)
    tied = member_sum(lambda member: (member == truth).astype(int), forecast)
    ranks = below + ((tied + 1) * draws).astype(int)
    counts = jax.lax.map(lambda rank: (ranks == rank).sum(axis=grid_axes(truth)), jnp.arange(len(forecast) + 1))
    return jnp.moveaxis(counts, 0, -1)


def member_sum(term: Callable[[Array], Array], forecast: Float[Array, "member ..."]) -> Array:
    """The sum of `term(member)`. XLA's CPU backend reduces a leading axis over ten times slower than it loops."""
    if not on_cpu():
        return jax.vmap(term)(forecast).sum(axis=0)
    zeros = jnp.zeros_like(jax.eval_shape(term, forecast[0]))
    return jax.lax.scan(lambda total, member: (total + term(member), None), zeros, forecast)[0]


def grid_mean(frames: Float[Array, "time ... channel"]) -> Score:
    unit = unit_of(frames)
    return per_frame(unit) * (frames / unit).mean(axis=grid_axes(frames))


def grid_rms(frames: Float[Array, "time ... channel"]) -> Score:
    unit = unit_of(frames)
    return per_frame(unit) * jnp.sqrt(((frames / unit) ** 2).mean(axis=grid_axes(frames)))


def grid_moments(frames: Float[Array, "time ... channel"]) -> tuple[Score, Score]:
    """The mean and the population's standard deviation."""
    varying = without_offset(frames)
    mean, corner = grid_mean(varying), frames[:, *(0 for _ in grid_axes(frames))]
    return corner + mean, grid_rms(varying - jnp.expand_dims(mean, grid_axes(frames)))


def unit_of(frames: Float[Array, "time ... channel"]) -> Float[Array, "time ... channel"]:
    """What scales each frame and field to at most 1, to broadcast against them."""
    return jnp.expand_dims(as_unit(_magnitude(frames)), grid_axes(frames))


def as_unit(magnitude: Score) -> Score:
    return jax.lax.stop_gradient(jnp.where((magnitude > 0) & jnp.isfinite(magnitude), magnitude, 1))


def per_frame(unit: Float[Array, "time ... channel"]) -> Score:
    return unit.squeeze(grid_axes(unit))


def _magnitude(frames: Float[Array, "time ... channel"]) -> Score:
    """Infinite for NaN, which some of XLA's maxima skip."""
    return jnp.where(jnp.isnan(frames), jnp.inf, abs(frames)).max(axis=grid_axes(frames))


def without_offset(frames: Float[Array, "time *space channel"]) -> Float[Array, "time *space channel"]:
    """Each field less its first value. Unlike subtracting the mean, this makes a uniform field exactly 0."""
    return frames - frames[:, *(slice(1) for _ in grid_axes(frames))]


def grid_axes(frames: Array) -> tuple[int, ...]:
    if frames.ndim < 3:
        raise InputError(f"scores take frames of shape (time, *space, channel); got {frames.shape}")
    return tuple(range(1, frames.ndim - 1))
