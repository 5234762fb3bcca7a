"""An evaluation's aggregates as CSV files."""

import csv
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import get_args

import numpy as np

from jaxretro._util.files import staged
from jaxretro.evaluation.results import ALL_METRICS, METRICS, Breakdown, Evaluation, Row
from jaxretro.scores.bootstrap import Interval

Line = Sequence[object]

_GAINS = "baseline", "improvement", "improvement_low", "improvement_high"
#: Means over trajectories: the variables in each table, and what they go by besides the lead.
_MEANS = {
    "coverage.csv": (("coverage", "width"), "field"),
    "thresholds.csv": (("brier", "plain_brier"), "event"),
    "quantities.csv": (("quantity_crps", "quantity_mean", "true_quantity"), "quantity"),
}
TABLES = ("summary.csv", "overall.csv", "copies.csv", *(f"by_{by}.csv" for by in get_args(Breakdown)), *_MEANS)


def write_tables(evaluation: Evaluation, folder: Path) -> None:
    _write(folder / "summary.csv", Row._fields, evaluation.summary())
    _write(folder / "overall.csv", (*Row._fields, *_GAINS, "blow_ups"), _overall(evaluation))
    if evaluation.copies:
        _write(folder / "copies.csv", (*Row._fields, *_GAINS, "blow_ups"), _overall(evaluation.copies))
    for file, (names, by) in _MEANS.items():
        if names[0] in evaluation.scores:
            _write(folder / file, ("model", "metric", by, "lead", "mean", "low", "high"), _means(evaluation, names, by))
    for by in get_args(Breakdown):
        _write(
            folder / f"by_{by}.csv",
            ("model", "metric", by, *Interval._fields, *_GAINS, "blow_ups"),
            _by(evaluation, by),
        )


def _overall(evaluation: Evaluation) -> Iterator[Line]:
    baseline = evaluation.baseline
    for row in evaluation.summary(ALL_METRICS):
        gain = evaluation.improvement(row.model, baseline, row.metric)
        yield *row, *_gains(row.metric, baseline, gain), evaluation.blow_ups(row.model)


def _by(evaluation: Evaluation, by: Breakdown) -> Iterator[Line]:
    baseline, blow_ups = evaluation.baseline, evaluation.blow_ups_by(by).values
    for metric in METRICS if by == "size" else ALL_METRICS:
        medians, gains = evaluation.medians(metric, by), evaluation.improvements(metric, by)
        for model, *columns in zip(evaluation.models, medians.values, gains.values, blow_ups, strict=True):
            for label, score, change, count in zip(medians[by].values.tolist(), *columns, strict=True):
                if not np.isnan(score[0]):
                    yield model, metric, label, *score, *_gains(metric, baseline, change), count


def _means(evaluation: Evaluation, names: Sequence[str], by: str) -> Iterator[Line]:
    for name in names:
        means = evaluation.means(name, by, "lead")
        labels = product(
            evaluation.models if "model" in means.dims else ["truth"], *(means[x].values.tolist() for x in (by, "lead"))
        )
        for (model, *label), bounds in zip(labels, means.values.reshape(-1, 3).tolist(), strict=True):
            if not np.isnan(bounds[0]):
                yield model, name, *label, *bounds


def _gains(metric: str, baseline: str, gain: Iterable[float]) -> Line:
    """A lower spread-skill ratio is no improvement."""
    return [""] * len(_GAINS) if metric == "ssr" else [baseline, *gain]


def _write(path: Path, header: Line, lines: Iterable[Line]) -> None:
    with staged(path) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *(map(_as_text, line) for line in lines)])


def _as_text(cell: object) -> object:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
