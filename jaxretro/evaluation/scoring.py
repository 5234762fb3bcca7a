"""Rolling models out over trajectories and scoring them, chunk by chunk, on the device."""

import logging
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Key

from jaxretro._util.errors import InputError
from jaxretro._util.progress import progress_bar
from jaxretro.core.simulator import Simulator
from jaxretro.core.spans import Spans
from jaxretro.core.trajectory import Trajectory
from jaxretro.data.dataset import Dataset
from jaxretro.evaluation import forecasters, measures
from jaxretro.evaluation.copies import find_copies
from jaxretro.evaluation.film import Film, shoot
from jaxretro.evaluation.forecasters import Forecaster, Task, Team
from jaxretro.evaluation.labels import describe_method, label
from jaxretro.evaluation.outside import Source
from jaxretro.evaluation.quantities import Quantity, Surroundings
from jaxretro.evaluation.questions import Thresholds
from jaxretro.evaluation.regimes import NO_REGIME, find_regimes
from jaxretro.evaluation.results import Evaluation
from jaxretro.evaluation.resuming import Kept, identify
from jaxretro.evaluation.setting_up import Sampled, Setup, set_up, split_of, with_amplitudes
from jaxretro.evaluation.tally import Tally
from jaxretro.evaluation.teams import one_behind, run_teams
from jaxretro.evaluation.verdict import describe_blow_ups, describe_copies
from jaxretro.forecast.programs import place
from jaxretro.scores.conventions import DEFAULT

log = logging.getLogger(__name__)


class _Measured(NamedTuple):
    """One chunk of one case. `shots` are for `Film.add`, if it wants this chunk."""

    case: int
    part: range
    measures: tuple[measures.TruthMeasures, dict[str, measures.ForecastMeasures]]
    shots: tuple[Any, dict[str, Any]] | None


def evaluate(
    models: Mapping[str, Simulator | Source],
    data: Sequence[Trajectory],
    *,
    climate: Sequence[Trajectory] | None = None,
    validation: Sequence[Trajectory] | None = None,
    members: int = 16,
    start: int | None = None,
    starts: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    baseline: str | None = None,
    perturbation: float | None = None,
    symmetries: Sampled | None = None,
    quantities: Mapping[str, Quantity] | None = None,
    thresholds: Thresholds | None = None,
    conventions: str = DEFAULT,
    regimes: Sequence[str] | None = None,
    devices: Sequence[jax.Device] | None = None,
    memory_gb: float | None = None,
    resume: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Scores every model and the baselines on the same frames, in physical units.

    Args:
        models: by name, simulators of the same fields; or forecasts of them, as an `xarray.Dataset` or a file's path.
        data: the test trajectories.
        climate: the training trajectories, which climatology and perturbations draw from: by default the train splits
            of the data's datasets, or `data` itself where there are none. Copies of them in `data` are scored apart.
        validation: what the perturbation is chosen on; by default, the valid splits of the data's datasets.
        members: the size of each ensemble that is rolled out.
        start: how many frames the first forecast is given; by default, as few as all models can start from.
        starts: how many forecasts start in each trajectory, evenly spaced; by default 1, or all of a given forecast's.
        steps: at most this many frames are scored of each. By default a lone forecast goes to the trajectory's end,
            and each of several overlaps half the next; six or more in a lone trajectory do not overlap.
        seed: draws the noise, afresh for each forecast.
        baseline: the row that the verdict compares with; by default, the best free ensemble.
        perturbation: the size of the perturbed rows' initial spread, as a share of the climate's standard deviation;
            by default it is chosen on `validation`, and 0 gives no such rows. Like the other free ensembles, they are
            made of `baseline`, or else of the last deterministic model.
        symmetries: by default, free ensembles sample the data's, if it has any. True adds a row in which each
            probabilistic model samples them too; so does a mapping, which says which. False samples none.
        quantities: by name, functions that take a `Frame` and give a number.
        thresholds: by the name of a field or a quantity, one or several values that it may exceed.
        conventions: `unit_free`; or `paper`, `lola` or `the_well`, which weigh cells alike and have their own VRMSE.
        regimes: a label for each trajectory. For a dataset they come from the names of its files.
        devices: those that share the work; all of this host's by default.
        memory_gb: what it may take on each device; by default, what is free there.
        resume: a folder that keeps each finished forecast's scores. A later call with the same models, data and
            settings takes them from there.
    """
    if regimes is None:
        regimes = find_regimes([data])[0] if isinstance(data, Dataset) else [NO_REGIME] * len(data)
    data, train = list(data), split_of(data, "train")
    climate = train if climate is None else list(climate)
    pool = data if climate is None else climate
    if len(regimes) != len(data):
        raise InputError(f"regimes must label each of the {len(data)} trajectories; got {len(regimes)} labels")
    if not isinstance(seed, int | np.integer) or not -(2**63) <= seed < 2**63:
        raise InputError(f"seed must be a whole number of at most 64 bits; got {seed!r}")
    options: dict[str, Any] = {"members": members, "start": start, "starts": starts, "steps": steps}
    options |= {"baseline": baseline, "perturbation": perturbation, "symmetries": symmetries}
    options |= {"quantities": quantities, "thresholds": thresholds, "conventions": conventions}
    setup = set_up(models, data, pool, devices=devices, memory_gb=memory_gb, **options)
    log.info("%s", setup.fit)
    folder = None if resume is None else Kept.claim(Path(resume))
    if climate is None:
        log.warning("The data has no train split, so climatology draws from the frames that are scored")
    originals = find_copies(data, train or climate or (), setup.plan.binding)
    frames, chosen_on = Spans(pool, 1), "given"
    if perturbation is None:
        setup, chosen_on = with_amplitudes(setup, data, validation, frames, seed)
    method = describe_method(setup, data[0], seed, conventions, climate is not None, chosen_on)
    kept = None
    if folder is not None:
        outside = [each.fingerprint() for each in setup.outside.values()]
        settings = {"members": members, "seed": seed, "conventions": conventions, "rows": (setup.rows, setup.samplers)}
        settings |= {"outside": outside, "questions": setup.questions, "quantities": setup.quantities.describe()}
        kept = Kept(folder, identify(setup.sims, data, pool, setup.plan, settings))

    rows = [_rows(setup, team, members, frames) for team in setup.teams]
    tally = Tally(setup, {name: row.members for name, row in rows[0].items()}, data[0], conventions)
    film = _score(rows, setup, data, seed, tally, kept)
    scores = label(tally.finish(), setup, data, regimes, originals).assign_attrs(method)
    evaluation = Evaluation(scores, film, baseline)
    for line in (*describe_copies(evaluation), *describe_blow_ups(evaluation)):
        log.warning("%s", line)
    return evaluation


def _rows(setup: Setup, team: Team, members: int, climate: Spans) -> dict[str, Forecaster]:
    plan, placed = setup.plan, dict(setup.sims)
    rows = {
        "persistence": forecasters.persistence(plan),
        "climatology": forecasters.climatology(plan, members, climate),
    }
    rows |= {name: forecasters.outside(each, plan) for name, each in setup.outside.items()}
    for name, sampler in setup.samplers.items():
        # Placed once, and not for each case; a model's rows share its weights.
        sim = placed[sampler.model] = place(placed[sampler.model], sampler.members, team.devices)
        rows[name] = forecasters.simulator(sim, sampler, plan, team, climate)
    return {name: rows[name] for name in setup.rows}


def _score(
    rows: list[dict[str, Forecaster]], setup: Setup, data: list[Trajectory], seed: int, tally: Tally, kept: Kept | None
) -> Film:
    """`rows` has an entry for each team."""
    plan, teams = setup.plan, len(rows)
    film, cases = Film(plan), plan.cases
    remaining = [index for index in range(len(cases)) if not (kept and _restore(kept, index, tally, film))]
    if len(remaining) < len(cases):
        log.info("Resuming: %d of %d forecasts are scored already", len(cases) - len(remaining), len(cases))
    keys = plan.keys(seed)  # all at the start: reading a key that is made later would wait for the device
    stopped = threading.Event()

    def work(team: int) -> None:
        launched = chain.from_iterable(
            _launch(rows[team], setup, data[cases[index].trajectory], index, keys[index], film)
            for index in remaining[team::teams]
        )
        chunks = []
        with jax.default_device(setup.teams[team].devices[0]):
            for index, part, measured, shots in one_behind(launched):
                if stopped.is_set():
                    return
                if shots is not None:
                    film.add(part, *jax.device_get(shots))
                chunks.append(jax.device_get(measured))
                forecasters.require_finite(chunks[-1][0].mean, plan.binding.names, data[cases[index].trajectory].source)
                progress.advance(bar, len(part))
                if part.stop == cases[index].steps:
                    tally.add(index, *_joined(chunks, part.stop))
                    chunks.clear()
                    if kept:
                        kept.write(index, {"scores": tally.of(index), "film": film.chunks if index == 0 else None})

    with progress_bar() as progress:
        bar = progress.add_task("scoring frames", total=sum(cases[index].steps for index in remaining))
        run_teams(work, teams, stopped)
    return film


def _restore(kept: Kept, index: int, tally: Tally, film: Film) -> bool:
    if (stored := kept.read(index)) is None:
        return False
    for name, array in tally.of(index).items():
        array[...] = stored["scores"][name]
    if index == 0:
        film.chunks = stored["film"]
    return True


def _launch(
    rows: dict[str, Forecaster], setup: Setup, trajectory: Trajectory, index: int, key: Key[Array, ""], film: Film
) -> Iterator[_Measured]:
    """All rows advance in step, so the truth is read and sent to the device once.

    Nothing here waits for a result, but for a quantity that runs on the host.
    """
    plan, quantities, questions = setup.plan, setup.quantities, setup.questions
    case, weights = plan.cases[index], jax.device_put(plan.weights(trajectory))
    task = Task(case, trajectory[: case.start], plan.parts(index), key)
    forecasts = {name: row.parts(task) for name, row in rows.items()}
    around = Surroundings.of(plan.binding.regrid(trajectory)) if quantities.names else None
    for part in task.parts:
        truth, filming = jnp.asarray(plan.truth(trajectory, case.start, part)), index == 0 and film.wants(part)
        tie_breaks = measures.draw_tie_breaks(key, part.start, truth.shape)
        of_truth = measures.measure_truth(truth, weights, questions)
        if around:
            of_truth = of_truth._replace(quantities=quantities(truth[None], around)[0])
        of_rows, shots = {}, {}
        for name, parts in forecasts.items():
            chunk, bounds = next(parts)
            chunk = jax.device_put(chunk, chunk.sharding)  # as a rollout's is, so that one program measures both
            of_rows[name] = measures.measure_forecast(chunk, truth, tie_breaks, weights, bounds, questions)
            if around:
                values = quantities(chunk, around), of_truth.quantities
                scored = measures.measure_quantities(*values, questions.quantity_events)
                of_rows[name] = of_rows[name]._replace(quantities=scored)
            if filming:
                shots[name] = shoot(chunk, weights)
        yield _Measured(index, part, (of_truth, of_rows), (shoot(truth[None], weights), shots) if filming else None)


def _joined(chunks: list[Any], frames: int) -> Any:
    """Without the frames that filled up the last chunk."""
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:frames], *chunks)
