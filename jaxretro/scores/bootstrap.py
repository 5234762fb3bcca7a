"""Medians over trajectories with intervals, after the paper's section D.2. NaN does not apply, and is left out."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy.special import bdtr, ndtr, ndtri, stdtr, stdtrit

RESAMPLES = 499
#: The paper's levels of confidence, in percent.
TABLE_LEVEL, FIGURE_LEVEL = 95, 68
#: With fewer, not even the range from the lowest score to the highest holds the median 95% of the time.
FEWEST_TRAJECTORIES = 6

_RESAMPLED_VALUES = 2**22


class Interval(NamedTuple):
    """An estimate over trajectories, and its 95% interval."""

    median: float
    low: float
    high: float


def bootstrap_median(scores: Float[np.ndarray, " trajectory"]) -> Interval:
    return Interval(*median_interval(scores).tolist())


def bootstrap_improvement(
    scores: Float[np.ndarray, " trajectory"], baseline: Float[np.ndarray, " trajectory"], seed: int = 0
) -> Interval:
    """How much lower the median is than the baseline's, in percent, on the same resamples."""
    return Interval(*improvement_interval(scores, baseline, seed).tolist())


def median_interval(
    scores: Float[np.ndarray, "*shape trajectory"], level: int = TABLE_LEVEL
) -> Float[np.ndarray, "*shape 3"]:
    """The median, and the ends of an interval between two ranks, interpolated as by Hettmansperger and Sheather.

    Resampled medians end on such ranks too, but on ones that are too close. These follow from the binomial law.
    """
    ordered, last = _ordered(scores)
    counts, where = np.unique(last + 1, return_inverse=True)
    table = np.array([_rank(count, level) for count in counts.tolist()])[where.reshape(last.shape)]
    rank, share = table[..., 0].astype(int), table[..., 1]

    def end(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
        first, second = (np.take_along_axis(ordered, place.clip(0, last), -1) for place in (outer, inner))
        with np.errstate(invalid="ignore"):  # a diverged trajectory scores infinity
            between = first + share * (second - first)
        return np.where(np.isfinite(between), between, first)

    ends = end(rank, rank + 1), end(last - rank, last - rank - 1)
    return np.concatenate([_median(ordered, last)[..., None], *ends], axis=-1)


def improvement_interval(
    scores: Float[np.ndarray, "... trajectory"], baseline: Float[np.ndarray, "... trajectory"], seed: int = 0
) -> Float[np.ndarray, "... 3"]:
    """`percent_lower` of the medians, and the ends of its 95% interval over paired resamples. The arrays broadcast."""
    gain = percent_lower(_median(*_ordered(scores)), _median(*_ordered(baseline)))
    ordered, last = _ordered(percent_lower(_resampled_medians(scores, seed), _resampled_medians(baseline, seed)))
    # Resamples vary less than new samples would, by this factor.
    count = max(scores.shape[-1], 2)
    tail = ndtr(ndtri((100 - TABLE_LEVEL) / 200) * math.sqrt(count / (count - 1)))
    # No interpolation: a diverged trajectory scores infinity, and interpolating towards that gives NaN.
    rank = np.maximum(np.floor(tail * (last + 2)).astype(int) - 1, 0)
    return np.concatenate(
        [gain[..., None], np.take_along_axis(ordered, np.concatenate([rank, last - rank], -1), -1)], -1
    )


def mean_interval(
    scores: Float[np.ndarray, "*shape trajectory"], level: int = TABLE_LEVEL
) -> Float[np.ndarray, "*shape 3"]:
    """The mean, and the ends of Student's interval. For shares, whose median would hide the rare cases."""
    count = (~np.isnan(scores)).sum(axis=-1, keepdims=True)
    with np.errstate(all="ignore"):
        mean = np.nansum(scores, axis=-1, keepdims=True, dtype=float) / count
        error = np.sqrt(np.nansum((scores - mean) ** 2, axis=-1, keepdims=True) / (count - 1) / count)
        return np.concatenate([mean, mean + stdtrit(count - 1, (100 + level) / 200) * error * [-1, 1]], axis=-1)


def clearly_not_zero(differences: Float[np.ndarray, " trajectory"], tests: int = 1) -> bool:
    """Whether their mean is not, by Student's test at the tables' level, which so many `tests` share."""
    count = len(differences)
    if count < 2:
        return False
    with np.errstate(divide="ignore", invalid="ignore"):
        statistic = abs(differences.mean()) / differences.std(ddof=1) * math.sqrt(count)
    return bool(200 * tests * stdtr(count - 1, -statistic) < 100 - TABLE_LEVEL)


def clearly_more(events: Bool[np.ndarray, " trajectory"], others: Bool[np.ndarray, " trajectory"]) -> bool:
    """Whether `events` are the more frequent, by a two-sided sign test at the tables' level."""
    more, differing = int((events & ~others).sum()), int((events != others).sum())
    return (
        200 * sum(math.comb(differing, count) for count in range(more, differing + 1))
        < (100 - TABLE_LEVEL) * 2**differing
    )


def percent_lower(medians: Float[np.ndarray, "..."], baseline: Float[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
    """Equation 6. Two perfect scores are equally good, and two infinite ones equally bad."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        return np.where(medians == baseline, 0, 100 * (1 - medians / baseline))


@cache
def _rank(count: int, level: int) -> tuple[int, float]:
    """From 0, the last rank whose interval covers at least `level`, and how far to go from there to the next."""
    covered = 1 - 2 * bdtr(np.arange(count // 2 + 1), count, 0.5)
    rank = int((covered >= level / 100).sum()) - 1
    if rank < 0:
        return 0, 0.0
    part = (covered[rank] - level / 100) / (covered[rank] - covered[rank + 1])
    return rank, float((count - rank - 1) * part / (rank + 1 + (count - 2 * rank - 2) * part))


def _resampled_medians(
    scores: Float[np.ndarray, "*shape trajectory"], seed: int
) -> Float[np.ndarray, "*shape resample"]:
    """The resamples depend only on the seed and the number of trajectories, so any two results are paired."""
    count = scores.shape[-1]
    draws = np.random.default_rng(seed).integers(count, size=(RESAMPLES, count))
    parts = np.array_split(draws, min(math.ceil(RESAMPLES * scores.size / _RESAMPLED_VALUES), RESAMPLES))
    return np.concatenate([_median(*_ordered(scores.take(part, axis=-1))) for part in parts], axis=-1)


def _ordered(
    values: Float[np.ndarray, "*shape n"],
) -> tuple[Float[np.ndarray, "*shape n"], Int[np.ndarray, "*shape 1"]]:
    """Sorted, and where the last number lies before the NaNs. `np.nanmedian` would loop in Python."""
    return np.sort(values), np.maximum((~np.isnan(values)).sum(axis=-1, keepdims=True) - 1, 0)


def _median(ordered: Float[np.ndarray, "*shape n"], last: Int[np.ndarray, "*shape 1"]) -> Float[np.ndarray, "*shape"]:
    return np.asarray(np.take_along_axis(ordered, (last + np.arange(2)) // 2, -1).mean(axis=-1))
