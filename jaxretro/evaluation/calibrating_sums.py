"""What a calibration is fitted from: sums over validation forecasts, and the factors that they give."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from jaxretro.core.binding import Binding

# A score is a cell's error over its spread. Each bin is 8% wider than the last, and quantiles interpolate within it.
_EDGES = np.append(0, np.geomspace(1e-3, 1e6, 256))
_BINS = len(_EDGES) - 1
_MOST_FOLDS = 20
_TRIED_LEVELS = 32
_SMALLEST_FACTOR = 1e-3


@partial(jax.jit, static_argnames="binding")
def errors_and_spreads(
    members: Float[Array, "member frame *space channel"],
    truth: Float[ArrayLike, "frame *space channel"],
    binding: Binding,
) -> tuple[Float[Array, "frame *space channel"], Float[Array, "frame *space channel"]]:
    """The size of the mean's error, and the members' standard deviation, as the network sees the fields."""
    members = binding.normalise(members)
    return jnp.abs(binding.normalise(jnp.asarray(truth)) - members.mean(axis=0)), members.std(axis=0, ddof=1)


class Sums:
    """Each trajectory counts once at each lead that it reaches, however many forecasts start in it.

    Trajectories are dealt into folds, so memory does not grow with their number.
    """

    def __init__(self, trajectories: int, leads: int, floor: Float[np.ndarray, " channel"]) -> None:
        self._floor = floor
        self._squares = np.zeros((2, leads, len(floor)))  # of errors, and of spreads
        self._histograms = np.zeros((min(trajectories, _MOST_FOLDS), leads, len(floor), _BINS), np.float32)

    def add(
        self,
        trajectory: int,
        lead: int,
        errors: Float[np.ndarray, "cell channel"],
        spreads: Float[np.ndarray, "cell channel"],
        weights: Float[np.ndarray, " cell"],
    ) -> None:
        """One frame, at a lead that counts from 0. `weights` add up to its share of the trajectory's forecasts."""
        self._squares[:, lead] += weights @ np.square([errors, spreads], dtype=np.float64)
        scores = np.clip(errors / (spreads + self._floor), _EDGES[1] / 2, _EDGES[-1])
        bins = np.clip(np.log(scores / _EDGES[1]) / np.log(_EDGES[2] / _EDGES[1]) + 1, 0, _BINS - 1).astype(int)
        for channel, histogram in enumerate(self._histograms[trajectory % _MOST_FOLDS, lead]):
            histogram += np.bincount(bins[:, channel], weights, _BINS)

    def spread_factors(self, members: int, leads: int) -> Float[np.ndarray, "lead channel"]:
        """Those that make the spread-skill ratio 1. Members that all agree have no spread to correct."""
        errors, spreads = self._squares[:, :leads]
        has_spread = spreads > self._floor**2 * self._histograms[:, :leads].sum(axis=(0, -1))
        ratio = np.divide(errors, spreads * (1 + 1 / members), out=np.ones_like(errors), where=has_spread)
        return np.maximum(np.sqrt(ratio), _SMALLEST_FACTOR)

    def bounds(self, level: float, leads: int) -> Float[np.ndarray, "lead channel"]:
        """The score that this share of a new trajectory's cells stay below, on average."""
        by_lead = np.moveaxis(self._histograms[:, :leads], 0, 2)
        return np.array([[_conformal_bound(folds, level) for folds in lead] for lead in by_lead])


def _conformal_bound(histograms: Float[np.ndarray, "fold bin"], level: float) -> float:
    """A quantile of all scores, at the level that covers enough of each trajectory when it is left out of the fit.

    Cells of a trajectory are neither independent nor all alike. If they were independent, `level` itself would do. If
    they were all alike, it would take split conformal prediction's (n + 1) / n times that, which therefore always
    suffices, where it is a probability. Leaving trajectories out finds the place between the two.
    """
    below = np.pad(histograms[histograms.any(axis=1)], ((0, 0), (1, 0))).cumsum(axis=1, dtype=np.float64)
    pooled = below.sum(axis=0)
    if len(below) == 1:
        return float(_quantile(pooled, level))
    enough = level * (1 + 1 / round(pooled[-1]))
    tried = np.linspace(level, enough if enough <= 1 + 1e-9 else (1 + level) / 2, _TRIED_LEVELS)
    covered = sum(np.interp(_quantile(pooled - own, tried), _EDGES, own) for own in below) / pooled[-1]
    return float(_quantile(pooled, np.interp(level, covered, tried)))


def _quantile(below: Float[np.ndarray, " edge"], levels: ArrayLike) -> np.ndarray:
    wanted = np.minimum(levels, 1 - 1e-9) * below[-1]
    after = np.searchsorted(below, wanted)
    share = (wanted - below[after - 1]) / (below[after] - below[after - 1])
    return _EDGES[after - 1] + share * np.diff(_EDGES)[after - 1]
