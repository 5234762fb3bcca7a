"""The paper's bootstrap over trajectories (section D.2)."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

RESAMPLES = 100


class Interval(NamedTuple):
    """The median of a bootstrap distribution, and its 2.5th and 97.5th percentiles."""

    median: float
    low: float
    high: float


def bootstrap_median(scores: Float[np.ndarray, " trajectory"], seed: int = 0) -> Interval:
    return _interval(_resampled_medians(scores, seed))


def bootstrap_improvement(
    scores: Float[np.ndarray, " trajectory"], baseline: Float[np.ndarray, " trajectory"], seed: int = 0
) -> Interval:
    """How much lower the median is than the baseline's, in percent, on the same resamples (equation 6)."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return _interval(100 * (1 - _resampled_medians(scores, seed) / _resampled_medians(baseline, seed)))


def _resampled_medians(scores: Float[np.ndarray, " trajectory"], seed: int) -> Float[np.ndarray, " resample"]:
    draws = np.random.default_rng(seed).integers(len(scores), size=(RESAMPLES, len(scores)))
    return np.median(scores[draws], axis=1)


def _interval(samples: Float[np.ndarray, " resample"]) -> Interval:
    # No interpolation: a diverged trajectory scores infinity, and interpolating towards that gives NaN.
    low, high = np.percentile(samples, [2.5, 97.5], method="nearest")
    return Interval(float(np.median(samples)), float(low), float(high))
