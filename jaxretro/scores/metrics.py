"""Scores per frame and field: those of the paper's section D.1, which are plain means over the grid, and more."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from jaxretro.devices import on_cpu
from jaxretro.errors import InputError
from jaxretro.scores.conventions import find_conventions
from jaxretro.scores.crps import as_ensemble, fair_crps

Forecast = Shaped[ArrayLike, "member time ... channel"]
Truth = Shaped[ArrayLike, "..."]
Score = Float[Array, "time channel"]


def crps(forecast: Forecast, truth: Truth) -> Score:
    """The fair CRPS; for one member, the mean absolute error."""
    return grid_mean(fair_crps(forecast, truth))


def skill(forecast: Forecast, truth: Truth) -> Score:
    """The RMSE of the ensemble mean."""
    forecast, truth = as_ensemble(forecast, truth)
    # Subtracting first keeps the digits of a small error on a large offset.
    return jnp.sqrt(grid_mean(member_sum(lambda member: member - truth, forecast) ** 2)) / len(forecast)


def spread(forecast: Forecast) -> Score:
    """The root of the unbiased ensemble variance; NaN for one member."""
    forecast, first = as_ensemble(forecast, jnp.asarray(forecast)[0])
    # Measured from one of them, equal members give exactly 0, which the rounding of their mean would spoil.
    mean = member_sum(lambda member: member - first, forecast) / len(forecast)
    squares = member_sum(lambda member: (member - first - mean) ** 2, forecast)
    return jnp.sqrt(grid_mean(squares) / (len(forecast) - 1))


def vrmse(forecast: Forecast, truth: Truth, conventions: str = "paper") -> Score:
    """The RMSE of the ensemble mean, over the root of the truth's variance in space plus a small constant."""
    forecast, truth = as_ensemble(forecast, truth)
    ddof, epsilon, _ = find_conventions(conventions)
    return skill(forecast, truth) / jnp.sqrt(grid_variance(truth, ddof) + epsilon)


def spread_skill_ratio(forecast: Forecast, truth: Truth, conventions: str = "paper") -> Score:
    """Spread over skill, times sqrt((M + 1) / M): near 1 if calibrated, and below 1 if overconfident."""
    forecast, truth = as_ensemble(forecast, truth)
    members, epsilon = len(forecast), find_conventions(conventions).ratio_epsilon
    return (spread(forecast) * ((members + 1) / members) ** 0.5 + epsilon) / (skill(forecast, truth) + epsilon)


def energy_score(forecast: Forecast, truth: Truth) -> Score:
    """The fair CRPS with a whole field's Euclidean norm for the absolute value, so it sees how points vary together."""
    forecast, truth = as_ensemble(forecast, truth)
    members = len(forecast)
    errors = rearrange(forecast - truth[None], "member time ... channel -> time channel member (...)")
    # Distances come from inner products, with no array of pairs. Centring keeps those from cancelling.
    anomalies = errors - errors.mean(axis=2, keepdims=True)
    products = jnp.einsum("tcjx,tckx->tcjk", anomalies, anomalies, precision="highest")
    squares = jnp.diagonal(products, axis1=2, axis2=3)
    distances = jnp.sqrt(jnp.maximum(squares[..., None] + squares[..., None, :] - 2 * products, 0))
    between_members = distances.sum(axis=(2, 3)) / max(2 * members * (members - 1), 1)
    return jnp.linalg.norm(errors, axis=3).mean(axis=2) - between_members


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
    return frames.mean(axis=grid_axes(frames))


def grid_variance(frames: Float[Array, "time ... channel"], ddof: int = 0) -> Score:
    return without_offset(frames).var(axis=grid_axes(frames), ddof=ddof)


def without_offset(frames: Float[Array, "time *space channel"]) -> Float[Array, "time *space channel"]:
    """Each field less its first value. Unlike subtracting the mean, this makes a uniform field exactly 0."""
    return frames - frames[:, *(slice(1) for _ in grid_axes(frames))]


def grid_axes(frames: Array) -> tuple[int, ...]:
    if frames.ndim < 3:
        raise InputError(f"scores take frames of shape (time, *space, channel); got {frames.shape}")
    return tuple(range(1, frames.ndim - 1))
