"""The paper's bootstrap over trajectories (section D.2). NaN is a score that does not apply, and is left out."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

RESAMPLES = 100
#: The paper's levels of confidence, in percent.
TABLE_LEVEL, FIGURE_LEVEL = 95, 68
#: With fewer, not even the range from the lowest score to the highest holds the median 95% of the time.
FEWEST_TRAJECTORIES = 6


class Interval(NamedTuple):
    """The median of a bootstrap distribution, and its 2.5th and 97.5th percentiles."""

    median: float
    low: float
    high: float


def bootstrap_median(scores: Float[np.ndarray, " trajectory"], seed: int = 0) -> Interval:
    return Interval(*interval(resampled_medians(scores, seed)).tolist())


def bootstrap_improvement(
    scores: Float[np.ndarray, " trajectory"], baseline: Float[np.ndarray, " trajectory"], seed: int = 0
) -> Interval:
    """How much lower the median is than the baseline's, in percent, on the same resamples."""
    samples = percent_lower(resampled_medians(scores, seed), resampled_medians(baseline, seed))
    return Interval(*interval(samples).tolist())


def clearly_more(events: Bool[np.ndarray, " trajectory"], others: Bool[np.ndarray, " trajectory"]) -> bool:
    """Whether `events` are the more frequent, by a two-sided sign test at the tables' level."""
    more, differing = int((events & ~others).sum()), int((events != others).sum())
    return (
        200 * sum(math.comb(differing, count) for count in range(more, differing + 1))
        < (100 - TABLE_LEVEL) * 2**differing
    )


def resampled_medians(
    scores: Float[np.ndarray, "*shape trajectory"], seed: int = 0
) -> Float[np.ndarray, "*shape resample"]:
    """The resamples depend only on the seed and the number of trajectories, so any two results are paired."""
    count = scores.shape[-1]
    draws = np.random.default_rng(seed).integers(count, size=(RESAMPLES, count))
    return np.stack([_median(*_ordered(scores.take(draw, axis=-1))) for draw in draws], axis=-1)


def percent_lower(medians: Float[np.ndarray, "..."], baseline: Float[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
    """Equation 6. Two perfect scores are equally good, and two infinite ones equally bad."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.where(medians == baseline, 0, 100 * (1 - medians / baseline))


def interval(samples: Float[np.ndarray, "*shape resample"], level: int = TABLE_LEVEL) -> Float[np.ndarray, "*shape 3"]:
    """The median, and the low and high ends of the central `level` percent."""
    ordered, last = _ordered(samples)
    # No interpolation: a diverged trajectory scores infinity, and interpolating towards that gives NaN.
    ends = np.rint(last * np.array([100 - level, 100 + level]) / 200).astype(int)
    return np.concatenate([_median(ordered, last)[..., None], np.take_along_axis(ordered, ends, -1)], axis=-1)


def _ordered(
    values: Float[np.ndarray, "*shape n"],
) -> tuple[Float[np.ndarray, "*shape n"], Int[np.ndarray, "*shape 1"]]:
    """Sorted, and where the last number lies before the NaNs. `np.nanmedian` would loop in Python."""
    return np.sort(values), np.maximum((~np.isnan(values)).sum(axis=-1, keepdims=True) - 1, 0)


def _median(ordered: Float[np.ndarray, "*shape n"], last: Int[np.ndarray, "*shape 1"]) -> Float[np.ndarray, "*shape"]:
    return np.asarray(np.take_along_axis(ordered, (last + np.arange(2)) // 2, -1).mean(axis=-1))
