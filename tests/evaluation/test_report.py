import base64
import csv
import io
import json
import re
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr
from helpers import Extrapolator, random_walks
from PIL import Image

from jaxretro import InputError, evaluate, retrofit
from jaxretro.cli.commands import app
from jaxretro.core.weights import with_arrays
from jaxretro.evaluation.film import MOST_FRAMES, Film, shoot
from jaxretro.evaluation.pictures import draw_field
from jaxretro.evaluation.plan import make_plan
from jaxretro.evaluation.report import write_report
from jaxretro.evaluation.results import Evaluation
from jaxretro.evaluation.verdict import reach_verdict


def read_table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def scored(count=40, baseline=None, blow_ups=(), **levels):
    """Rows whose scores lie around these levels. Those named `ensemble...` have members.

    Those in `blow_ups` blow up on so many trajectories.
    """
    levels = {"persistence": 9, "climatology": 8} | levels
    rng = np.random.default_rng(0)
    noise = rng.lognormal(0, 0.1, size=(len(levels), count, 1, 1))
    crps = xr.DataArray(
        noise * np.reshape([*levels.values()], (-1, 1, 1, 1)), dims=("model", "trajectory", "lead", "field")
    )
    blown = np.isinf(crps)
    for name, trajectories in dict(blow_ups).items():
        blown[list(levels).index(name), :trajectories] = True
    members = [16 if name.startswith(("ensemble", "climatology")) else 1 for name in levels]
    scores = xr.Dataset(
        {"crps": crps, "vrmse": crps, "ssr": xr.full_like(crps, 0.5), "blown_up": blown},
        {"model": list(levels), "members": ("model", members)},
        {"climate": "training"},
    )
    return Evaluation(scores, None, baseline)


@pytest.mark.parametrize(
    ("evaluation", "outcome", "headline"),
    [
        (scored(base=3, tuned=2, ensemble=1), "better", "ensemble is better than tuned."),
        (scored(base=3, tuned=2, ensemble=1, baseline="base"), "better", "ensemble is better than base."),
        (scored(base=3, tuned=2), "better", "tuned is better than base."),
        (scored(base=1, ensemble=2), "worse", "ensemble is worse than base."),
        (scored(base=1, ensemble=1), "unclear", "There is no clear difference between ensemble and base."),
        (
            scored(5, base=3, ensemble=1),
            "unclear",
            "Too few trajectories to tell whether ensemble is better than base.",
        ),
        (scored(ensemble_a=2, ensemble_b=1), "better", "ensemble_b is better than ensemble_a."),
        (scored(base=20), "worse", "base is worse than climatology."),
        (
            scored(base=np.inf, ensemble=1),
            "better",
            "ensemble is better than base, which blows up on 40 of 40 trajectories.",
        ),
        (
            scored(base=2, tuned=1, blow_ups={"tuned": 12}),
            "better",
            "base is better than tuned, which blows up on 12 of 40 trajectories.",
        ),
        (
            scored(base=2, ensemble=1, blow_ups={"ensemble": 1}),
            "unclear",
            "ensemble blows up on 1 of 40 trajectories (base: 0).",
        ),
        (
            scored(3, base=2, ensemble=1, blow_ups={"ensemble": 1}),
            "unclear",
            "ensemble blows up on 1 of 3 trajectories (base: 0).",
        ),
        (
            scored(base=2, ensemble=1, blow_ups={"ensemble": 2, "base": 12}),
            "unclear",
            "ensemble blows up on 2 of 40 trajectories (base: 12).",
        ),
        (
            scored(base=3, ensemble_a=1, ensemble_b=2, blow_ups={"ensemble_a": 6}),
            "better",
            "ensemble_b is better than base.",
        ),
        (scored(base=2, tuned=1, ensemble=3, blow_ups={"tuned": 12}), "worse", "ensemble is worse than base."),
        (
            scored(base=3, ensemble=2, perturbed=4, symmetries=1, **{"perturbed+symmetries": 3}),
            "worse",
            "ensemble is worse than the best free ensemble (symmetries).",
        ),
        (
            scored(base=3, ensemble=2, perturbed=1, baseline="base"),
            "unclear",
            "ensemble is better than base, but the baseline perturbed wins.",
        ),
        (
            scored(base=3, ensemble=1, climatology=1),
            "unclear",
            "ensemble is better than base, but not clearly better than the baseline climatology.",
        ),
    ],
)
def test_the_verdict_claims_what_the_intervals_show(evaluation, outcome, headline):
    assert reach_verdict(evaluation)[:2] == (outcome, headline)


def test_the_verdict_gives_its_doubts():
    assert reach_verdict(scored(base=2, ensemble=1)).caveats == []
    verdict = reach_verdict(scored(8, base=30, ensemble=20))
    assert "overconfident" in verdict.findings[-1]
    for ratio, meaning in [(0.84, "overconfident"), (0.95, "near 1"), (1.2, "too dispersed")]:
        scores = scored(base=2, ensemble=1).scores
        assert meaning in reach_verdict(Evaluation(scores.assign(ssr=2 * ratio * scores["ssr"]), None)).findings[-1]
    assert verdict.caveats[0] == "A baseline wins: climatology has a lower CRPS than ensemble."
    assert "only 8 trajectories" in verdict.caveats[1]


def test_a_gain_that_rests_on_the_largest_field_is_none():
    scores = scored(base=2, ensemble=1).scores.isel(field=[0, 0])
    scores["scaled_crps"] = xr.ones_like(scores["crps"])
    scores["field_scale"] = "field", [1, 1]
    assert reach_verdict(Evaluation(scores, None)).outcome == "unclear"


def test_report_holds_tables_and_pictures_and_names_stay_text(tmp_path):
    fields, model, regimes = ("<script>$\\bad$", "@zero"), "=HYPERLINK(<b>)", ["</style><u>", "+1", "+1"]
    base = Extrapolator(fields)
    wild = with_arrays(base, {"output.kernel": 1e9 * base.output.kernel[...]})
    data = [*random_walks(1, 8, (4, 3, 2), fields), *random_walks(2, 5, (4, 3, 2), fields)]
    for trajectory in data:
        trajectory.fields[..., 1] = 0
        trajectory.boundaries = ((0, 0), (2, 2), (2, 2))
    models = {model: retrofit(base, key=jax.random.key(0)), "wild": wild}
    questions = {"quantities": {"=<u>": lambda frame: frame[fields[0]].max()}, "thresholds": {fields[0]: 0, "=<u>": 1}}
    options = {"members": 2, "regimes": regimes, "perturbation": 0, "devices": jax.devices()[:1]}
    evaluation = evaluate(models, data, **options, **questions)
    write_report(evaluation, tmp_path, "<i>")

    page = (tmp_path / "report.html").read_text()
    assert not any(tag in page for tag in ("<script>", "<b>)", "<i>", "<u>"))
    assert all(source.startswith("data:") for source in re.findall(r'(?:src="|href="|url\()(.{5})', page))
    assert "wild blows up on 3 of 3 trajectories" in page
    assert page.index("Too few trajectories") < page.index("<table") < page.index("<img") < page.index("image/png")
    strips = [Image.open(io.BytesIO(base64.b64decode(png))) for png in re.findall(r"image/png;base64,([^)]+)", page)]
    assert [strip.size for strip in strips] == [(6 * 4, 3)] * 2 * 5  # truth, baseline, two members and their mean

    summary = read_table(tmp_path / "summary.csv")
    assert list(summary[0]) == ["model", "metric", "median", "low", "high"]
    assert list(summary[0].values()) == [f"'{model}", "crps", *map(str, evaluation.summary()[0][2:])]
    assert {row["metric"] for row in summary} == {"crps", "vrmse", "ssr"}
    assert [row["field"] for row in read_table(tmp_path / "by_field.csv")[:2]] == [fields[0], "'@zero"]
    by_regime = {(row["model"], row["metric"], row["regime"]): row for row in read_table(tmp_path / "by_regime.csv")}
    alone = by_regime["persistence", "crps", regimes[0]]
    assert float(alone["median"]) == pytest.approx(evaluation.per_trajectory("persistence", "crps")[0])
    assert (alone["baseline"], alone["improvement"]) == ("wild", "100.0")
    assert ("persistence", "crps", "'+1") in by_regime
    assert {row["event"] for row in read_table(tmp_path / "thresholds.csv")} == {f"{fields[0]} > 0", "'=<u> > 1"}
    assert read_table(tmp_path / "quantities.csv")[-1]["model"] == "truth"
    assert all(caption in page for caption in ("Reliability", "First forecast: wild", "Mean profile along x"))
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "scores.nc"), evaluation.scores)
    assert json.loads((tmp_path / "method.json").read_text()) == evaluation.scores.attrs
    with pytest.raises(InputError, match="already holds a report"):
        write_report(evaluation, tmp_path)


@pytest.mark.parametrize(("grid", "size"), [((2000,), (500, 64)), ((512, 64), (256, 32))])
def test_pictures_are_bounded_however_long_and_large_the_trajectory(grid, size):
    data = random_walks(1, frames=102)
    plan = make_plan({"m": Extrapolator()}, data, data, 2, None, None)
    film = Film(plan)
    for part in plan.parts(0):
        film.add(part, jax.device_get(shoot(np.ones((1, plan.chunk, *grid, 1), np.float32))), {})
    assert (film.leads[0], film.leads[-1]) == (1, 100)
    [png] = draw_field(film, 0, []).strips.values()
    assert Image.open(io.BytesIO(png)).size == (MOST_FRAMES * size[0], size[1])


def test_the_command_scores_several_datasets_as_one(deterministic, tmp_path, monkeypatch, capsys):
    sim = Extrapolator(deterministic.data.names)
    monkeypatch.setattr("jaxretro.evaluation.job.load_on_host", lambda path: sim)
    monkeypatch.setattr("jaxretro.evaluation.job.write_report", lambda *given, **_: reports.append(given))
    monkeypatch.setattr(jax, "local_devices", lambda **_: jax.devices()[:1])
    reports = []
    for name in ("open", "periodic"):
        (tmp_path / name).mkdir()
        shutil.copy(deterministic.file, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    command = "evaluate runs/a runs/b --out report --members 2 --trajectories 1 --steps 1 --data open --data"

    options = "periodic --baseline runs/a --perturbation 0.3 --conventions the_well --no-symmetries"
    Path("physics.py").write_text("def top(frame):\n    return frame['buoyancy'].max()\n")
    options += " --starts 2 --quantity peak=physics.py:top --threshold peak=0.5 --threshold peak=1"
    app(f"{command} {options}".split(), standalone_mode=False)
    [(evaluation, *_)] = reports
    assert evaluation.scores["regime"].values.tolist() == ["open", "periodic"]
    assert evaluation.scores["event"].values.tolist() == ["peak > 0.5", "peak > 1"]
    assert evaluation.scores["crps"].dims == ("model", "trajectory", "start", "lead", "field")
    method = evaluation.scores.attrs
    assert (evaluation.baseline, method["perturbed_model"], method["perturbation"]) == ("a", "a", 0.3)
    assert (method["conventions"], method["variance_epsilon"]) == ("the_well", 1e-7)
    assert "Too few trajectories to tell whether b is better than a" in capsys.readouterr().out
    for rest, message in [
        ("open", "the same data is given twice"),
        ("periodic --threshold 0.8", "a name and one number"),
        ("periodic --quantity top", "names no file"),
        ("periodic --quantity physics.py:bottom", "no function 'bottom'"),
    ]:
        with pytest.raises(InputError, match=message):
            app(f"{command} {rest}".split(), standalone_mode=False)
