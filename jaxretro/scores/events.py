"""Scores of yes-or-no questions: whether the truth exceeds a threshold, and whether it lies in an interval."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Shaped

from jaxretro.scores.crps import as_ensemble
from jaxretro.scores.grid import Frames, Score, Weights, grid_counts, grid_mean, member_sum, plain_mean


class Outcomes(NamedTuple):
    """By the number of members above the threshold: the cells with that forecast, and those where the truth was too."""

    forecasts: Shaped[ArrayLike, "..."]
    hits: Shaped[ArrayLike, "..."]


def count_outcomes(
    forecast: Float[ArrayLike, "member time ... event"],
    truth: Float[ArrayLike, "..."],
    thresholds: Float[ArrayLike, " event"],
    weights: Weights = None,
) -> Outcomes:
    """Each as `(time, event, member + 1)`. They hold all of a reliability diagram and a Brier score."""
    forecast, truth = as_ensemble(forecast, truth)
    limit, kinds = jnp.expand_dims(jnp.asarray(thresholds), range(truth.ndim - 1)), len(forecast) + 1
    above = member_sum(lambda member: (member > limit).astype(int), forecast)
    counts: Array = grid_counts(above + kinds * (truth > limit), 2 * kinds, weights)
    return Outcomes(counts[..., :kinds] + counts[..., kinds:], counts[..., kinds:])


def brier_score(outcomes: Outcomes, fair: bool = True) -> Float[np.ndarray, "..."]:
    """The mean squared error of the probability, which is the share of members above the threshold.

    The fair one (Ferro 2014) leaves out what comes of sampling so few members, and so is unbiased for any number.
    """
    forecasts, hits = (np.asarray(counts, float) for counts in outcomes)
    members = forecasts.shape[-1] - 1
    chance = np.arange(members + 1) / members
    sampling = fair * chance * (1 - chance) / max(members - 1, 1)
    return (forecasts * (chance**2 - sampling) + hits * (1 - 2 * chance)).sum(axis=-1) / forecasts.sum(axis=-1)


def perfect_frequencies(outcomes: Outcomes) -> Float[np.ndarray, " rank"]:
    """How often the event would follow each number of members above, if the truth were like one more member.

    Where K of the M members and the truth are above, it would be one of them with probability K / (M + 1).
    """
    forecasts, hits = (np.asarray(counts, float) for counts in outcomes)
    cells = np.append(forecasts - hits, 0) + np.append(0, hits)
    above = cells * np.linspace(0, 1, len(cells))
    with np.errstate(invalid="ignore"):
        return above[1:] / (above[1:] + (cells - above)[:-1])


def coverage_and_width(low: Frames, high: Frames, truth: Frames, weights: Weights = None) -> tuple[Score, Score]:
    """The share of the grid where the truth lies within the bounds or on one, and their mean distance."""
    return plain_mean(((low <= truth) & (truth <= high)).astype(float), weights), grid_mean(high - low, weights)
