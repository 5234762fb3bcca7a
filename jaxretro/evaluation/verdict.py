"""The answer to "is it better?", in words that claim no more than the intervals show."""

import math
from typing import Literal, NamedTuple

from jaxretro.evaluation.results import Evaluation
from jaxretro.scores.bootstrap import FEWEST_TRAJECTORIES, Interval

Outcome = Literal["better", "worse", "unclear"]

_ENOUGH_TRAJECTORIES = 20
_CALIBRATED = 0.8, 1.25


class Verdict(NamedTuple):
    """On the best model, which is `better` only if it never blows up, and beats the baseline and the free baselines."""

    outcome: Outcome
    headline: str
    findings: list[str]
    caveats: list[str]


def judge(gain: Interval, trajectories: int) -> Outcome:
    if trajectories < FEWEST_TRAJECTORIES:
        return "unclear"
    return "better" if gain.low > 0 else "worse" if gain.high < 0 else "unclear"


def compare(evaluation: Evaluation, model: str, other: str) -> Outcome:
    """Blow-ups come first. A row that has any is never the better one, whatever its median."""
    count = evaluation.scores.sizes["trajectory"]
    outcome = judge(evaluation.improvement(model, other, evaluation.deciding_metric), count)
    if evaluation.is_less_stable(model, other):
        return "worse"
    if evaluation.is_less_stable(other, model):
        outcome = "better"
    elif outcome == "worse" and evaluation.blow_ups(other) > evaluation.blow_ups(model):
        return "unclear"
    return "unclear" if outcome == "better" and evaluation.blow_ups(model) else outcome


def reach_verdict(evaluation: Evaluation) -> Verdict:
    model, baseline, count = evaluation.candidate, evaluation.baseline, evaluation.scores.sizes["trajectory"]
    free, deciding = evaluation.best(evaluation.free_baselines), evaluation.deciding_metric
    title = "CRPS" if deciding == "crps" else "Scaled CRPS"

    def change(title: str, other: str, metric: str) -> str:
        hidden = ", by medians that hide blow-ups" * bool(evaluation.blow_ups(model) or evaluation.blow_ups(other))
        return f"{title} against {other}{hidden}: {_in_words(evaluation.improvement(model, other, metric), count)}."

    def is_beaten(row: str) -> bool:
        return evaluation.median(free, deciding).median < evaluation.median(row, deciding).median

    outcome, over_free = compare(evaluation, model, baseline), compare(evaluation, model, free)
    findings, caveats = [change(title, baseline, deciding), change("VRMSE", baseline, "vrmse")], []
    headline, lower = _headline(evaluation, outcome, count), f"a lower {title[:-4].lower()}CRPS"
    if free != baseline:
        findings.append(change(title, free, deciding))
        if over_free == "worse":
            headline += f", {'but' if outcome == 'better' else 'and'} the baseline {free} wins"
        elif outcome == "better" and over_free == "unclear":
            headline += f", but not clearly better than the baseline {free}"
    if is_beaten(model):
        doubt = "" if over_free == "worse" else ", though not clearly"
        caveats.append(f"A baseline wins{doubt}: {free} has {lower} than {model}.")
    elif is_beaten(baseline):
        findings.append(f"Even {free} has {lower} than {baseline}.")

    findings += _calibration(evaluation, model)
    overall = "unclear" if outcome == "better" and over_free != "better" else outcome
    return Verdict(
        overall, f"{headline}.", findings, caveats + describe_blow_ups(evaluation) + _doubts(evaluation, count)
    )


def describe_blow_ups(evaluation: Evaluation) -> list[str]:
    return [f"{row} {_blows_up(evaluation, row)}." for row in evaluation.models if evaluation.blow_ups(row)]


def _blows_up(evaluation: Evaluation, row: str) -> str:
    return f"blows up on {evaluation.blow_ups(row)} of {evaluation.scores.sizes['trajectory']} trajectories"


def _headline(evaluation: Evaluation, outcome: Outcome, count: int) -> str:
    model, baseline = evaluation.candidate, evaluation.baseline
    if evaluation.blow_ups(model):
        counts = f"{_blows_up(evaluation, model)} ({baseline}: {evaluation.blow_ups(baseline)})"
        return f"{model} is worse than {baseline}: it {counts}" if outcome == "worse" else f"{model} {counts}"
    if count < FEWEST_TRAJECTORIES:
        return f"Too few trajectories to tell whether {model} is better than {baseline}"
    which = f", which {_blows_up(evaluation, baseline)}" if evaluation.blow_ups(baseline) else ""
    if outcome == "unclear":
        return f"There is no clear difference between {model} and {baseline}{which}"
    return f"{model} is {outcome} than {baseline}{which}"


def _in_words(gain: Interval, count: int) -> str:
    if math.isnan(gain.median):
        return "not defined"
    change = f"{percent(abs(gain.median))} {'lower' if gain.median >= 0 else 'higher'}"
    if count < FEWEST_TRAJECTORIES:
        return change
    if judge(gain, count) == "unclear":
        return f"no clear difference (95% interval: {percent(-gain.high, '+')} to {percent(-gain.low, '+')})"
    least, most = sorted((abs(gain.low), abs(gain.high)))
    return f"{change} (95% interval: {percent(least)} to {percent(most)})"


def percent(value: float, sign: str = "") -> str:
    digits = ".1f" if 0.1 <= abs(value) < 1e3 else ".0f" if 1e3 <= abs(value) < 1e6 else ".1g"
    return f"{value + 0:{sign}{digits}}%".replace("inf", "\N{INFINITY}")  # + 0 turns -0.0 into 0.0


def _calibration(evaluation: Evaluation, model: str) -> list[str]:
    ratio, (low, high) = evaluation.median(model, "ssr").median, _CALIBRATED
    if not math.isfinite(ratio):
        return []
    meaning = "overconfident" if ratio < low else "too dispersed" if ratio > high else "near 1, as it should be"
    return [f"The ensemble's spread-skill ratio is {ratio:#.3g}: {meaning}."]


def _doubts(evaluation: Evaluation, count: int) -> list[str]:
    doubts = []
    if count < FEWEST_TRAJECTORIES:
        doubts.append(f"A 95% interval takes at least {FEWEST_TRAJECTORIES} trajectories, and this scores {count}.")
    elif count < _ENOUGH_TRAJECTORIES:
        doubts.append(f"With only {count} trajectories the intervals are rough, and tend to be too narrow.")
    if evaluation.scores.attrs["climate"] == "scored":
        doubts.append("Climatology draws from the trajectories that are scored, which flatters it.")
    return doubts
