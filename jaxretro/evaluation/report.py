"""A report folder: `report.html` to read, and tables and `scores.nc` to work with."""

import base64
import json
import math
from pathlib import Path

import jinja2
import numpy as np

from jaxretro.errors import InputError
from jaxretro.evaluation import figures
from jaxretro.evaluation.pictures import draw_field
from jaxretro.evaluation.results import Evaluation
from jaxretro.evaluation.tables import write_tables
from jaxretro.evaluation.verdict import judge, percent, reach_verdict
from jaxretro.files import staged
from jaxretro.scores.bootstrap import FEWEST_TRAJECTORIES, Interval

TITLES = {
    "crps": "CRPS",
    "vrmse": "VRMSE",
    "ssr": "Spread / skill",
    "scaled_crps": "Scaled CRPS",
    "energy": "Energy score",
    "spectral_error": "Spectral error",
}
_STILLS = 5


def require_writable(folder: Path, overwrite: bool) -> None:
    if folder.is_file():
        raise InputError(f"{folder} is a file, and a report is a folder")
    if not overwrite and any((folder / name).exists() for name in ("summary.csv", "scores.nc", "report.html")):
        raise InputError(f"{folder} already holds a report; choose another folder, or pass --overwrite")


def write_report(evaluation: Evaluation, folder: Path, title: str = "Evaluation", *, overwrite: bool = False) -> None:
    require_writable(folder, overwrite)
    (folder / "report.html").unlink(missing_ok=True)  # or a failure would leave it beside newer tables
    with staged(folder / "scores.nc") as draft:  # first, since the scores took long
        evaluation.scores.to_netcdf(draft, engine="h5netcdf")
    with staged(folder / "method.json") as draft:
        draft.write_text(json.dumps(evaluation.scores.attrs, indent=2, default=np.generic.item) + "\n")
    write_tables(evaluation, folder)
    with staged(folder / "report.html") as draft:
        draft.write_text(_render(evaluation, title), encoding="utf-8")


def _render(evaluation: Evaluation, title: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxretro", "evaluation"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        base64=lambda data: base64.b64encode(data).decode(),
        interval=lambda bounds: Interval(*bounds.tolist()),
        number=_number,
        percent=percent,
    )
    environment.tests["nan"] = math.isnan
    film, shown = evaluation.film, [evaluation.baseline, evaluation.candidate]
    return environment.get_template("report.html").render(
        title=title,
        evaluation=evaluation,
        verdict=reach_verdict(evaluation),
        judge=judge,
        fewest=FEWEST_TRAJECTORIES,
        titles=TITLES,
        figures=figures,
        pens=figures.pens(evaluation),
        pictures={field: draw_field(film, channel, shown) for channel, field in enumerate(film.fields)},
        stills=_stills(len(film.leads)),
    )


def _stills(frames: int) -> list[int]:
    """Closer together at first, while forecasts still resemble the truth."""
    return sorted({round((frames - 1) * share**1.7) for share in np.linspace(0, 1, _STILLS).tolist()})


def _number(value: float) -> str:
    text = f"{value:.0f}" if 100 <= abs(value) < 1e6 else f"{value:#.3g}"
    return text.replace("inf", "\N{INFINITY}") if value else "0"
