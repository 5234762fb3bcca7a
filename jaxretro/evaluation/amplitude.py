"""Choosing how much to perturb a deterministic model's starts, on validation data."""

import dataclasses
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxretro._util.errors import InputError
from jaxretro._util.progress import progress_bar
from jaxretro.core.simulator import Simulator
from jaxretro.core.spans import Spans
from jaxretro.core.trajectory import Trajectory
from jaxretro.evaluation.forecasters import Task, Team, require_finite, roll_out
from jaxretro.evaluation.measures import Chunk, Frames
from jaxretro.evaluation.plan import EvaluationPlan, require_suited
from jaxretro.evaluation.rows import Sampler
from jaxretro.forecast.perturbing import draw_perturbations
from jaxretro.forecast.starts import plan_cases
from jaxretro.scores import metrics
from jaxretro.scores.grid import Weights, grid_moments

AMPLITUDES = 0.01, 0.03, 0.06, 0.1, 0.2, 0.3, 0.5, 1.0
#: Of a row's cost, what choosing its amplitude may take; and the most forecasts that it takes.
_SHARE, _MOST_CASES = 0.25, 32
#: A choice from fewer cells in all its frames is noisy, so a small evaluation spends more to get nearer to these.
_FEWEST_CELLS = 2**17


def plan_trials(plan: EvaluationPlan, sim: Simulator, validation: Sequence[Trajectory], members: int) -> EvaluationPlan:
    """Forecasts of the validation data like the plan's, so that they need no other program, but far fewer."""
    steps, starts = max(plan.lengths), max(map(len, plan.by_trajectory))
    start = plan.start if min(map(len, validation)) >= plan.start + plan.stride else None
    cases = plan_cases(validation, plan.history, plan.stride, start, 1, steps)
    with suppress(InputError):  # there is no room for more
        if starts > 1:
            cases = plan_cases(validation, plan.history, plan.stride, start, starts, steps)
    frames, ensembles = sum(plan.lengths), len(_ladders(range(len(AMPLITUDES)), members))
    budget = max(_SHARE * frames / ensembles, min(_FEWEST_CELLS / math.prod(plan.grid), frames / max(ensembles, 2)))
    count = min(max(int(budget / steps), 1), _MOST_CASES, 2 * len(cases))  # each round may take them all
    chosen = [cases[int((place + 0.5) * len(cases) / count)] for place in range(count)]
    chosen = [case._replace(steps=min(case.steps, math.ceil(budget))) for case in chosen]
    require_suited([sim], plan.binding, validation, chosen, ())
    if (grid := plan.binding.regrid(validation[0]).grid) != plan.grid:
        raise InputError(f"the grids differ: {validation[0].source} has {grid}, and the scored data {plan.grid}")
    return dataclasses.replace(plan, cases=tuple(chosen))


def best_amplitude(
    sim: Simulator,
    sampler: Sampler,
    plan: EvaluationPlan,
    team: Team,
    validation: Sequence[Trajectory],
    climate: Spans,
    seed: int,
) -> float:
    """The one of `AMPLITUDES` with the lowest scaled CRPS on the plan's cases.

    The fair CRPS is unbiased for any number of members. So one ensemble tries all amplitudes at once, each with a few
    members, and the same few perturbations. After half of the cases, the better half of them takes all the members.
    """
    sim, rungs = sim.with_calibration(None), list(range(len(AMPLITUDES)))
    totals = np.zeros((len(AMPLITUDES), len(plan.binding.names)))
    moments: list[np.ndarray] = []

    def ranked() -> list[int]:
        mean, deviation = np.concatenate(moments, axis=1)
        scale = np.asarray(metrics.pooled_deviation(mean, deviation, np))
        scaled = (totals / scale)[:, ~np.isnan(scale)].sum(axis=1)
        return sorted(rungs, key=lambda rung: scaled[rung] if np.isfinite(scaled[rung]) else np.inf)

    indices = range(len(plan.cases))
    with progress_bar() as progress, jax.default_device(team.devices[0]):
        # Each round takes every other case, since neighbours are often of one regime.
        for index in progress.track([*indices[::2], *indices[1::2]], description="choosing the perturbation"):
            if index == 1:
                rungs = ranked()[: len(rungs) // 2]
            case, each = plan.cases[index], _members_each(rungs, sampler.members)
            trajectory, parts = validation[case.trajectory], plan.parts(index)
            task = Task(case, trajectory[: case.start], parts, jax.random.fold_in(jax.random.key(seed), 2**31 + index))
            shapes = np.asarray(draw_perturbations(sim.binding, climate, each, 1.0, task.key))
            for ladder in _ladders(rungs, sampler.members):
                offsets = np.zeros((sampler.members, *shapes.shape[1:]), np.float32)
                offsets[: len(ladder) * each] = np.concatenate([AMPLITUDES[rung] * shapes for rung in ladder])
                for part, chunk in zip(parts, roll_out(sim, sampler, plan, team, task, offsets), strict=True):
                    truth = plan.truth(trajectory, case.start, part)
                    require_finite(truth, plan.binding.names, trajectory.source)
                    scores, *of_truth = jax.device_get(_score(chunk, truth, plan.weights(trajectory), each))
                    totals[ladder] += each * scores[: len(ladder), : len(part)].sum(axis=1, dtype=float)
                    moments.append(np.array(of_truth, float)[:, : len(part)])
    return AMPLITUDES[ranked()[0]]


def _members_each(rungs: Sequence[int], members: int) -> int:
    return max(members // len(rungs), 2)


def _ladders(rungs: Sequence[int], members: int) -> list[list[int]]:
    """The amplitudes that each ensemble tries. One of under 16 members has no room for all."""
    at_once = members // _members_each(rungs, members)
    return [list(rungs[first : first + at_once]) for first in range(0, len(rungs), at_once)]


@partial(jax.jit, static_argnames="each")
def _score(
    chunk: Chunk, truth: Frames, weights: Weights, each: int
) -> tuple[Float[Array, "amplitude frame channel"], Array, Array]:
    groups = jnp.reshape(chunk[: len(chunk) // each * each], (-1, each, *truth.shape))
    scores = jax.lax.map(lambda members: metrics.crps(members, truth, channels=True, weights=weights), groups)
    return scores, *grid_moments(truth, weights)
