"""A forecaster's other questions about one row: how sure, how far ahead, how likely, and is the physics right?"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xarray as xr

from jaxretro._util.errors import listing
from jaxretro.evaluation.results import Evaluation
from jaxretro.scores.bootstrap import FEWEST_TRAJECTORIES, clearly_not_zero
from jaxretro.scores.metrics import ratio_of

#: Where a spread-skill ratio is near 1, and how far a 90% interval's coverage may be from that.
_CALIBRATED, _COVERAGE_MARGIN = (0.9, 1.1), 0.03
#: A drift counts from this share of the truth's standard deviation, or of a field's variance; and beyond rounding.
_DRIFT, _ROUNDING = 0.1, 1e-3
_WINDOWS = "in the last third of the leads", "over all leads"
_MOST_LINES = 3


class Finding(NamedTuple):
    text: str
    is_flaw: bool = False


def find_all(evaluation: Evaluation, model: str) -> list[Finding]:
    questions = {
        "true_mean": _horizon,
        "true_variance": _drifts,
        "true_quantity": _quantities,
        "brier": _events,
        "coverage": _coverage,
    }
    answers = [
        line for needs, answer in questions.items() if needs in evaluation.scores for line in answer(evaluation, model)
    ]
    return [*_spread(evaluation, model), *answers]


def percent(value: float, sign: str = "") -> str:
    digits = ".1f" if 0.1 <= abs(value) < 1e3 else ".0f" if 1e3 <= abs(value) < 1e6 else ".1g"
    return f"{value + 0:{sign}{digits}}%".replace("inf", "\N{INFINITY}")  # + 0 turns -0.0 into 0.0


def _spread(evaluation: Evaluation, model: str) -> Iterator[Finding]:
    def meaning(ratio: float) -> str:
        return "overconfident" if ratio < _CALIBRATED[0] else "too dispersed" if ratio > _CALIBRATED[1] else ""

    ratio, low, high = evaluation.median(model, "ssr")
    if not math.isfinite(ratio):
        return
    text, flaw = f"The ensemble's spread-skill ratio is {ratio:#.3g}", meaning(ratio)
    # A mean of each frame's ratio is too high where a frame has few degrees of freedom. Pooled errors are not.
    if (
        "spread" in evaluation.scores
        and (pooled := float(_pooled_ratios(evaluation, model).mean())) < ratio
        and meaning(pooled) != flaw
    ):
        text, flaw = f"{text}, and {pooled:#.3g} with the errors of all forecasts pooled", meaning(pooled)
        low, high = low * pooled / ratio, high * pooled / ratio
    doubt = ", though not clearly" * (low <= 1 <= high or evaluation.count < FEWEST_TRAJECTORIES)
    if not flaw and (fields := _miscalibrated_fields(evaluation, model)):
        yield Finding(f"{text} over all fields, but {listing(fields, _MOST_LINES)}.", is_flaw=True)
    else:
        yield Finding(f"{text}: {flaw}{doubt}." if flaw else f"{text}: near 1, as it should be.")


def _miscalibrated_fields(evaluation: Evaluation, model: str) -> list[str]:
    """One field's excess of spread may make up for another's lack."""
    if "spread" not in evaluation.scores or evaluation.scores.sizes["field"] == 1:
        return []
    ratios, bounds = _pooled_ratios(evaluation, model), evaluation.medians("ssr", "field").sel(model=model)
    return [
        f"{ratio:#.3g} for {field} ({'overconfident' if ratio < 1 else 'too dispersed'})"
        for field, ratio, (_, low, high) in zip(ratios["field"].values, ratios.values, bounds.values, strict=True)
        if (ratio < _CALIBRATED[0] and high < 1) or (ratio > _CALIBRATED[1] and low > 1)
    ]


def _pooled_ratios(evaluation: Evaluation, model: str) -> xr.DataArray:
    own = evaluation.unseen[["spread", "rmse", "blown_up"]].sel(model=model)
    squares = own[["spread", "rmse"]].astype(float).where(~own["blown_up"]) ** 2
    pooled = squares.mean([axis for axis in squares.dims if axis != "field"]) ** 0.5
    ratios = ratio_of(pooled["spread"], pooled["rmse"], evaluation.members(model))
    return ratios.where(evaluation.scores["field_scale"].notnull())


def _coverage(evaluation: Evaluation, model: str) -> Iterator[Finding]:
    level = evaluation.scores.attrs["level"]
    share, low, high = evaluation.means("coverage").sel(model=model).values.tolist()
    if math.isnan(share):
        return
    kind = "conformal " * bool(evaluation.scores["calibrated"].sel(model=model))
    text = f"Its {kind}{level:.0%} intervals cover {share:.0%} of the truth"
    if evaluation.count >= FEWEST_TRAJECTORIES:
        text += f" (95% interval: {max(low, 0):.0%} to {min(high, 1):.0%})"
    if abs(share - level) > _COVERAGE_MARGIN and not low <= level <= high:
        yield Finding(f"{text}: they are too {'narrow' if share < level else 'wide'}.", is_flaw=True)
        return
    # One field's or one lead's excess may make up for another's lack.
    for by in ("field", "lead"):
        shares = evaluation.samples["coverage"].sel(model=model).mean("lead" if by == "field" else "field")
        worst = shares.isel({by: int(abs(shares.mean("trajectory") - level).fillna(0).values.argmax())}).dropna(
            "trajectory"
        )
        if abs(worst.mean() - level) > 2 * _COVERAGE_MARGIN and clearly_not_zero(
            worst.values - level, shares.sizes[by]
        ):
            where = f"{'of' if by == 'field' else 'at lead'} {worst[by].item()}"
            yield Finding(f"{text}, but {worst.mean().item():.0%} {where}.", is_flaw=True)
            return
    yield Finding(f"{text}.")


def _horizon(evaluation: Evaluation, model: str) -> Iterator[Finding]:
    (lead, low, high), leads = evaluation.horizon(model), evaluation.scores["lead"].values
    if math.isinf(lead):
        yield Finding(f"It still has skill over climatology at the last lead, {leads[-1]}.")
    elif lead == leads[0]:
        yield Finding("It has no skill over climatology, even at the first lead.", is_flaw=True)
    else:
        interval, notes = evaluation.scores.attrs.get("interval"), []
        if interval:
            notes.append(f"a time of {lead * interval:.3g}")
        if evaluation.count >= FEWEST_TRAJECTORIES:
            notes.append(f"95% interval: {low:.0f} to {f'beyond {leads[-1]}' if math.isinf(high) else f'{high:.0f}'}")
        yield Finding(f"Its skill over climatology ends at lead {lead:.0f}{f' ({listing(notes)})' * bool(notes)}.")


def _events(evaluation: Evaluation, model: str) -> Iterator[Finding]:
    scores, parts, flawed = evaluation.samples["brier"].mean("lead"), [], False
    for event in scores["event"].values.tolist():
        own, free = (scores.sel(model=row, event=event).values for row in (model, "climatology"))
        if not (hits := evaluation.samples["event_hits"].sel(model=model, event=event).sum()) or not free.any():
            parts.append(f"{own.mean():.3g} for {event}, which {'climatology knows' if hits else 'never happens'}")
            continue
        gain = 100 * (1 - own.mean() / free.mean())
        parts.append(
            f"{own.mean():.3g} for {event}, {percent(abs(gain))} {'below' if gain > 0 else 'above'} climatology's"
        )
        flawed |= gain < 0 and clearly_not_zero(own - free)
    more = "; and more below" * (len(parts) > _MOST_LINES)
    yield Finding(f"Its Brier score is {'; '.join(parts[:_MOST_LINES])}{more}.", flawed)


def _means(evaluation: Evaluation, model: str, name: str, true_name: str) -> tuple[xr.DataArray, xr.DataArray]:
    """The forecast's and the truth's mean over each `window` of each sample's leads, where it does not blow up."""
    samples = evaluation.samples
    own, truth = samples[name].sel(model=model, drop=True).astype(float), samples[true_name].astype(float)
    reached = samples["true_mean"].notnull().any("field")
    late = 3 * reached.cumsum("lead") > 2 * reached.sum("lead")
    taken = xr.concat([late, reached], "window").assign_coords(window=list(_WINDOWS)) & np.isfinite(own + truth)
    taken &= ~samples["blown_up"].sel(model=model, drop=True).any("field")
    return own.where(taken).mean("lead"), truth.where(taken).mean("lead")


def _drift(errors: xr.DataArray, least: float, tests: int) -> str | None:
    """The first window in which the mean error is above `least`, and more than chance."""
    for window, each in zip(_WINDOWS, errors.transpose("window", "trajectory").values, strict=True):
        known = each[~np.isnan(each)]
        if clearly_not_zero(known, tests * len(_WINDOWS)) and abs(known.mean()) > least:
            return window
    return None


def _drifts(evaluation: Evaluation, model: str) -> Iterator[Finding]:
    scale, drifts = evaluation.scores["field_scale"].astype(float), []
    (mean, true_mean), (variance, true_variance) = (
        _means(evaluation, model, x, f"true_{x}") for x in ("mean", "variance")
    )
    # A field that comes to rest has no variance of its own to measure a change by.
    floor = np.maximum(true_variance.mean("trajectory"), _ROUNDING * scale**2)
    changes = {"mean": (mean - true_mean) / scale, "variance": (variance - true_variance) / floor}
    for kind, change in changes.items():
        for field in scale["field"].values.tolist():
            if window := _drift(change.sel(field=field), _DRIFT, 2 * len(scale)):
                size = float(change.sel(field=field, window=window).mean())
                amount = f"{abs(size):.2f} standard deviations" if kind == "mean" else f"{abs(size):.0%}"
                drifts.append(
                    (abs(size), f"the {kind} of {field} is {amount} too {'high' if size > 0 else 'low'} {window}")
                )
    if drifts:
        yield Finding(f"It drifts: {listing((text for _, text in sorted(drifts, reverse=True)), _MOST_LINES)}.", True)
    elif evaluation.count >= FEWEST_TRAJECTORIES and not evaluation.blow_ups(model):
        yield Finding("Each field's mean and variance stay with the truth's, as far as the data can tell.")


def _quantities(evaluation: Evaluation, model: str) -> Iterator[Finding]:
    values, truths = _means(evaluation, model, "quantity_mean", "true_quantity")
    names, steady = values["quantity"].values.tolist(), []
    for name in names:
        own, truth = values.sel(quantity=name), truths.sel(quantity=name)
        everywhere = evaluation.unseen["true_quantity"].sel(quantity=name).astype(float)
        least = max(_DRIFT * float(everywhere.std()), _ROUNDING * abs(float(everywhere.mean())))
        window = _drift(own - truth, least, len(names))
        value, true = (float(each.sel(window=window or _WINDOWS[-1]).mean()) for each in (own, truth))
        digits = next((count for count in range(3, 6) if f"{value:.{count}g}" != f"{true:.{count}g}"), 3)
        numbers = f"{value:.{digits}g} for a true {true:.{digits}g}"
        if math.isnan(value):
            yield Finding(f"{name} is not finite in its forecasts, or in the truth.", is_flaw=True)
        elif window:
            yield Finding(f"{name} drifts: it is {numbers} {window}.", is_flaw=True)
        else:
            steady.append(f"{name} is {numbers}")
    if steady:
        sure = "no clear difference" if evaluation.count >= FEWEST_TRAJECTORIES else "too few trajectories to judge"
        yield Finding(f"On average, {listing(steady, _MOST_LINES)}: {sure}.")
