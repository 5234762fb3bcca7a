"""The report's charts of intervals, thresholds and physical quantities."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from jaxretro.evaluation.figures import TRUTH, Pen, bands, chart, lead_axis, line
from jaxretro.evaluation.results import Evaluation
from jaxretro.evaluation.samples import mean_over
from jaxretro.scores.bootstrap import FIGURE_LEVEL

_MOST_MEMBERS = 16
_MOST_BINS = 9


@chart
def coverage(axes: Axes, evaluation: Evaluation, pens: dict[str, Pen]) -> None:
    shares = evaluation.means("coverage", "lead", level=FIGURE_LEVEL)
    bands(axes, shares, pens, "coverage")
    axes.axhline(evaluation.scores.attrs["level"], color="0.5", linewidth=1, zorder=0)
    axes.set_ylim(float(np.fmin(shares.sel(model=list(pens), bound="mean").min() - 0.05, 0.6).clip(0)), 1.01)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    lead_axis(axes)


@chart
def width(axes: Axes, evaluation: Evaluation, pens: dict[str, Pen]) -> None:
    scaled = (evaluation.samples["width"] / evaluation.scores["field_scale"]).mean("field")
    bands(axes, mean_over(scaled, FIGURE_LEVEL), pens, "width")
    lead_axis(axes)


@chart
def mean_by_lead(axes: Axes, evaluation: Evaluation, name: str, by: str, label: str, pens: dict[str, Pen]) -> None:
    """Of a score, such as the Brier score of one event."""
    bands(axes, evaluation.means(name, by, "lead", level=FIGURE_LEVEL).sel({by: label}), pens, name)
    lead_axis(axes)


@chart
def reliability(axes: Axes, evaluation: Evaluation, event: str, pens: dict[str, Pen]) -> None:
    """A point's area grows with its cells. The pale band is the candidate's curve, were it perfect."""
    axes.plot([0, 1], [0, 1], color="0.8", linewidth=1)
    for model, pen in pens.items():
        table = evaluation.reliability(model, event).fillna(0)
        bins, count = np.rint(table["probability"].values * (_MOST_BINS - 1)).astype(int), table["count"].values
        columns = 1, *(table[name].values for name in ("probability", "frequency", "expected"))
        sums = np.array([np.bincount(bins, count * column) for column in columns], float)
        total = sums[0, sums[0] > 0]
        said, seen, expected = sums[1:, sums[0] > 0] / total
        if model == evaluation.candidate:
            axes.plot(said, expected, color=pen.color, alpha=0.2, linewidth=6)
        axes.plot(said, seen, color=pen.color, linestyle=pen.dashes, linewidth=1.5)
        axes.scatter(said, seen, 4 + 60 * np.sqrt(total / total.sum()), color=pen.color, clip_on=False)
    axes.set(xlabel="forecast probability", ylabel="frequency", xlim=(0, 1), ylim=(0, 1))


@chart
def plume(axes: Axes, evaluation: Evaluation, quantity: str, model: str, pen: Pen) -> None:
    """One row's first forecast: its members, its interval, and the truth."""
    first = evaluation.unseen.isel(trajectory=0, start=0, missing_dims="ignore").sel(model=model, quantity=quantity)
    members, low, high = (_finite(first[f"quantity_{name}"]) for name in ("members", "low", "high"))
    axes.fill_between(first["lead"], low, high, color=pen.color, alpha=0.15, linewidth=0)
    for member in members.transpose("member", ...)[: min(evaluation.members(model), _MOST_MEMBERS)]:
        line(axes, member, Pen(pen.color), linewidth=0.6, alpha=0.6)
    _beside_truth(axes, first["true_quantity"], evaluation.unseen["true_quantity"].sel(quantity=quantity))
    lead_axis(axes)


@chart
def statistic(axes: Axes, evaluation: Evaluation, name: str, by: str, label: str, pens: dict[str, Pen]) -> None:
    """The mean over all forecasts of a field's mean, variance or profile, or of a quantity, beside the truth's."""
    own, truth = (
        evaluation.samples[x].sel({by: label}) for x in (name, f"true_{name}".replace("quantity_mean", "quantity"))
    )
    for model, pen in pens.items():
        line(axes, _finite(own.sel(model=model).mean("trajectory")), pen)
    _beside_truth(
        axes,
        truth.mean("trajectory"),
        truth,
        least=float(evaluation.scores["field_scale"].sel(field=label)) if name == "mean" else 0,
    )
    if "lead" in truth.dims:
        lead_axis(axes)
    else:
        axes.set_xlabel("position")


def _beside_truth(axes: Axes, curve: xr.DataArray, everywhere: xr.DataArray, least: float = 0) -> None:
    """A row that runs away must not flatten the truth, nor a conserved mean's rounding fill the chart."""
    line(axes, _finite(curve), TRUTH, linewidth=2)
    low, high = float(_finite(everywhere).min()), float(_finite(everywhere).max())
    bottom, top = axes.get_ylim()
    if (reach := 3 * np.nanmax([high - low, abs(low), abs(high), least, 0])) > 0:
        margin = np.nanmax([least / 5 - (top - bottom), 0]) / 2
        axes.set_ylim(np.fmax(bottom - margin, low - reach), np.fmin(top + margin, high + reach))


def _finite(values: xr.DataArray) -> xr.DataArray:
    return values.where(np.isfinite(values))
