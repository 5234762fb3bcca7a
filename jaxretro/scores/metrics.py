"""Scores per frame and field: those of the paper's section D.1, and more. Without `weights`, they are plain means."""

from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, ArrayLike, Float, Shaped

from jaxretro.scores.conventions import DEFAULT, find_conventions
from jaxretro.scores.crps import as_ensemble, fair_crps
from jaxretro.scores.grid import (
    Score,
    Weights,
    as_unit,
    counted,
    grid_counts,
    grid_mean,
    grid_moments,
    grid_rms,
    magnitude,
    member_sum,
    per_frame,
    plain_mean,
    shares,
    unit_of,
)
from jaxretro.scores.layout import or_one_field

Forecast = Shaped[ArrayLike, "member time ... channel"]
Truth = Shaped[ArrayLike, "..."]

#: A field that varies by less than this share of its size is constant.
_ROUNDING = 1e-6


@or_one_field
def crps(forecast: Forecast, truth: Truth, *, weights: Weights = None) -> Score:
    """The fair CRPS; for one member, the mean absolute error."""
    return grid_mean(fair_crps(forecast, truth), weights)


@or_one_field
def skill(forecast: Forecast, truth: Truth, *, weights: Weights = None) -> Score:
    """The RMSE of the ensemble mean."""
    forecast, truth = as_ensemble(forecast, truth)
    # Subtracting first keeps the digits of a small error on a large offset.
    return grid_rms(member_sum(lambda member: member - truth, forecast), weights) / len(forecast)


@or_one_field
def spread(forecast: Forecast, *, weights: Weights = None) -> Score:
    """The root of the unbiased ensemble variance; NaN for one member."""
    forecast, first = as_ensemble(forecast, jnp.asarray(forecast)[0])
    # Measured from one of them, equal members give exactly 0, which the rounding of their mean would spoil.
    mean = member_sum(lambda member: member - first, forecast) / len(forecast)
    unit = unit_of(counted(member_sum(lambda member: abs(member - first), forecast), weights))
    squares = member_sum(lambda member: ((member - first - mean) / unit) ** 2, forecast)
    return per_frame(unit) * jnp.sqrt(plain_mean(counted(squares, weights), weights) / (len(forecast) - 1))


@or_one_field
def vrmse(forecast: Forecast, truth: Truth, conventions: str = DEFAULT, *, weights: Weights = None) -> Score:
    """The RMSE of the ensemble mean, over the root of the truth's variance in space plus a little.

    By default that is 1e-6 of the field's variance over all these frames, and a field that never varies has NaN.

    Args:
        forecast: `(member, time, *space, channel)`. For one field, leave the channel axis out; the keyword
            `channels=True` or `False` says which is meant, where the shape does not.
        truth: the shape of one member.
        conventions: `unit_free`, `paper`, `lola` or `the_well`.
        weights: `(*space)`, each cell's size. A cell of weight 0 is left out, whatever it holds.

    Returns:
        `(time, channel)`, or `(time,)` for one field.
    """
    forecast, truth = as_ensemble(forecast, truth)
    points = truth[0, ..., 0].size if weights is None else jnp.count_nonzero(weights)
    scale = vrmse_scale(*grid_moments(truth, weights), points, conventions)
    return skill(forecast, truth, channels=True, weights=weights) / scale


def vrmse_scale(
    mean: Float[ArrayLike, "time channel"],
    deviation: Float[ArrayLike, "time channel"],
    points: ArrayLike,
    conventions: str,
    xp: Any = jnp,
) -> Float[ArrayLike, "time channel"]:
    """What the VRMSE divides by, from the truth's `grid_moments`. `xp` is NumPy or its JAX twin."""
    ddof, epsilon, _, share, _ = find_conventions(conventions)
    overall = xp.expand_dims(pooled_deviation(mean, deviation, xp), 0)
    floor = share**0.5 * overall if share else epsilon**0.5
    return xp.hypot(deviation * xp.sqrt(xp.divide(points, xp.subtract(points, ddof))), floor)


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
def spread_skill_ratio(
    forecast: Forecast, truth: Truth, conventions: str = DEFAULT, *, weights: Weights = None
) -> Score:
    """Spread over skill, times sqrt((M + 1) / M): near 1 if calibrated, and below 1 if overconfident.

    It takes and gives the same as `vrmse`, with `channels=` and `weights=` too.
    """
    forecast, truth = as_ensemble(forecast, truth)
    scores = spread(forecast, channels=True, weights=weights), skill(forecast, truth, channels=True, weights=weights)
    return ratio_of(*scores, len(forecast), conventions)


def ratio_of(spread: Any, skill: Any, members: Any, conventions: str = DEFAULT) -> Any:
    """The spread-skill ratio from its parts, in any kind of array."""
    epsilon = find_conventions(conventions).ratio_epsilon
    return (spread * ((members + 1) / members) ** 0.5 + epsilon) / (skill + epsilon)


@or_one_field
def peak_error(forecast: Forecast, truth: Truth, *, weights: Weights = None) -> Score:
    """The largest error of any member at any point. The fair CRPS does not see how far off a lone member is."""
    forecast, truth = as_ensemble(forecast, truth)
    return jax.vmap(lambda member: magnitude(counted(member - truth, weights)))(forecast).max(axis=0)


@or_one_field
def energy_score(forecast: Forecast, truth: Truth, *, weights: Weights = None) -> Score:
    """The fair CRPS with a whole field's Euclidean norm for the absolute value, so it sees how points vary together."""
    forecast, truth = as_ensemble(forecast, truth)
    members, unit = len(forecast), as_unit(peak_error(forecast, truth, channels=True, weights=weights))
    errors = forecast - truth[None]
    if weights is not None:
        errors = jax.vmap(counted, (0, None))(errors, weights) * jnp.sqrt(shares(weights, truth))[None]
    errors = rearrange(errors, "member time ... channel -> time channel member (...)")
    errors /= unit[..., None, None]
    # Distances come from inner products, with no array of pairs. Centring keeps those from cancelling.
    anomalies = errors - errors.mean(axis=2, keepdims=True)
    products = jnp.einsum("tcjx,tckx->tcjk", anomalies, anomalies, precision="highest")
    squares = jnp.diagonal(products, axis1=2, axis2=3)
    distances = jnp.sqrt(jnp.maximum(squares[..., None] + squares[..., None, :] - 2 * products, 0))
    between_members = distances.sum(axis=(2, 3)) / max(2 * members * (members - 1), 1)
    return unit * (jnp.linalg.norm(errors, axis=3).mean(axis=2) - between_members)


@or_one_field
def rank_histogram(
    forecast: Forecast, truth: Truth, draws: Truth, *, weights: Weights = None
) -> Shaped[Array, "time channel rank"]:
    """At how many points 0, 1, ... M members lie below the truth. Flat if the truth is like one more member.

    `draws` are uniform in [0, 1), one for each point. They break ties, or a constant field would look biased.
    """
    forecast, truth = as_ensemble(forecast, truth)
    below = member_sum(lambda member: (member < truth).astype(int), forecast)
    tied = member_sum(lambda member: (member == truth).astype(int), forecast)
    return grid_counts(below + ((tied + 1) * draws).astype(int), len(forecast) + 1, weights)
