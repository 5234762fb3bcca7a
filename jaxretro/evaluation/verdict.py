"""The answer to "is it better?", in words that claim no more than the intervals show."""

import math
from typing import Literal, NamedTuple

from jaxretro.evaluation.results import Evaluation
from jaxretro.scores.bootstrap import FEWEST_TRAJECTORIES, Interval

Outcome = Literal["better", "worse", "unclear"]

_ENOUGH_TRAJECTORIES = 20
_CALIBRATED = 0.8, 1.25


class Verdict(NamedTuple):
    """On the best model, which is `better` only if it beats both the baseline and the references."""

    outcome: Outcome
    headline: str
    findings: list[str]
    caveats: list[str]


def judge(gain: Interval, trajectories: int) -> Outcome:
    if trajectories < FEWEST_TRAJECTORIES:
        return "unclear"
    return "better" if gain.low > 0 else "worse" if gain.high < 0 else "unclear"


def reach_verdict(evaluation: Evaluation) -> Verdict:
    model, baseline, count = evaluation.candidate, evaluation.baseline, evaluation.scores.sizes["trajectory"]
    reference = evaluation.best(evaluation.references)

    def against(other: str, metric: str = "crps") -> Outcome:
        return judge(evaluation.improvement(model, other, metric), count)

    def change(title: str, other: str, metric: str = "crps") -> str:
        return f"{title} against {other}: {_in_words(evaluation.improvement(model, other, metric), count)}."

    outcome, over_reference = against(baseline), against(reference)
    findings, caveats = [change("CRPS", baseline), change("VRMSE", baseline, "vrmse")], []
    if evaluation.scores.sizes["field"] > 1:
        findings.append(change("Scaled CRPS", baseline, "scaled_crps"))
        if outcome == "better" and against(baseline, "scaled_crps") != "better":
            caveats.append("The gain is not clear once all fields weigh alike: it rests on the largest.")

    headline = _headline(outcome, model, baseline, count)
    if reference != baseline:
        findings.append(change("CRPS", reference))
        if over_reference == "worse":
            headline += f", {'but' if outcome == 'better' else 'and'} the reference row {reference} wins"
        elif outcome == "better" and over_reference == "unclear":
            headline += f", but not clearly better than the reference row {reference}"
    if evaluation.best([model, reference]) == reference:
        doubt = "" if over_reference == "worse" else ", though not clearly"
        caveats.append(f"A reference row wins{doubt}: {reference} has a lower CRPS than {model}.")
    elif reference != baseline and evaluation.best([baseline, reference]) == reference:
        findings.append(f"Even {reference} has a lower CRPS than {baseline}.")

    findings += _calibration(evaluation, model)
    overall = "unclear" if outcome == "better" and over_reference != "better" else outcome
    return Verdict(overall, f"{headline}.", findings, caveats + _doubts(evaluation, count))


def _headline(outcome: Outcome, model: str, baseline: str, count: int) -> str:
    if count < FEWEST_TRAJECTORIES:
        return f"Too few trajectories to tell whether {model} is better than {baseline}"
    if outcome == "unclear":
        return f"There is no clear difference between {model} and {baseline}"
    return f"{model} is {outcome} than {baseline}"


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
    doubts = [
        f"{model} gave non-finite values on {evaluation.diverged(model)} trajectories, which count as infinitely bad."
        for model in evaluation.models
        if evaluation.diverged(model)
    ]
    if count < FEWEST_TRAJECTORIES:
        doubts.append(f"A 95% interval takes at least {FEWEST_TRAJECTORIES} trajectories, and this scores {count}.")
    elif count < _ENOUGH_TRAJECTORIES:
        doubts.append(f"With only {count} trajectories the intervals are rough, and tend to be too narrow.")
    if evaluation.scores.attrs["climate"] == "scored":
        doubts.append("Climatology draws from the trajectories that are scored, which flatters it.")
    return doubts
