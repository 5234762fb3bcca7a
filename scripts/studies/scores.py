"""Each trajectory's scores, kept in the folder of the run that earned them, so that they go when it does."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxretro._util.files import staged
from jaxretro._util.settings import unparse
from jaxretro.evaluation.results import Evaluation
from jaxretro.training.config import TrainConfig
from jaxretro.training.run_folder import read_record
from studies.cells import ScoringConfig

METRICS = ("crps", "vrmse", "ssr", "spectral_error")

#: By metric, and under `blown_up`.
Scores = Mapping[str, Float[np.ndarray, " trajectory"]]


def write_scores(run: Path, split: str, scoring: ScoringConfig, evaluation: Evaluation, rows: list[str]) -> None:
    scores = {row: {metric: evaluation.per_trajectory(row, metric).tolist() for metric in METRICS} for row in rows}
    scores = {row: scores[row] | {"blown_up": evaluation.blown_up(row).tolist()} for row in rows}
    with staged(_path(run, split)) as draft:
        draft.write_text(json.dumps({"scoring": unparse(scoring), "rows": scores}), encoding="utf-8")


def read_scores(run: Path, split: str, scoring: ScoringConfig) -> dict[str, Scores]:
    """By row; none unless the run was scored in this way."""
    stored = json.loads(_path(run, split).read_bytes()) if _path(run, split).is_file() else {}
    if stored.get("scoring") != unparse(scoring):
        return {}
    return {row: {metric: np.array(x) for metric, x in scores.items()} for row, scores in stored["rows"].items()}


class Compute(NamedTuple):
    """A run's network calls, and those of its last step. Steps are whole, so it may fall short of a budget by one."""

    calls: int
    step: int


def read_compute(run: Path) -> Compute | None:
    if not (record := read_record(run)):
        return None
    config = TrainConfig(**{key: record[key] for key in ("steps", "batch", "members", "unroll", "unroll_share")})
    return Compute(config.network_calls(), config.network_calls() - config.network_calls(config.steps - 1))


def _path(run: Path, split: str) -> Path:
    return run / f"scores_{split}.json"
