"""From checkpoints and a dataset to a report folder."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxretro.checkpoint import load
from jaxretro.compilation import cache_compilations
from jaxretro.data.well import find_splits, open_preferring, open_well
from jaxretro.errors import InputError
from jaxretro.evaluation.report import require_writable, write_report
from jaxretro.evaluation.results import REFERENCES, Evaluation
from jaxretro.evaluation.scoring import evaluate
from jaxretro.layers.precision import Precision

log = logging.getLogger(__name__)


def run_evaluation(
    checkpoints: Sequence[Path],
    dataset: Path,
    out: Path,
    *,
    split: str | None = None,
    trajectories: int | None = None,
    precision: Precision | None = None,
    limits: Mapping[str, int | None] | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Evaluation:
    """`options` go to `evaluate`."""
    require_writable(out, overwrite)
    data = open_preferring(dataset, split, default="test")
    climate = open_well(dataset, "train") if "train" in find_splits(dataset) else None
    if climate is None:
        log.warning("%s has no train split, so climatology draws from the frames that are scored", dataset)
    models = {name: load(path) for name, path in zip(model_names(checkpoints), checkpoints, strict=True)}
    models = {
        name: sim.with_precision(precision or sim.precision).with_limits(**limits or {}) for name, sim in models.items()
    }
    cache_compilations()
    out.mkdir(parents=True, exist_ok=True)
    evaluation = evaluate(models, data[:trajectories], climate=climate, **options)
    write_report(evaluation, out, f"Evaluation on {data.name}", overwrite=overwrite)
    return evaluation


def model_names(checkpoints: Sequence[Path]) -> list[str]:
    """The folders' names, with as many of their parents as it takes to tell them apart."""
    paths = [Path(os.path.normpath(path.absolute())) for path in checkpoints]
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        names = [Path(*path.parts[-depth:]).as_posix() for path in paths]
        if len({*names, *REFERENCES}) == len(names) + len(REFERENCES):
            return names
    raise InputError("the same checkpoint is given twice")
