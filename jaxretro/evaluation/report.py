"""A report folder: `report.html` to read, and tables and `scores.nc` to work with."""

import base64
import json
import math
import os
import re
from pathlib import Path

import jinja2
import numpy as np

from jaxretro._util.errors import InputError
from jaxretro._util.files import claim, staged
from jaxretro.evaluation import figures, physics_figures
from jaxretro.evaluation.findings import percent
from jaxretro.evaluation.pictures import draw_field
from jaxretro.evaluation.results import Evaluation
from jaxretro.evaluation.tables import TABLES, write_tables
from jaxretro.evaluation.verdict import judge, reach_verdict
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
_OTHER_FILES = ("scores.nc", "method.json", "report.html")


def require_writable(folder: Path, overwrite: bool) -> list[Path]:
    return claim(folder, overwrite, "a report", _earlier_report)


def _earlier_report(folder: Path) -> list[Path]:
    """The folder may hold other files, but none under a report's names."""
    if folder.is_file():
        raise InputError(f"{folder} is a file, and a report is a folder")
    earlier = [folder / name for name in (*TABLES, *_OTHER_FILES) if os.path.lexists(folder / name)]
    is_report = _is_our_table(folder / "summary.csv")
    if others := [file for file in earlier if not is_report or (file.name in TABLES and not _is_our_table(file))]:
        raise InputError(f"{others[0]} is no part of a report, which would replace it; choose another folder")
    return earlier


def _is_our_table(path: Path) -> bool:
    return path.is_file() and re.match(rb"model,metric,(\w+,)*(median|mean),low,high", path.read_bytes()) is not None


def write_report(evaluation: Evaluation, folder: Path, title: str = "Evaluation", *, overwrite: bool = False) -> None:
    with staged(folder, require_writable(folder, overwrite)) as draft:
        draft.mkdir()
        # By way of memory, since HDF5 would crash on a full disk.
        (draft / "scores.nc").write_bytes(evaluation.scores.to_netcdf(engine="h5netcdf"))
        (draft / "method.json").write_text(
            json.dumps(evaluation.scores.attrs, indent=2, default=np.generic.item) + "\n"
        )
        write_tables(evaluation, draft)
        (draft / "report.html").write_text(_render(evaluation, title), encoding="utf-8")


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
        physics=physics_figures,
        zip=zip,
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
