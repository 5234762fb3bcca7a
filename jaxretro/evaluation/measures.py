"""The compiled programs that reduce a chunk of frames to a few numbers each, which are all that leaves the device."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key, Shaped

from jaxretro._util.compilation import JitWithOptions
from jaxretro.evaluation.questions import Event, Questions
from jaxretro.scores import grid, metrics
from jaxretro.scores.crps import fair_crps
from jaxretro.scores.events import Outcomes, count_outcomes, coverage_and_width
from jaxretro.scores.grid import Weights
from jaxretro.scores.intervals import central_interval
from jaxretro.scores.spectra import amplitude_spectrum

Chunk = Float[Array, "member frame *space channel"]
Frames = Float[Array, "frame *space channel"]
PerField = Float[Array, "frame channel"]
Profiles = tuple[Float[Array, "frame channel _"], ...]

#: The probability of the intervals that are scored.
LEVEL = 0.9


class TruthMeasures(NamedTuple):
    mean: PerField
    deviation: PerField
    amplitudes: Float[Array, "frame channel bin"]
    profiles: Profiles
    points: Int[Array, " frame"]
    quantities: Float[Array, "frame quantity"] | None = None


class QuantityMeasures(NamedTuple):
    members: Float[Array, "frame quantity member"]
    crps: Float[Array, "frame quantity"]
    bounds: Float[Array, "frame quantity 2"]
    outcomes: Outcomes | None


class ForecastMeasures(NamedTuple):
    """`by_size` holds the CRPS, RMSE and spread of the first members, for each of `ensemble_sizes`.

    `mean` and `deviation` are the members' own over the grid, as the truth's are.
    """

    by_size: Float[Array, "frame channel size 3"]
    energy: PerField
    peak_error: PerField
    amplitudes: Float[Array, "frame channel bin"]
    ranks: Shaped[Array, "frame channel rank"] | None
    coverage_and_width: tuple[PerField, PerField] | None
    mean: PerField
    deviation: PerField
    profiles: Profiles
    outcomes: Outcomes | None
    quantities: QuantityMeasures | None = None


def ensemble_sizes(members: int) -> list[int]:
    """The powers of two below `members`, and that."""
    return [*(2**power for power in range(int(members - 1).bit_length())), members]


@partial(jax.jit, static_argnames="questions")
def measure_truth(truth: Frames, weights: Weights, questions: Questions) -> TruthMeasures:
    profiles = tuple(grid.profile(truth, axis, weights) for axis in questions.walls)
    points = jnp.full(len(truth), truth[0, ..., 0].size if weights is None else jnp.count_nonzero(weights))
    return TruthMeasures(
        *grid.grid_moments(truth, weights), _spectrum(truth[None], weights, questions), profiles, points
    )


@partial(jax.jit, static_argnames="shape")
def draw_tie_breaks(key: Key[Array, ""], first_step: int, shape: tuple[int, ...]) -> Frames:
    """Each frame's depend on its step, and not on the chunks."""
    # Counting down, since the forecast's noise folds in the numbers of its network calls.
    steps = -1 - first_step - jnp.arange(shape[0])
    return jax.vmap(lambda step: jax.random.uniform(jax.random.fold_in(key, step), shape[1:]))(steps)


@partial(JitWithOptions, static_argnames="questions")
def measure_forecast(
    forecast: Chunk,
    truth: Frames,
    tie_breaks: Frames,
    weights: Weights,
    bounds: tuple[Frames, Frames] | None,
    questions: Questions,
) -> ForecastMeasures:
    """`bounds` are those of the forecast's own interval, if it has one."""
    on_grid = {"channels": True, "weights": weights}

    def papers_scores(members: Chunk) -> Float[Array, "frame channel 3"]:
        errors = [score(members, truth, **on_grid) for score in (metrics.crps, metrics.skill)]
        return jnp.stack([*errors, metrics.spread(members, **on_grid)], axis=-1)

    is_ensemble = len(forecast) > 1
    if is_ensemble:
        bounds = bounds or central_interval(forecast, LEVEL)
    mean = grid.member_sum(lambda member: member / len(forecast), forecast)
    return ForecastMeasures(
        jnp.stack([papers_scores(forecast[:size]) for size in ensemble_sizes(len(forecast))], axis=2),
        metrics.energy_score(forecast, truth, **on_grid),
        metrics.peak_error(forecast, truth, **on_grid),
        _spectrum(forecast, weights, questions),
        metrics.rank_histogram(forecast, truth, tie_breaks, **on_grid) if is_ensemble else None,
        bounds and coverage_and_width(*bounds, truth, weights),
        *grid.members_moments(forecast, weights),
        tuple(grid.profile(mean, axis, weights) for axis in questions.walls),
        _outcomes(forecast, truth, questions.field_events, weights),
    )


@partial(jax.jit, static_argnames="events")
def measure_quantities(
    values: Float[Array, "member frame quantity"], truth: Float[Array, "frame quantity"], events: tuple[Event, ...]
) -> QuantityMeasures:
    return QuantityMeasures(
        jnp.moveaxis(values, 0, -1),
        fair_crps(values, truth),
        jnp.stack(central_interval(values, LEVEL), axis=-1),
        _outcomes(values[:, :, None], truth[:, None], events, None),
    )


def _spectrum(forecast: Chunk, weights: Weights, questions: Questions) -> Float[Array, "frame channel bin"]:
    """Weights only mark solid cells here, and filling those takes half as long again."""
    return amplitude_spectrum(forecast, weights if questions.has_solid else None)


def _outcomes(forecast: Chunk, truth: Frames, events: tuple[Event, ...], weights: Weights) -> Outcomes | None:
    if not events:
        return None
    places, values = (
        np.array([event.place for event in events]),
        np.array([event.value for event in events], np.float32),
    )
    return count_outcomes(forecast[..., places], truth[..., places], values, weights)
