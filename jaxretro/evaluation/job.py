"""From checkpoints and datasets to a report folder."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxretro._util.compilation import cache_compilations
from jaxretro._util.errors import InputError, listing
from jaxretro._util.files import folder_for, remove
from jaxretro._util.memory import Fit
from jaxretro._util.partials import sweep
from jaxretro.checkpoint import load_on_host
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.core.tuning import Precision
from jaxretro.data.dataset import open_preferring
from jaxretro.evaluation.outside import is_forecast_file
from jaxretro.evaluation.regimes import find_regimes
from jaxretro.evaluation.report import require_writable, write_report
from jaxretro.evaluation.results import FREE_BASELINES, Evaluation
from jaxretro.evaluation.scoring import evaluate
from jaxretro.evaluation.setting_up import set_up, split_of

UNFINISHED = "unfinished_scores"


class Inputs(NamedTuple):
    """What `evaluate` takes from files. The weights stay on the host until they are known to fit."""

    models: dict[str, Simulator | Path]
    data: list[Trajectory]
    regimes: list[str]
    baseline: str | None
    title: str


def open_inputs(
    checkpoints: Sequence[Path],
    dataset: Path | Sequence[Path],
    split: str | None = None,
    trajectories: int | None = None,
    baseline: str | None = None,
    precision: Precision | None = None,
    limits: Mapping[str, int | None] | None = None,
) -> Inputs:
    """Several datasets are scored as one, each with its first `trajectories`.

    `baseline` is a row's name, or the path of one of the checkpoints. Those may be forecast files too.
    """
    paths = [dataset] if isinstance(dataset, Path) else list(dataset)
    datasets = [open_preferring(path, split, default="test") for path in paths]
    files = [file.resolve() for dataset in datasets for file in dataset.paths]
    if len(set(files)) < len(files):
        raise InputError("the same data is given twice, which would make the intervals too narrow")
    data = [trajectory for dataset in datasets for trajectory in dataset[:trajectories]]
    regimes = [regime for labels in find_regimes(datasets) for regime in labels[:trajectories]]

    names = model_names(checkpoints)
    if baseline is not None and baseline not in (*names, *FREE_BASELINES):
        by_path = {path.resolve(): name for path, name in zip(checkpoints, names, strict=True)}
        baseline = by_path.get(Path(baseline).resolve(), baseline)

    def load(path: Path) -> Simulator:
        sim = load_on_host(path)
        return sim.with_precision(precision or sim.precision).with_limits(**limits or {})

    models = {
        name: path if is_forecast_file(path) else load(path) for name, path in zip(names, checkpoints, strict=True)
    }
    title = f"Evaluation on {listing(dict.fromkeys(dataset.name for dataset in datasets))}"
    return Inputs(models, data, regimes, baseline, title)


def run_evaluation(inputs: Inputs, out: Path, *, overwrite: bool = False, **options: Any) -> Evaluation:
    """`options` go to `evaluate`. Until the report is there, `out` keeps the scores so far, to resume from."""
    require_writable(out, overwrite)
    cache_compilations()
    models, data, regimes, baseline, title = inputs
    kept = out / UNFINISHED
    with folder_for(kept):
        evaluation = evaluate(models, data, regimes=regimes, baseline=baseline, resume=kept, **options)
    write_report(evaluation, out, title, overwrite=overwrite)
    sweep(kept)
    remove(kept, [file.name for file in kept.glob("*.scores")])
    return evaluation


def estimate_evaluation(inputs: Inputs, **options: Any) -> Fit:
    climate = split_of(inputs.data, "train") or inputs.data
    return set_up(inputs.models, inputs.data, climate, baseline=inputs.baseline, **options).fit


def model_names(checkpoints: Sequence[Path]) -> list[str]:
    """The folders' names and forecast files' stems, with as many of their parents as it takes to tell them apart."""
    paths = [Path(os.path.normpath(path.absolute())) for path in checkpoints]
    stems = [path.with_suffix("") if is_forecast_file(path) else path for path in paths]
    paths = stems if len(set(stems)) == len(stems) else paths
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        names = [Path(*path.parts[-depth:]).as_posix() for path in paths]
        if len({*names, *FREE_BASELINES}) == len(names) + len(FREE_BASELINES):
            return names
    raise InputError("the same checkpoint is given twice")
