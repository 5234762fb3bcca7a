"""Scores per frame and field, as in the paper's section D.1: plain means over the grid."""

import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Shaped

from jaxretro.errors import InputError
from jaxretro.scores.crps import as_ensemble, fair_crps

VRMSE_EPSILON = 1e-6

Forecast = Shaped[ArrayLike, "member time ... channel"]
Truth = Shaped[ArrayLike, "..."]
Score = Float[Array, "time channel"]


def crps(forecast: Forecast, truth: Truth) -> Score:
    """The fair CRPS; for one member, the mean absolute error."""
    return _grid_mean(fair_crps(forecast, truth))


def skill(forecast: Forecast, truth: Truth) -> Score:
    """The RMSE of the ensemble mean."""
    forecast, truth = as_ensemble(forecast, truth)
    # Subtracting first keeps the digits of a small error on a large offset.
    return jnp.sqrt(_grid_mean((forecast - truth[None]).mean(axis=0) ** 2))


def spread(forecast: Forecast) -> Score:
    """The root of the unbiased ensemble variance; NaN for one member."""
    return jnp.sqrt(_grid_mean(jnp.var(jnp.asarray(forecast), axis=0, ddof=1)))


def vrmse(forecast: Forecast, truth: Truth) -> Score:
    """The RMSE of the ensemble mean, over the root of the truth's population variance in space plus 1e-6."""
    forecast, truth = as_ensemble(forecast, truth)
    return skill(forecast, truth) / jnp.sqrt(truth.var(axis=_grid_axes(truth)) + VRMSE_EPSILON)


def spread_skill_ratio(forecast: Forecast, truth: Truth) -> Score:
    """Spread over skill, times sqrt((M + 1) / M): near 1 if calibrated, and below 1 if overconfident."""
    forecast, truth = as_ensemble(forecast, truth)
    members = len(forecast)
    return spread(forecast) / skill(forecast, truth) * ((members + 1) / members) ** 0.5


def _grid_axes(frames: Array) -> tuple[int, ...]:
    if frames.ndim < 3:
        raise InputError(f"scores take frames of shape (time, *space, channel); got {frames.shape}")
    return tuple(range(1, frames.ndim - 1))


def _grid_mean(frames: Array) -> Array:
    return frames.mean(axis=_grid_axes(frames))
