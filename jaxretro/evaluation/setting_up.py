"""All that an evaluation checks, plans, compiles and chooses before it scores."""

import dataclasses
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxretro._util.devices import local_devices
from jaxretro._util.errors import MOST_MEMBERS, InputError
from jaxretro._util.memory import Fit
from jaxretro._util.settings import parse
from jaxretro.core.simulator import Simulator
from jaxretro.core.spans import Spans
from jaxretro.core.symmetries import Symmetries
from jaxretro.core.trajectory import Trajectory
from jaxretro.evaluation.amplitude import best_amplitude, plan_trials
from jaxretro.evaluation.forecasters import Team
from jaxretro.evaluation.outside import Outside, Source, line_up
from jaxretro.evaluation.plan import EvaluationPlan, frames_taken, make_plan
from jaxretro.evaluation.quantities import Quantities, Quantity
from jaxretro.evaluation.questions import Questions, Thresholds, ask
from jaxretro.evaluation.results import BOTH, PERTURBED
from jaxretro.evaluation.rows import Sampler, check_names, choose_rows, in_order
from jaxretro.evaluation.sizing import fit_evaluation, one_of_each_kind
from jaxretro.forecast.programs import place
from jaxretro.scores.conventions import DEFAULT, find_conventions

log = logging.getLogger(__name__)

UNTUNED_PERTURBATION = 0.1

Sampled = bool | Symmetries | Mapping[str, Any]


class Setup(NamedTuple):
    """`sims` are bound to the data. `rows` names all in their order, and `samplers` those that are rolled out."""

    sims: Mapping[str, Simulator]
    outside: Mapping[str, Outside]
    rows: list[str]
    samplers: Mapping[str, Sampler]
    plan: EvaluationPlan
    quantities: Quantities
    questions: Questions
    teams: list[Team]
    fit: Fit


def set_up(
    models: Mapping[str, Simulator | Source],
    data: Sequence[Trajectory],
    climate: Sequence[Trajectory],
    *,
    members: int = 16,
    start: int | None = None,
    starts: int | None = None,
    steps: int | None = None,
    baseline: str | None = None,
    perturbation: float | None = None,
    symmetries: Sampled | None = None,
    quantities: Mapping[str, Quantity] | None = None,
    thresholds: Thresholds | None = None,
    conventions: str = DEFAULT,
    devices: Sequence[jax.Device] | None = None,
    memory_gb: float | None = None,
    only: str | None = None,
) -> Setup:
    """Takes the arguments of `evaluate`, but chooses no perturbation. With `only`, no other row is rolled out."""
    _check_arguments(models, data, climate, members, {"start": start, "starts": starts, "steps": steps})
    amplitude = UNTUNED_PERTURBATION if perturbation is None else perturbation
    if not 0 <= amplitude < math.inf:
        raise InputError(f"perturbation must be a finite number of at least 0; got {perturbation}")
    sampled = parse(bool | Symmetries | None, symmetries, "symmetries")  # type: ignore[arg-type]
    sims = {name: model.bind(data[0]) for name, model in models.items() if isinstance(model, Simulator)}
    outside = {
        name: line_up(name, model, data, start, *frames_taken(sims.values()))
        for name, model in models.items()
        if not isinstance(model, Simulator)
    }
    plan = make_plan(sims, data, climate, members, start, steps, starts, list(outside.values()))
    plan = dataclasses.replace(plan, by_size=find_conventions(conventions).cell_weights == "size")
    histories = one_of_each_kind(plan, data)
    samplers = choose_rows(sims, histories, members, baseline, amplitude, sampled)
    samplers = {name: row for name, row in samplers.items() if only in (None, name)}
    check_names(models, samplers, baseline)
    tried = next((case for case in plan.cases if data[case.trajectory].has_solid), plan.cases[0])
    example = plan.binding.regrid(data[tried.trajectory][: tried.start + plan.stride])
    functions = Quantities({} if quantities is None else quantities, plan.binding.names, example)
    questions = ask(thresholds, plan.binding.names, functions.names, data)

    shared = _share(len(plan.cases), devices)
    sizes = [members, 1, *(each.members for each in outside.values())]
    fit = fit_evaluation(sims, samplers, sizes, plan, histories, questions, shared[-1], memory_gb)
    plan, teams = dataclasses.replace(plan, chunk=fit.settings["chunk"]), [Team(each, fit.settings) for each in shared]
    return Setup(sims, outside, in_order(models, samplers), samplers, plan, functions, questions, teams, fit)


def with_amplitudes(
    setup: Setup, data: Sequence[Trajectory], validation: Sequence[Trajectory] | None, climate: Spans, seed: int
) -> tuple[Setup, str]:
    """With the perturbed rows' amplitudes chosen, and on what: `validation`, `scored` or `untuned`."""
    if not (rows := {name: row for name, row in setup.samplers.items() if row.perturbation}):
        return setup, "untuned"
    model, members, *_ = next(iter(rows.values()))
    sim, team = setup.sims[model], setup.teams[0]
    given, validation = validation is not None, split_of(data, "valid") if validation is None else list(validation)
    try:
        if not validation:
            raise InputError("there are no validation trajectories")
        trials = plan_trials(setup.plan, sim, validation, members)
    except InputError as error:
        if given:
            raise
        log.warning("The perturbed rows are untuned, at an amplitude of %g: %s", UNTUNED_PERTURBATION, error)
        return setup, "untuned"
    sim = place(sim, members, team.devices)
    for name, row in rows.items():
        if (fitted := sim.calibration) and fitted.perturbation and fitted.symmetries == bool(row.symmetries):
            rows[name] = row._replace(perturbation=fitted.perturbation)
            continue
        rows[name] = row._replace(perturbation=best_amplitude(sim, row, trials, team, validation, climate, seed))
        log.info(
            "%s takes a perturbation of %g, from %d validation forecasts",
            name,
            rows[name].perturbation,
            len(trials.cases),
        )
    scored = {(each.source, each.fingerprint()) for each in data}
    is_scored = any((each.source, each.fingerprint()) in scored for each in validation)
    return setup._replace(samplers={**setup.samplers, **rows}), "scored" if is_scored else "validation"


def choose_perturbation(
    sim: Simulator,
    validation: Sequence[Trajectory],
    *,
    climate: Sequence[Trajectory] | None = None,
    symmetries: Sampled = False,
    members: int = 16,
    start: int | None = None,
    starts: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    devices: Sequence[jax.Device] | None = None,
    memory_gb: float | None = None,
) -> float:
    """The `perturbation=` at which a deterministic simulator's ensemble has the lowest scaled CRPS.

    It tries eight amplitudes from 0.01 to 1 for the cost of one ensemble forecast of each trajectory and start.

    Args:
        sim: a deterministic simulator.
        validation: trajectories that it was not trained on, and will not be tested on.
        climate: what perturbations draw from: by default the train split, or `validation` where there is none.
        symmetries: whether the members sample symmetries too, as in `rollout`.
        members: those of each forecast, which the amplitudes share. The best amplitude does not depend on them.
        start: as for `evaluate`, like the rest.
        starts: forecasts in each trajectory.
        steps: how far the forecasts should be good.
        seed: draws the perturbations.
        devices: those that share the members.
        memory_gb: what it may take on each device.
    """
    if sim.is_probabilistic:
        raise InputError("perturbations are for a deterministic simulator; this one draws its own members")
    data, row = list(validation), BOTH if symmetries else PERTURBED
    pool = (split_of(data, "train") or data) if climate is None else list(climate)
    options: dict[str, Any] = {"members": members, "start": start, "starts": starts, "steps": steps, "only": row}
    setup = set_up({"model": sim}, data, pool, symmetries=symmetries, devices=devices, memory_gb=memory_gb, **options)
    team = setup.teams[-1]
    sim = place(setup.sims["model"], members, team.devices)
    return best_amplitude(sim, setup.samplers[row], setup.plan, team, data, Spans(pool, 1), seed)


def split_of(data: Sequence[Trajectory], name: str) -> list[Trajectory] | None:
    """That split of the data's datasets, if all have one."""
    splits = [origin.split(name) for origin in dict.fromkeys(each.dataset for each in data)]
    return [trajectory for split in splits for trajectory in split or ()] if splits and all(splits) else None


def _check_arguments(
    models: Mapping[str, Any],
    data: Sequence[Trajectory],
    climate: Sequence[Trajectory],
    members: int,
    counts: Mapping[str, int | None],
) -> None:
    if not data or not climate:
        raise InputError("there are no trajectories to score")
    if not models:
        raise InputError("there are no models to score")
    for name, model in models.items():
        if not isinstance(model, Simulator | Source):
            raise InputError(
                f"{name} must be a simulator, an xarray.Dataset or a file's path; got {type(model).__name__}"
            )
    for name, count in {"members": members, **counts}.items():
        if (count is not None or name == "members") and (not isinstance(count, int | np.integer) or count < 1):
            raise InputError(f"{name} must be a whole number of at least 1; got {count!r}")
    if members > MOST_MEMBERS:
        raise InputError(f"members must be at most {MOST_MEMBERS}, since scores compare every pair; got {members}")


def _share(cases: int, devices: Sequence[jax.Device] | None) -> list[Sequence[jax.Device]]:
    """Devices share the cases, and where there are more devices than those, the members too."""
    devices = devices or local_devices()
    count = min(cases, len(devices))
    return [devices[team::count] for team in range(count)]
