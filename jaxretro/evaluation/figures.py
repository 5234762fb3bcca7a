"""The report's charts, as SVG. The page adds titles and legends, so no name from a user's file is typeset here."""

import io
from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, NamedTuple, ParamSpec

import matplotlib as mpl
import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from jaxretro.evaluation.results import FREE_BASELINES, TRUE_FRAMES, Evaluation
from jaxretro.evaluation.samples import median_over
from jaxretro.scores.bootstrap import FIGURE_LEVEL

P = ParamSpec("P")


class Pen(NamedTuple):
    """`dashes` is a line style that both CSS and Matplotlib know."""

    color: str
    dashes: str = "solid"


TRUTH = Pen("#111111")
# Okabe and Ito's colours, which stay apart with any kind of colour blindness.
_COLORS = "#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00"
_FREE_PENS = {
    "persistence": Pen("#7b848c", "dotted"),
    "climatology": Pen("#7b848c", "dashed"),
    "perturbed": Pen("#7b3294", "dashed"),
    "symmetries": Pen("#8c510a", "dashed"),
    "perturbed+symmetries": Pen("#c51b7d", "dashed"),
}
_STYLE: Any = {
    "font.size": 9,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa2aa",
    "axes.formatter.limits": (-3, 4),
    "axes.formatter.useoffset": False,
    "axes.xmargin": 0.02,
    "svg.fonttype": "none",
    "svg.hashsalt": "jaxretro",
}


def pens(evaluation: Evaluation) -> dict[str, Pen]:
    """The best model takes the first colour, and the baseline the second."""
    ranked = sorted(evaluation.simulators, key=lambda row: (row != evaluation.candidate, row != evaluation.baseline))
    colored = {row: Pen(_COLORS[index % len(_COLORS)]) for index, row in enumerate(ranked)}
    return {row: (colored | _FREE_PENS)[row] for row in evaluation.models}


def leading(evaluation: Evaluation) -> dict[str, Pen]:
    """The few rows that the verdict is about, for charts that all would crowd."""
    rows = evaluation.candidate, evaluation.baseline, evaluation.best(evaluation.free_baselines)
    return {row: pen for row, pen in pens(evaluation).items() if row in rows}


def chart(draw: Callable[Concatenate[Axes, P], None]) -> Callable[P, bytes]:
    """Fixed margins: a layout engine would draw every chart twice."""

    @wraps(draw)
    def drawn(*arguments: P.args, **options: P.kwargs) -> bytes:
        buffer = io.BytesIO()
        with mpl.rc_context(_STYLE):
            figure = Figure(figsize=(3.5, 2.5))
            draw(figure.add_axes((0.15, 0.18, 0.82, 0.75)), *arguments, **options)
            figure.savefig(buffer, format="svg", metadata={"Date": None})
        return buffer.getvalue()

    return drawn


@chart
def by_lead(axes: Axes, evaluation: Evaluation, metric: str, pens: dict[str, Pen]) -> None:
    bands(axes, evaluation.medians(metric, "lead", FIGURE_LEVEL), pens, metric)
    lead_axis(axes)


@chart
def blow_ups_by_lead(axes: Axes, evaluation: Evaluation, pens: dict[str, Pen]) -> None:
    counts = evaluation.blow_ups_by("lead")
    for model, pen in pens.items():
        line(axes, counts.sel(model=model), pen)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    lead_axis(axes)


@chart
def field_by_lead(axes: Axes, evaluation: Evaluation, field: str, pens: dict[str, Pen]) -> None:
    bands(axes, median_over(evaluation.samples["crps"].sel(field=field), FIGURE_LEVEL), pens, "crps")
    lead_axis(axes)


@chart
def by_size(axes: Axes, evaluation: Evaluation, metric: str, pens: dict[str, Pen]) -> None:
    medians = evaluation.medians(metric, "size", FIGURE_LEVEL)
    # A row with one member is a level line, for the ensembles to cross.
    medians = medians.where(medians["members"] > 1, medians.sel(size=1, drop=True))
    bands(axes, medians, pens, metric)
    axes.set(xscale="log", xlabel="members")
    axes.set_xticks(medians["size"].values, medians["size"].values)
    axes.xaxis.set_minor_locator(NullLocator())


@chart
def sizes_by_lead(axes: Axes, evaluation: Evaluation, model: str, pen: Pen) -> None:
    """The VRMSE of one model, darker with more members."""
    curves = evaluation.samples["vrmse_by_size"].sel(model=model).median("trajectory").dropna("size", how="all")
    for shade, curve in zip(np.linspace(0.25, 1, len(curves)), curves, strict=True):
        line(axes, curve, pen, alpha=shade, label=str(curve["size"].item()))
    axes.legend(title="members", frameon=False, fontsize=8, title_fontsize=8, loc="lower right", labelspacing=0.2)
    axes.set_ylim(bottom=0)
    lead_axis(axes)


@chart
def spectrum(axes: Axes, evaluation: Evaluation, field: str, pens: dict[str, Pen]) -> None:
    scores = evaluation.samples.sel(field=field)
    truth, forecasts = (scores[name].median("trajectory") for name in ("true_spectrum", "spectrum"))
    line(axes, truth.where(truth > 0), TRUTH, linewidth=2.4)
    for model, pen in pens.items():
        if model not in TRUE_FRAMES:
            line(axes, forecasts.sel(model=model).where(lambda power: power > 0), pen)
    axes.set_xlabel("wavenumber (cycles per cell)")
    if (truth > 0).any():
        axes.set(xscale="log", yscale="log")
        # Plain labels: typesetting powers of ten would take most of the chart's time.
        for axis, ticks in [
            (axes.xaxis, LogLocator(subs=(1, 2, 5) if len(truth) < 60 else (1,))),
            (axes.yaxis, LogLocator(numticks=6)),
        ]:
            axis.set(major_locator=ticks, major_formatter="{x:g}", minor_locator=NullLocator())


@chart
def rank_histogram(axes: Axes, evaluation: Evaluation, field: str, pens: dict[str, Pen]) -> None:
    counts = evaluation.samples["rank_histogram"].sel(field=field).sum("trajectory")
    axes.axhline(1, color="0.8", linewidth=1)
    for model, (color, dashes) in pens.items():
        if (ranks := counts.sel(model=model).values[: evaluation.members(model) + 1]).any():
            edges = np.linspace(0, 1, len(ranks) + 1)
            axes.stairs(ranks / ranks.mean(), edges, baseline=None, color=color, linestyle=dashes, linewidth=1.5)
    axes.set(xlabel="share of members below the truth", ylim=(0, max(axes.get_ylim()[1], 2)))


def bands(axes: Axes, medians: xr.DataArray, pens: dict[str, Pen], metric: str) -> None:
    """Takes `(model, x, bound)`."""
    medians = medians.where(np.isfinite(medians))
    for model, pen in pens.items():
        own = medians.sel(model=model)
        # An ensemble of another size has no scores at some of them.
        median, low, high = (own.dropna("size", how="all") if "size" in own.dims else own).transpose("bound", ...)
        line(axes, median, pen)
        axes.fill_between(median[median.dims[0]], low, high, color=pen.color, alpha=0.15, linewidth=0)
    # A row on its way to infinity must not flatten the others.
    peaks = medians.max(medians.dims[1:]).to_series()
    limit = 5 * np.fmax(peaks[list(TRUE_FRAMES)].max(), peaks.drop([*FREE_BASELINES], errors="ignore").min())
    top = min(axes.get_ylim()[1], limit) if limit > 0 else axes.get_ylim()[1]
    if metric == "ssr":
        axes.axhline(1, color="0.8", linewidth=1, zorder=0)
        top = max(top, 1.1)
    axes.set_ylim(0, top)


def line(axes: Axes, curve: xr.DataArray, pen: Pen, **style: Any) -> None:
    style = {"marker": "o" if curve.size == 1 else "", "markersize": 3, "linewidth": 1.5} | style
    axes.plot(curve[curve.dims[0]].values, curve.values, color=pen.color, linestyle=pen.dashes, **style)


def lead_axis(axes: Axes) -> None:
    axes.set_xlabel("lead (frames of the data)")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
