"""The compiled programs that reduce a chunk of frames to a few numbers each, which are all that leaves the device."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Key

from jaxretro._util.compilation import JitWithOptions
from jaxretro.evaluation.forecasters import Chunk
from jaxretro.scores import metrics
from jaxretro.scores.spectra import amplitude_spectrum

Frames = Float[Array, "frame *space channel"]


class TruthMeasures(NamedTuple):
    mean: Float[Array, "frame channel"]
    deviation: Float[Array, "frame channel"]
    amplitudes: Float[Array, "frame channel bin"]


class ForecastMeasures(NamedTuple):
    """`by_size` holds the CRPS, RMSE and spread-skill ratio of the first members, for each of `ensemble_sizes`."""

    by_size: Float[Array, "frame channel size 3"]
    energy: Float[Array, "frame channel"]
    peak_error: Float[Array, "frame channel"]
    amplitudes: Float[Array, "frame channel bin"]
    ranks: Int[Array, "frame channel rank"] | None


def ensemble_sizes(members: int) -> list[int]:
    """The powers of two below `members`, and that."""
    return [*(2**power for power in range(int(members - 1).bit_length())), members]


@jax.jit
def measure_truth(truth: Frames) -> TruthMeasures:
    return TruthMeasures(*metrics.grid_moments(truth), amplitude_spectrum(truth[None]))


@partial(jax.jit, static_argnames="shape")
def draw_tie_breaks(key: Key[Array, ""], first_step: int, shape: tuple[int, ...]) -> Frames:
    """Each frame's depend on its step, and not on the chunks."""
    # Counting down, since the forecast's noise folds in the numbers of its network calls.
    steps = -1 - first_step - jnp.arange(shape[0])
    return jax.vmap(lambda step: jax.random.uniform(jax.random.fold_in(key, step), shape[1:]))(steps)


@partial(JitWithOptions, static_argnames="conventions")
def measure_forecast(forecast: Chunk, truth: Frames, tie_breaks: Frames, conventions: str) -> ForecastMeasures:
    def papers_scores(members: Chunk) -> Float[Array, "frame channel 3"]:
        scores = metrics.crps, metrics.skill, partial(metrics.spread_skill_ratio, conventions=conventions)
        return jnp.stack([score(members, truth, channels=True) for score in scores], axis=-1)

    return ForecastMeasures(
        jnp.stack([papers_scores(forecast[:size]) for size in ensemble_sizes(len(forecast))], axis=2),
        metrics.energy_score(forecast, truth, channels=True),
        metrics.peak_error(forecast, truth, channels=True),
        amplitude_spectrum(forecast),
        metrics.rank_histogram(forecast, truth, tie_breaks, channels=True) if len(forecast) > 1 else None,
    )
