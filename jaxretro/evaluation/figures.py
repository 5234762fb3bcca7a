"""The report's pictures, as PNG."""

import io
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from jaxretro.evaluation.results import METRICS, Evaluation

TITLES = {"crps": "Fair CRPS", "vrmse": "VRMSE", "ssr": "Spread-skill ratio"}

# Names come from users' files, and a dollar sign in one is not mathematics.
_STYLE: Any = {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
_REFERENCE_LINES = {"persistence": ":", "climatology": "--"}


@mpl.rc_context(_STYLE)
def lead_curves(evaluation: Evaluation) -> bytes:
    """Each score against lead time: the mean over fields, then the median over trajectories."""
    figure = Figure(figsize=(11, 3.4), layout="constrained")
    lines = {}
    for axes, metric in zip(figure.subplots(1, len(METRICS)), METRICS, strict=True):
        curves = evaluation.scores[metric].mean("field")
        for index, model in enumerate(evaluation.models):
            if metric != "ssr" or evaluation.members(model) > 1:
                style = (
                    {"color": "0.45", "ls": _REFERENCE_LINES[model]}
                    if model in _REFERENCE_LINES
                    else {"color": f"C{index}"}
                )
                curve = curves.sel(model=model).median("trajectory")
                [lines[model]] = axes.plot(curve["lead"], curve, marker=".", markersize=3, **style)
        if metric == "ssr":
            axes.axhline(1, color="0.8", zorder=0)
        axes.set(title=TITLES[metric], xlabel="lead (frames of the data)", ylim=(0, None))
        axes.locator_params("x", integer=True)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=min(len(lines), 6), frameon=False)
    return _png(figure)


@mpl.rc_context(_STYLE)
def snapshots(evaluation: Evaluation, channel: int) -> bytes:
    """One field of the truth and each forecast, a row each, on the truth's colour scale. 3D shows its middle slice."""
    views = {
        label: {lead: _plane(frame[..., channel]) for lead, frame in frames.items()}
        for label, frames in evaluation.snapshots.items()
    }
    truth = np.stack(list(views["Truth"].values()))
    low, high = np.percentile(truth, [0.5, 99.5])
    signed = low < 0 < high
    low, high = (-max(-low, high), max(-low, high)) if signed else (low, high)
    aspect = np.clip(truth.shape[2] / truth.shape[1], 0.3, 2) if truth.ndim == 3 else 0.6
    width = min(1.7 / min(aspect, 1), 10 / len(truth))
    figure = Figure(
        figsize=(width * len(truth) + 1.4, max(width * aspect, 0.9) * len(views) + 0.4), layout="constrained"
    )
    grid = figure.subplots(len(views), len(truth), squeeze=False, sharey=truth.ndim == 2)
    for row, (label, frames) in zip(grid, views.items(), strict=True):
        row[0].set_ylabel(label, rotation=0, ha="right", va="center")
        for axes, frame in zip(row, frames.values(), strict=True):
            if frame.ndim == 1:
                axes.plot(frame)
                continue
            image = axes.imshow(frame.T, origin="lower", vmin=low, vmax=high, cmap="RdBu_r" if signed else "viridis")
            axes.set(xticks=[], yticks=[], frame_on=False)
    for axes, lead in zip(grid[0], views["Truth"], strict=True):
        axes.set_title(f"lead {lead}")
    if truth.ndim == 3:
        figure.colorbar(image, ax=grid, shrink=0.5)
    return _png(figure)


def _plane(field: np.ndarray) -> np.ndarray:
    return field[..., field.shape[-1] // 2] if field.ndim == 3 else field


def _png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=110)
    return buffer.getvalue()
