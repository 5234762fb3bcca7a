"""Rolling models out over whole trajectories and scoring them, chunk by chunk, on the device."""

import dataclasses
import logging
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Key

from jaxretro._util.devices import local_devices
from jaxretro._util.errors import MOST_MEMBERS, InputError, by, listing
from jaxretro._util.memory import Fit
from jaxretro._util.progress import progress_bar
from jaxretro.core.simulator import Simulator
from jaxretro.core.spans import Spans
from jaxretro.core.trajectory import Trajectory
from jaxretro.data.dataset import Dataset, find_splits, open_data
from jaxretro.evaluation import forecasters
from jaxretro.evaluation.film import Film, shoot
from jaxretro.evaluation.forecasters import Forecaster, Team
from jaxretro.evaluation.measures import (
    ForecastMeasures,
    TruthMeasures,
    draw_tie_breaks,
    measure_forecast,
    measure_truth,
)
from jaxretro.evaluation.plan import EvaluationPlan, make_plan
from jaxretro.evaluation.regimes import NO_REGIME, find_regimes
from jaxretro.evaluation.results import FREE_BASELINES, Evaluation
from jaxretro.evaluation.resuming import Kept, identify
from jaxretro.evaluation.sizing import fit_evaluation
from jaxretro.evaluation.tally import Tally
from jaxretro.evaluation.verdict import describe_blow_ups
from jaxretro.forecast.programs import place
from jaxretro.scores.bootstrap import RESAMPLES
from jaxretro.scores.conventions import DEFAULT, find_conventions

log = logging.getLogger(__name__)

DEFAULT_PERTURBATION = 0.1


class _Measured(NamedTuple):
    """One chunk of one trajectory. `shots` are for `Film.add`, if it wants this chunk."""

    trajectory: int
    part: range
    measures: tuple[TruthMeasures, dict[str, ForecastMeasures]]
    shots: tuple[Any, dict[str, Any]] | None


class Setup(NamedTuple):
    """`models` are bound to the data, and `perturbed` names the one of that row."""

    models: Mapping[str, Simulator]
    perturbed: str | None
    amplitude: float
    plan: EvaluationPlan
    fit: Fit


def evaluate(
    models: Mapping[str, Simulator],
    data: Sequence[Trajectory],
    *,
    climate: Sequence[Trajectory] | None = None,
    members: int = 16,
    start: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    baseline: str | None = None,
    perturbation: float | None = None,
    conventions: str = DEFAULT,
    regimes: Sequence[str] | None = None,
    devices: Sequence[jax.Device] | None = None,
    memory_gb: float | None = None,
    resume: str | os.PathLike[str] | None = None,
) -> Evaluation:
    """Scores every model and the baselines on the same frames, in physical units.

    Args:
        models: simulators of the same fields, by name.
        data: the test trajectories.
        climate: what climatology and perturbations draw from: by default the train splits of the data's datasets,
            or `data` itself where there are none.
        members: the size of each ensemble.
        start: how many frames are given; by default, as few as all models can start from.
        steps: at most this many frames are scored; by default, all to the end of each trajectory.
        seed: draws the noise, afresh for each trajectory.
        baseline: the row that the verdict compares with; by default, the best deterministic model.
        perturbation: the size of the perturbed row's initial spread, as a share of the climate's standard deviation;
            0.1 by default, and 0 for no such row. It perturbs `baseline`, or else the last deterministic model.
        conventions: `unit_free`, `paper`, `lola` or `the_well`: whose VRMSE and spread-skill ratio.
        regimes: a label for each trajectory. For a Well dataset they come from the names of its files.
        devices: those that share the work; all of this host's by default.
        memory_gb: what it may take on each device; by default, what is free there.
        resume: a folder that keeps each finished trajectory's scores. A later call with the same models, data and
            settings takes them from there.
    """
    if regimes is None:
        regimes = find_regimes([data])[0] if isinstance(data, Dataset) else [NO_REGIME] * len(data)
    data, climate = list(data), training_data(data) if climate is None else climate
    pool = list(data if climate is None else climate)
    if len(regimes) != len(data):
        raise InputError(f"regimes must label each of the {len(data)} trajectories; got {len(regimes)} labels")
    if not isinstance(seed, int | np.integer) or not -(2**63) <= seed < 2**63:
        raise InputError(f"seed must be a whole number of at most 64 bits; got {seed!r}")
    constants = find_conventions(conventions)
    teams = _teams(len(data), devices)
    models, perturbed, amplitude, plan, fit = set_up(
        models, data, pool, members, start, steps, baseline, perturbation, conventions, devices, memory_gb
    )
    log.info("%s", fit)
    frames = Spans(pool, 1)
    kept = None
    if resume is not None:
        settings = {"members": members, "seed": seed, "conventions": conventions, "perturbed": (perturbed, amplitude)}
        kept = Kept(Path(resume), identify(models, data, pool, plan, settings))

    def rows_on(team: Team) -> dict[str, Forecaster]:
        # Placed once, and not for each trajectory.
        sims = {name: place(sim, members if sim.is_probabilistic else 1, team.devices) for name, sim in models.items()}
        rows = {name: forecasters.simulator(sim, plan, members, team) for name, sim in sims.items()}
        rows["persistence"] = forecasters.persistence(plan)
        rows["climatology"] = forecasters.climatology(plan, members, frames)
        if perturbed is not None:
            sim = place(sims[perturbed], members, team.devices)
            rows["perturbed"] = forecasters.perturbed(sim, plan, members, team, frames, amplitude)
        return rows

    rows = [rows_on(Team(team, fit.settings)) for team in teams]
    tally, film = _score(rows, plan, data, seed, conventions, [team[0] for team in teams], kept)
    scores = tally.finish().assign_coords(
        source=("trajectory", [_printable(trajectory.source) for trajectory in data]),
        regime=("trajectory", [_printable(str(regime)) for regime in regimes]),
    )
    scores.attrs = {
        "grid": by(plan.grid),
        "start": plan.start,
        "seed": seed,
        "precision": listing(dict.fromkeys(sim.precision for sim in models.values())),
        "climate": "scored" if climate is None else "training",
        **({} if perturbed is None else {"perturbed_model": perturbed, "perturbation": amplitude}),
        "conventions": conventions,
        **constants._asdict(),
        "resamples": RESAMPLES,
    }
    evaluation = Evaluation(scores, film, baseline)
    for line in describe_blow_ups(evaluation):
        log.warning("%s", line)
    return evaluation


def training_data(data: Sequence[Trajectory]) -> list[Trajectory] | None:
    roots = dict.fromkeys(getattr(trajectory.dataset, "root", None) for trajectory in data)
    if not all(root and "train" in find_splits(root) for root in roots):
        log.warning("The data has no train split, so climatology draws from the frames that are scored")
        return None
    return [trajectory for root in roots if root for trajectory in open_data(root, "train")]


def set_up(
    models: Mapping[str, Simulator],
    data: Sequence[Trajectory],
    climate: Sequence[Trajectory],
    members: int = 16,
    start: int | None = None,
    steps: int | None = None,
    baseline: str | None = None,
    perturbation: float | None = None,
    conventions: str = DEFAULT,
    devices: Sequence[jax.Device] | None = None,
    memory_gb: float | None = None,
) -> Setup:
    """All that `evaluate` checks, plans and compiles before it forecasts."""
    if not data or not climate:
        raise InputError("there are no trajectories to score")
    for name, count in {"members": members, "start": start or 1, "steps": steps or 1}.items():
        if not isinstance(count, int | np.integer):
            raise InputError(f"{name} must be a whole number; got {count!r}")
    if members > MOST_MEMBERS:
        raise InputError(f"members must be at most {MOST_MEMBERS}, since scores compare every pair; got {members}")
    amplitude = DEFAULT_PERTURBATION if perturbation is None else perturbation
    if not 0 <= amplitude < math.inf:
        raise InputError(f"perturbation must be a finite number of at least 0; got {perturbation}")
    perturbed = _model_to_perturb(models, baseline) if amplitude else None
    _check_names(list(models), baseline, has_perturbed=perturbed is not None)
    models = {name: sim.bind(data[0]) for name, sim in models.items()}
    plan, smallest = make_plan(models, data, climate, members, start, steps), _teams(len(data), devices)[-1]
    fit = fit_evaluation(models, perturbed, plan, data, members, conventions, smallest, memory_gb)
    return Setup(models, perturbed, amplitude, dataclasses.replace(plan, chunk=fit.settings["chunk"]), fit)


def _teams(trajectories: int, devices: Sequence[jax.Device] | None) -> list[Sequence[jax.Device]]:
    """Devices share the trajectories, and where there are more devices than those, the members too."""
    devices = devices or local_devices()
    count = min(trajectories, len(devices))
    return [devices[team::count] for team in range(count)]


def _printable(name: str) -> str:
    """A file's name need not be UTF-8, and the report must."""
    return name.encode(errors="backslashreplace").decode()


def _model_to_perturb(models: Mapping[str, Simulator], baseline: str | None) -> str | None:
    """Which is best is known only afterwards. The last is a good guess, since a fine-tuned model follows its base."""
    deterministic = [name for name, sim in models.items() if not sim.is_probabilistic]
    return baseline if baseline in deterministic else next(reversed(deterministic), None)


def _check_names(models: list[str], baseline: str | None, has_perturbed: bool) -> None:
    if not models:
        raise InputError("there are no models to score")
    if taken := [name for name in models if name in FREE_BASELINES]:
        raise InputError(f"a model cannot be named {taken[0]}, like a baseline")
    rows = [*models, *(name for name in FREE_BASELINES if has_perturbed or name != "perturbed")]
    if baseline is not None and baseline not in rows:
        raise InputError(f"there is no row {baseline!r} to be the baseline; the rows are {listing(rows, len(rows))}")
    if models == [baseline]:
        raise InputError(f"{baseline} is the only model, so there is none to compare with it as the baseline")


def _score(
    rows: list[dict[str, Forecaster]],
    plan: EvaluationPlan,
    data: list[Trajectory],
    seed: int,
    conventions: str,
    devices: list[jax.Device],
    kept: Kept | None,
) -> tuple[Tally, Film]:
    """`rows` and `devices` have an entry for each team."""
    teams = len(rows)
    tally, film = Tally(plan, {name: row.members for name, row in rows[0].items()}, conventions), Film(plan)
    remaining = [index for index in range(len(data)) if not (kept and _restore(kept, index, tally, film))]
    if len(remaining) < len(data):
        log.info("Resuming: %d of %d trajectories are scored already", len(data) - len(remaining), len(data))
    # All at the start: reading a key that is made later would wait for the device.
    keys = [jax.random.fold_in(jax.random.key(seed), index) for index in range(len(data))]
    stopped = threading.Event()

    def work(team: int) -> None:
        launched = chain.from_iterable(
            _launch(rows[team], plan, data[index], index, keys[index], conventions, film)
            for index in remaining[team::teams]
        )
        chunks = []
        with jax.default_device(devices[team]):
            for index, part, measures, shots in _one_behind(launched):
                if stopped.is_set():
                    return
                if shots is not None:
                    film.add(part, *jax.device_get(shots))
                chunks.append(jax.device_get(measures))
                forecasters.require_finite(chunks[-1][0].mean, plan.binding.names, data[index].source)
                progress.advance(bar, len(part))
                if part.stop == plan.lengths[index]:
                    tally.add(index, *_joined(chunks, part.stop))
                    chunks.clear()
                    if kept:
                        kept.write(index, {"scores": tally.of(index), "film": film.chunks if index == 0 else None})

    with progress_bar() as progress:
        bar = progress.add_task("scoring frames", total=sum(plan.lengths[index] for index in remaining))
        _run_teams(work, teams, stopped)
    return tally, film


def _restore(kept: Kept, index: int, tally: Tally, film: Film) -> bool:
    if (stored := kept.read(index)) is None:
        return False
    for name, array in tally.of(index).items():
        array[...] = stored["scores"][name]
    if index == 0:
        film.chunks = stored["film"]
    return True


def _launch(
    rows: dict[str, Forecaster],
    plan: EvaluationPlan,
    trajectory: Trajectory,
    index: int,
    key: Key[Array, ""],
    conventions: str,
    film: Film,
) -> Iterator[_Measured]:
    """All rows advance in step, so the truth is read and sent to the device once. Nothing here waits for a result."""
    parts = plan.parts(index)
    forecasts = {name: row.chunks(trajectory[: plan.start], len(parts), key) for name, row in rows.items()}
    for part in parts:
        truth, filming = jnp.asarray(plan.truth(trajectory, part)), index == 0 and film.wants(part)
        tie_breaks = draw_tie_breaks(key, part.start, truth.shape)
        measures, shots = {}, {}
        for name, chunks in forecasts.items():
            chunk = next(chunks)
            measures[name] = measure_forecast(chunk, truth, tie_breaks, conventions)
            if filming:
                shots[name] = shoot(chunk)
        yield _Measured(index, part, (measure_truth(truth), measures), (shoot(truth[None]), shots) if filming else None)


def _one_behind(launched: Iterable[_Measured]) -> Iterator[_Measured]:
    """Each chunk once the next is queued: waiting for it leaves the device busy, yet the queue cannot grow."""
    waiting: list[_Measured] = []
    try:
        for chunk in launched:
            yield from waiting
            waiting = [chunk]
    except (Exception, KeyboardInterrupt):
        yield from waiting  # it may finish a trajectory, whose scores are then kept
        raise
    yield from waiting


def _joined(chunks: list[Any], frames: int) -> Any:
    """Without the frames that filled up the last chunk."""
    return jax.tree.map(lambda *parts: np.concatenate(parts)[:frames], *chunks)


def _run_teams(work: Callable[[int], None], teams: int, stopped: threading.Event) -> None:
    if teams == 1:
        return work(0)  # in this thread, which holds the caller's JAX settings
    with ThreadPoolExecutor(teams) as threads:
        futures = [threads.submit(work, team) for team in range(teams)]
        try:
            wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            stopped.set()  # after an error or Ctrl-C, the other teams need not finish
    for future in futures:
        future.result()
