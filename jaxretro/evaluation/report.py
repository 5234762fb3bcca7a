"""A report folder: `report.html` to read, `summary.csv` and `scores.nc` to work with."""

import base64
import csv
from pathlib import Path

import jinja2

from jaxretro.errors import InputError
from jaxretro.evaluation import figures
from jaxretro.evaluation.results import METRICS, REFERENCES, Evaluation, Row
from jaxretro.files import staged

FILES = ("summary.csv", "scores.nc", "report.html")
_MOST_PICTURED_FIELDS = 8


def require_writable(folder: Path, overwrite: bool) -> None:
    if folder.is_file():
        raise InputError(f"{folder} is a file, and a report is a folder")
    if not overwrite and any((folder / name).exists() for name in FILES):
        raise InputError(f"{folder} already holds a report; choose another folder, or pass --overwrite")


def write_report(evaluation: Evaluation, folder: Path, title: str = "Evaluation", *, overwrite: bool = False) -> None:
    require_writable(folder, overwrite)
    summary, scores, page = (folder / name for name in FILES)
    with staged(summary) as draft, draft.open("w", newline="", encoding="utf-8") as file:
        rows = [(_as_text(row.model), *row[1:]) for row in evaluation.summary()]
        csv.writer(file).writerows([Row._fields, *rows])
    with staged(scores) as draft:
        evaluation.scores.to_netcdf(draft, engine="h5netcdf")
    with staged(page) as draft:
        draft.write_text(_render(evaluation, title), encoding="utf-8")


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _render(evaluation: Evaluation, title: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxretro", "evaluation"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    summary = {(row.model, row.metric): row for row in evaluation.summary()}
    models = [model for model in evaluation.models if model not in REFERENCES]
    fields = evaluation.scores["field"].values.tolist()
    return environment.get_template("report.html").render(
        title=title,
        evaluation=evaluation,
        summary=summary,
        best=min(models, key=lambda model: summary[model, "crps"].median),
        references=REFERENCES,
        metrics={metric: figures.TITLES[metric] for metric in METRICS},
        fields=fields,
        curves=figures.lead_curves(evaluation),
        pictures={
            name: figures.snapshots(evaluation, index) for index, name in enumerate(fields[:_MOST_PICTURED_FIELDS])
        },
    )
