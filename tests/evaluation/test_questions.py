"""On a system with a known law, a perfect ensemble passes and each kind of flaw is caught."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scoringrules
import xarray as xr
from helpers import Extrapolator, Walker, random_walks, walks

import jaxretro
from jaxretro import InputError, Trajectory, evaluate
from jaxretro.core.cells import cell_weights
from jaxretro.evaluation.copies import find_copies
from jaxretro.evaluation.pictures import draw_field
from jaxretro.evaluation.plan import make_plan
from jaxretro.evaluation.quantities import Quantities, Surroundings
from jaxretro.evaluation.results import Evaluation
from jaxretro.evaluation.verdict import reach_verdict
from jaxretro.scores.intervals import central_interval

pytestmark = pytest.mark.usefixtures("one_device")

MEMORY, CELLS, LEADS = 0.8, 64, 12
POINTS = -np.cos(np.pi * (np.arange(CELLS) + 0.5) / CELLS)


def evolve(rng, state, steps, memory=MEMORY, noise=1.0, push=0.0):
    """Each cell forgets its past at one rate, and has a variance of 1."""
    frames = []
    for _ in range(steps):
        frames.append(state := memory * state + noise * (1 - MEMORY**2) ** 0.5 * rng.normal(size=state.shape) + push)
    return np.stack(frames, axis=-2).astype(np.float32)


def runs(count, frames=1 + LEADS, seed=0, **options):
    rng = np.random.default_rng(seed)
    fields = evolve(rng, rng.normal(size=(count, CELLS)), frames)
    options = {"names": ["u"], "boundaries": ["wall"], "coordinates": {"z": POINTS}} | options
    return [Trajectory(each[..., None], source=f"run {seed}.{index}", **options) for index, each in enumerate(fields)]


def forecasts(data, **flaws):
    starts = np.array([np.tile(each.fields[0, :, 0], (16, 1)) for each in data])
    values = evolve(np.random.default_rng(7), starts, LEADS, **flaws)
    return xr.Dataset({"u": (("trajectory", "member", "lead", "z"), values)}, {"lead": np.arange(1, LEADS + 1)})


def roughness(frame):
    return np.abs(np.diff(frame["u"])).mean()


def energy(frame):
    return frame.average(jnp.square(frame["u"]))


TRAIN = runs(20, seed=1)


@pytest.fixture(scope="module")
def known():
    data = runs(40)
    perfect = forecasts(data)
    smooth = perfect.copy(
        data={"u": np.sort(perfect["u"], axis=1)}
    )  # each cell's law is right, but not their joint one
    rows = {
        "perfect": perfect,
        "narrow": forecasts(data, noise=0.7),
        "wide": forecasts(data, noise=1.4),
        "pushed": forecasts(data, push=0.08),
        "smooth": smooth,
        "forgetful": forecasts(data, memory=0, noise=1 / 0.6),
    }
    questions = {"quantities": {"roughness": roughness, "energy": energy}, "thresholds": {"u": [0, 1], "energy": 1}}
    return data, rows, evaluate(rows, data, climate=runs(300, seed=1), devices=jax.devices()[:1], **questions)


def verdict_on(known, model):
    return reach_verdict(Evaluation(known[2].scores.sel(model=[model, "persistence", "climatology"]), None))


def test_a_perfect_ensemble_is_calibrated(known):
    evaluation, verdict = known[2], verdict_on(known, "perfect")
    assert (verdict.outcome, verdict.caveats) == ("better", [])
    assert "near 1" in " ".join(verdict.findings)
    np.testing.assert_allclose(evaluation.means("coverage", "lead").sel(model="perfect", bound="mean"), 0.9, atol=0.02)
    deviation = np.sqrt(1 - MEMORY ** (2 * np.arange(1, LEADS + 1)))
    width = evaluation.means("width", "lead").sel(model="perfect", bound="mean")
    bounds = central_interval(np.random.default_rng(0).normal(size=(16, 10_000)))
    np.testing.assert_allclose(width / deviation, np.diff(bounds, axis=0).mean(), rtol=0.03)
    lead, low, high = evaluation.horizon("perfect")
    ends = 1 + np.argmax(deviation >= 0.95)
    assert low <= ends <= high
    assert abs(lead - ends) <= 1
    assert f"skill over climatology ends at lead {lead:.0f}" in " ".join(verdict.findings)
    perfect, pushed = (evaluation.reliability(model, "u > 0") for model in ("perfect", "pushed"))
    misses = [abs(x["frequency"] - x["expected"]).weighted(x["count"]).mean() for x in (perfect, pushed)]
    assert misses[0] < 0.015 < 0.05 < misses[1]


@pytest.mark.parametrize(
    ("model", "said"),
    [
        ("narrow", ["overconfident.", "too narrow", "the variance of u is 5", "energy drifts"]),
        ("wide", ["too dispersed.", "too wide", "too high"]),
        ("pushed", ["the mean of u is 0.3", "too high in the last third"]),
        ("smooth", ["near 1", "roughness drifts"]),
        ("forgetful", ["no skill over climatology"]),
    ],
)
def test_each_kind_of_flaw_is_caught(known, model, said):
    verdict = verdict_on(known, model)
    assert all(words in " ".join(verdict.findings + verdict.caveats) for words in said), verdict
    assert verdict.caveats


def test_new_scores_agree_with_scoringrules_and_plain_numpy(known):
    data, rows, evaluation = known
    members, truth = rows["pushed"]["u"].values[3].astype(float), data[3].fields[1:, :, 0].astype(float)
    scores, sizes = evaluation.scores.sel(model="pushed", trajectory=3, field="u"), cell_weights(data[0])

    def mean(values):
        return np.average(values, axis=-1, weights=sizes)

    def crps(members, truth):
        return scoringrules.crps_ensemble(truth, np.moveaxis(members, 0, -1), estimator="fair")

    chance = (members > 1).mean(axis=0)
    for actual, expected in [
        (scores["crps"], mean(crps(members, truth))),
        (scores["vrmse"], np.sqrt(mean((members.mean(0) - truth) ** 2) / (mean(truth**2) - mean(truth) ** 2))),
        (scores["plain_brier"].sel(event="u > 1"), mean(scoringrules.brier_score(1.0 * (truth > 1), chance))),
        (scores["quantity_crps"].sel(quantity="energy"), crps(mean(members**2), mean(truth**2))),
        (scores["quantity_members"].sel(quantity="roughness").T, np.abs(np.diff(members)).mean(axis=-1)),
        (scores["variance"], (mean(members**2) - mean(members) ** 2).mean(axis=0)),
        (scores["profile_z"], members.mean(axis=(0, 1))),
    ]:
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)
    brier = evaluation.means("brier", "event").sel(event="u > 1", bound="mean")
    assert brier.idxmin("model").item() in ("perfect", "smooth")

    plain = evaluate({"pushed": rows["pushed"].isel(trajectory=[3])}, data[3:4], conventions="paper").scores
    np.testing.assert_allclose(plain["crps"].sel(model="pushed").squeeze(), crps(members, truth).mean(-1), rtol=1e-4)


def test_solid_cells_are_left_out_of_everything_wherever_they_lie():
    """`u` is the same in each cell, so the scores cannot depend on which are solid."""
    fields = [walk.fields[:, :1].repeat(6, axis=1) for walk in random_walks(3, frames=5)]
    masks = np.arange(6) < np.array([[1], [3], [0]])
    options = {"members": 2, "perturbation": 0, "thresholds": {"u": 0}, "quantities": {"energy": energy}}
    masked = [Trajectory(x, names=["u"], boundaries=["wall"], solid=m) for x, m in zip(fields, masks, strict=True)]
    whole = [Trajectory(x, names=["u"], boundaries=["wall"], solid=masks[2]) for x in fields]
    actual, expected = (evaluate({"m": Extrapolator()}, data, **options) for data in (masked, whole))
    for name in ("crps", "peak_error", "width", "coverage", "mean", "variance", "spectrum", "brier", "quantity_crps"):
        np.testing.assert_allclose(actual.scores[name], expected.scores[name], rtol=1e-4, atol=1e-6, err_msg=name)
    np.testing.assert_array_equal(np.isnan(actual.scores["true_profile_x"][:, 0]), masks)
    assert actual.scores["rank_histogram"].sel(model="climatology").sum(["field", "rank"]).values.tolist() == [
        15,
        9,
        18,
    ]
    assert np.isfinite(draw_field(actual.film, 0, ["m"]).low)
    with pytest.raises(InputError, match=r"Solid cells are NaN, and frame\.average"):
        evaluate({"m": Extrapolator()}, masked, quantities={"mean": lambda frame: frame.mean()})


def test_starts_are_averaged_within_trajectories_and_a_long_run_is_cut_into_blocks():
    data = walks(2, 12, 6)
    evaluation = evaluate({"m": Walker()}, data, members=2, starts=3, steps=4)
    scores = evaluation.scores
    assert (scores["start"].values.tolist(), evaluation.count) == ([1, 5, 8], 2)
    held = abs(data[1].fields[5:9] - data[1].fields[4]).mean(axis=1)
    np.testing.assert_allclose(scores["crps"].sel(model="persistence", trajectory=1, start=5), held, rtol=1e-5)
    np.testing.assert_allclose(evaluation.per_trajectory("m", "crps"), scores["crps"][0].mean(axis=(1, 2, 3)), 1e-5)
    assert len(np.unique(scores["spread"].sel(model="m", lead=1))) == 2 * 3 * 2  # each start has its own noise

    long = evaluate({"m": Walker()}, walks(1, 41, 6), members=2, starts=10)
    assert (long.count, long.sample_name, long.scores.sizes["lead"]) == (10, "blocks", 4)
    assert make_plan({"m": Walker()}, data[:1], data, 2, None, 6, starts=4).blocks() == [0, 0, 1, 1]

    alike = [Trajectory(np.diff(each.fields, axis=0), names=("u", "v")) for each in walks(2, 42, 6)]
    unlike = [alike[0], Trajectory(3 * alike[1].fields, names=("u", "v"))]
    counts = [evaluate({"m": Walker()}, each, members=2, starts=8, steps=4).count for each in (alike, unlike)]
    assert counts == [16, 2]


def test_one_field_s_spread_does_not_make_up_for_another_s(known):
    def with_fields(*models):
        scores = [
            known[2].scores.sel(model=[model, "persistence", "climatology"]).assign_coords(field=[model])
            for model in models
        ]
        scores = [each.assign_coords(model=["m", "persistence", "climatology"]) for each in scores]
        return xr.concat(scores, "field", data_vars="minimal", coords="minimal", compat="override")

    verdict = reach_verdict(Evaluation(with_fields("narrow", "wide"), None))
    assert "near 1" not in " ".join(verdict.findings)
    assert "for narrow (overconfident), 1.3" in verdict.caveats[0]


def test_quantities_may_ask_for_a_field_loop_over_a_frame_and_average_all_of_it():
    example = runs(1)[0]
    functions = {
        "asks": lambda frame: frame["u"].max() if "u" in frame and "v" not in frame else 0.0,
        "loops": lambda frame: max(float(cell[0]) for cell in frame),
        "whole": lambda frame: frame.average(frame.fields**2),
    }
    values = Quantities(functions, ["u"], example)(example.fields[None, :1], Surroundings.of(example))
    u = example.fields[0, :, 0]
    np.testing.assert_allclose(values[0, 0], [u.max(), u.max(), np.average(u**2, weights=cell_weights(example))], 1e-5)
    for wrong in (None, 1j):
        with pytest.raises(InputError, match="not a real number"):
            Quantities({"q": lambda frame, wrong=wrong: wrong}, ["u"], example)


def test_intervals_over_the_blocks_of_one_run_cover_though_its_windows_overlap():
    data, rng = walks(1, 400, 1), np.random.default_rng(0)
    plan = make_plan({"m": Walker()}, data, data, 2, None, 10, starts=100)
    # A score that is the mean of independent values over its window's frames.
    frames = rng.normal(size=(4000, 400))
    values = np.stack([frames[:, case.start : case.start + case.steps].mean(axis=1) for case in plan.cases], axis=1)
    scores = xr.Dataset(
        {"crps": (("model", "trajectory", "start"), values[:, None])},
        {"trajectory": [0], "block": (("trajectory", "start"), [plan.blocks()])},
    )
    bounds = Evaluation(scores, None).means("crps").values
    assert np.mean((bounds[:, 1] < 0) & (bounds[:, 2] > 0)) == pytest.approx(0.95, abs=0.02)


def test_copies_are_found_however_they_were_cut_or_rounded():
    def like(fields):
        return Trajectory(fields, names=["u"])

    fresh, train = runs(3), [*TRAIN, *runs(1, frames=200, seed=2)]
    same_start, same_end = fresh[1].fields.copy(), fresh[2].fields.copy()
    same_start[:2], same_end[3:] = train[0].fields[:2], 0
    at_rest = like(np.concatenate([train[1].fields[:3], same_end[3:]]))
    data = [
        train[4],
        like(train[7].fields.astype(np.float16)),
        train[-1][90:103],
        fresh[0],
        like(same_start),
        like(same_end),
    ]
    found = find_copies(data, [*train, at_rest], Extrapolator().binding)
    assert found == [train[4], train[7], train[-1], None, None, None]


def test_looking_for_copies_reads_one_frame_of_each_of_many_trajectories(monkeypatch):
    train, read, select = runs(600, seed=3), [], jaxretro.Binding.select
    monkeypatch.setattr(jaxretro.Binding, "select", lambda self, part: read.append(len(part)) or select(self, part))
    assert find_copies([train[555]], train, Extrapolator().binding) == [train[555]]
    assert sum(read) == 600 + 13 + 6


def test_copies_are_named_and_scored_apart(caplog):
    data = [*runs(2), TRAIN[5]]
    evaluation = evaluate({"m": forecasts(data)}, data, climate=TRAIN, conventions="paper")
    assert evaluation.scores["copy_of"].values.tolist() == ["", "", "run 1.5"]
    assert (evaluation.count, evaluation.copies.count) == (2, 1)
    assert evaluation.copies.median("m").median == pytest.approx(evaluation.scores["crps"][0, 2].mean().item())
    assert "1 of 3 test trajectories copy training ones (numbers 2)" in caplog.text
    only = Evaluation(evaluation.scores.isel(trajectory=[2]), None)
    assert reach_verdict(only).headline.startswith("On training data only")
