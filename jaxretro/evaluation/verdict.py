"""The answer to "is it better?", in words that claim no more than the intervals show."""

import math
from typing import Literal, NamedTuple

from jaxretro._util.errors import listing
from jaxretro.evaluation.findings import find_all, percent
from jaxretro.evaluation.results import FREE_ENSEMBLES, Evaluation
from jaxretro.scores.bootstrap import FEWEST_TRAJECTORIES, Interval

Outcome = Literal["better", "worse", "unclear"]

_ENOUGH_TRAJECTORIES = 20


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
    outcome = judge(evaluation.improvement(model, other, evaluation.deciding_metric), evaluation.count)
    if evaluation.is_less_stable(model, other):
        return "worse"
    if evaluation.is_less_stable(other, model):
        outcome = "better"
    elif outcome == "worse" and evaluation.blow_ups(other) > evaluation.blow_ups(model):
        return "unclear"
    return "unclear" if outcome == "better" and evaluation.blow_ups(model) else outcome


def reach_verdict(evaluation: Evaluation) -> Verdict:
    model, baseline, count = evaluation.candidate, evaluation.baseline, evaluation.count
    free, deciding = evaluation.best(evaluation.free_baselines), evaluation.deciding_metric
    title = "CRPS" if deciding == "crps" else "Scaled CRPS"

    def change(title: str, other: str, metric: str) -> str:
        hidden = ", by medians that hide blow-ups" * bool(evaluation.blow_ups(model) or evaluation.blow_ups(other))
        return f"{title} against {other}{hidden}: {_in_words(evaluation.improvement(model, other, metric), count)}."

    def is_beaten(row: str) -> bool:
        return evaluation.median(free, deciding).median < evaluation.median(row, deciding).median

    outcome, over_free = compare(evaluation, model, baseline), compare(evaluation, model, free)
    findings, caveats = [f"{change(title, baseline, deciding)} {change('VRMSE', baseline, 'vrmse')}"], []
    if others := [row for row in evaluation.simulators if row not in (model, baseline)]:
        findings.append(change(title, evaluation.best(others), deciding))
    headline, lower = _headline(evaluation, outcome, count), f"a lower {title[:-4].lower()}CRPS"
    if free != baseline:
        findings.append(change(title, free, deciding))
        if over_free == "worse":
            headline += f", {'but' if outcome == 'better' else 'and'} the baseline {free} wins"
        elif outcome == "better" and over_free == "unclear":
            headline += f", but not clearly better than the baseline {free}"
    if is_beaten(model) and free != baseline:  # or the headline has said so
        doubt = "" if over_free == "worse" else ", though not clearly"
        caveats.append(f"A baseline wins{doubt}: {free} has {lower} than {model}.")
    elif is_beaten(baseline):
        findings.append(f"Even {free} has {lower} than {baseline}.")

    answers = find_all(evaluation, model)
    findings += [answer.text for answer in answers if not answer.is_flaw]
    caveats += [answer.text for answer in answers if answer.is_flaw]
    copies = describe_copies(evaluation)
    if copies and not evaluation.copies:
        outcome, headline = "unclear", f"On training data only: {headline}"
    overall = "unclear" if outcome == "better" and over_free != "better" else outcome
    return Verdict(
        overall, f"{headline}.", findings, caveats + describe_blow_ups(evaluation) + copies + _doubts(evaluation)
    )


def describe_blow_ups(evaluation: Evaluation) -> list[str]:
    return [f"{row} {_blows_up(evaluation, row)}." for row in evaluation.models if evaluation.blow_ups(row)]


def describe_copies(evaluation: Evaluation) -> list[str]:
    scores = evaluation.scores
    if "copy_of" not in scores or not (copied := (scores["copy_of"] != "").values).any():
        return []
    if copied.all():
        return ["All scored trajectories copy training ones, so the scores say nothing of new data."]
    numbers = listing(scores["trajectory"].values[copied], 12)
    return [
        f"{copied.sum()} of {len(copied)} test trajectories copy training ones (numbers {numbers}). "
        "They are scored apart, and the verdict leaves them out."
    ]


def _blows_up(evaluation: Evaluation, row: str) -> str:
    return f"blows up on {evaluation.blow_ups(row)} of {evaluation.count} {evaluation.sample_name}"


def _headline(evaluation: Evaluation, outcome: Outcome, count: int) -> str:
    model, row = evaluation.candidate, evaluation.baseline
    is_rival = row in FREE_ENSEMBLES and evaluation.chosen_baseline is None
    baseline = f"the best free ensemble ({row})" if is_rival else row
    if evaluation.blow_ups(model):
        counts = f"{_blows_up(evaluation, model)} ({row}: {evaluation.blow_ups(row)})"
        return f"{model} is worse than {baseline}: it {counts}" if outcome == "worse" else f"{model} {counts}"
    if count < FEWEST_TRAJECTORIES:
        return f"Too few trajectories to tell whether {model} is better than {baseline}"
    which = f", which {_blows_up(evaluation, row)}" if evaluation.blow_ups(row) else ""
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


def _doubts(evaluation: Evaluation) -> list[str]:
    count, samples, method, doubts = evaluation.count, evaluation.sample_name, evaluation.scores.attrs, []
    if count < FEWEST_TRAJECTORIES:
        is_one_run = evaluation.unseen.sizes["trajectory"] == 1
        more = " One long run counts as several with many starts and few steps." * is_one_run
        doubts.append(f"A 95% interval takes at least {FEWEST_TRAJECTORIES} {samples}, and this scores {count}.{more}")
    elif count < _ENOUGH_TRAJECTORIES:
        doubts.append(f"With only {count} {samples} the intervals are wide, so a small difference goes unseen.")
    if method.get("precision", "none") != "none" and min(map(evaluation.members, evaluation.simulators)) > 1:
        doubts.append("No free ensemble is among the rivals: for those, give a deterministic checkpoint too.")
    if (varied := method.get("perturbed_model")) in evaluation.models:
        own = [row for row in evaluation.simulators if evaluation.members(row) == 1 and not evaluation.is_outside(row)]
        if compare(evaluation, best := evaluation.best(own), varied) == "better":
            doubts.append(
                f"The free ensembles are made of {varied}, but {best} is better: give it last, for stronger rivals."
            )
    if method["climate"] == "scored":
        doubts.append("Climatology draws from the trajectories that are scored, which flatters it.")
    if (chosen_on := method.get("perturbation_chosen_on")) == "untuned":
        doubts.append(
            f"The perturbation of {method['perturbation']:g} is untuned, for want of a validation split: "
            "another may make a stronger rival."
        )
    elif chosen_on == "scored":
        doubts.append("The perturbation was chosen on trajectories that are scored, which flatters it.")
    return doubts
