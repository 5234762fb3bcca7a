import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import DATA, Extrapolator, random_walks

from jaxretro import InputError, Trajectory, evaluate, open_well, retrofit, rollout, stream, write_well
from jaxretro.core.binding import Binding, Channel
from jaxretro.core.weights import with_arrays
from jaxretro.evaluation.job import model_names
from jaxretro.evaluation.plan import EvaluationPlan, make_plan
from jaxretro.evaluation.regimes import find_regimes
from jaxretro.scores import metrics

KEY = jax.random.key(0)


def test_scores_are_those_of_plain_rollouts_on_shared_frames(monkeypatch):
    monkeypatch.setattr("jaxretro.forecast.sizing._CHUNK_FRAMES", 9)
    reads, read = [], EvaluationPlan.truth
    monkeypatch.setattr(EvaluationPlan, "truth", lambda *arguments: reads.append(arguments[-1]) or read(*arguments))
    names = ("u", "v")
    data = [*random_walks(1, frames=36, names=names), *random_walks(1, frames=17, names=names, seed=1)]
    fine = retrofit(Extrapolator(names, time_stride=2), key=KEY)
    coarse = Extrapolator(names[::-1], time_stride=3)
    options = {"members": 3, "seed": 7, "conventions": "lola", "perturbation": 0, "devices": jax.devices()[:1]}
    scores = evaluate({"fine": fine, "coarse": coarse}, data, **options).scores
    assert scores["lead"].values.tolist() == [6, 12, 18, 24, 30]
    assert scores["model"].values.tolist() == ["fine", "coarse", "persistence", "climatology"]
    assert reads == [range(2), range(2, 4), range(4, 5), range(2)]  # once for all rows, with one short chunk

    @jax.jit
    def score(forecast, truth):
        return {
            "crps": metrics.crps(forecast, truth),
            "vrmse": metrics.vrmse(forecast, truth, "lola"),
            "energy": metrics.energy_score(forecast, truth),
            "ssr": metrics.spread_skill_ratio(forecast, truth, "lola"),
        }

    truth = data[0].fields[9::6].copy()  # one shape for both trajectories, to compile less
    for index, leads in enumerate((5, 2)):
        history, truth[:leads] = data[index][:4], data[index].fields[9::6]
        key = jax.random.fold_in(jax.random.key(7), index)
        forecasts = {
            "fine": rollout(fine, history, 15, members=3, key=key)[:, 2::3],
            "coarse": rollout(coarse, history, 10)[:, 1::2, :, ::-1],
            "persistence": np.repeat(history.fields[None, -1:], 5, axis=1),
        }
        own = scores.isel(trajectory=index)
        for model, forecast in forecasts.items():
            for name, expected in score(forecast, truth).items():
                np.testing.assert_allclose(own[name].sel(model=model)[:leads], expected[:leads], rtol=1e-4)
                assert np.isnan(own[name].sel(model=model)[leads:]).all()
        first, second = np.asarray(forecasts["fine"])[:2, :leads]
        of_two = (abs(first - truth[:leads]) + abs(second - truth[:leads]) - abs(first - second)).mean(axis=(1, 2)) / 2
        np.testing.assert_allclose(own["crps_by_size"].sel(model="fine", size=2)[:leads], of_two, rtol=1e-4)
        assert (own["rank_histogram"].sel(model="fine").sum("rank") == 6 * leads).all()


def test_climatology_is_calibrated_on_independent_frames_and_scaling_weighs_fields_alike():
    names, scale = ("small", "large", "constant"), np.array([1, 1000, 0])
    climate, data = (
        [Trajectory(0.1 + scale * frames, names=names) for frames in rng.normal(size=(8, 100, 400, 3))]
        for rng in map(np.random.default_rng, (0, 1))
    )
    model = Extrapolator(names)
    evaluation = evaluate({"m": model}, data, climate=climate, steps=3, perturbation=0, devices=jax.devices()[:1])
    summary = {row[:2]: row.median for row in evaluation.summary(("scaled_crps", "ssr"))}
    assert summary["climatology", "scaled_crps"] == pytest.approx(1 / np.sqrt(np.pi), rel=0.03)
    assert summary["persistence", "scaled_crps"] == pytest.approx(2 / np.sqrt(np.pi), rel=0.03)
    assert summary["climatology", "ssr"] == pytest.approx(1, rel=0.03)
    assert ("m", "ssr") not in summary
    by_field = evaluation.medians("crps", "field").sel(model="climatology", bound="median")
    np.testing.assert_allclose(by_field, scale / np.sqrt(np.pi), rtol=0.03)

    scores = evaluation.scores.sel(model="climatology")
    counts = scores["rank_histogram"].sum("trajectory")
    np.testing.assert_allclose(counts / counts.mean("rank"), 1, atol=0.2)  # the constant field's by its ties
    for metric in ("ssr", "scaled_crps", "spectral_error"):
        assert np.isnan(scores[metric]).any(["trajectory", "lead"]).values.tolist() == [False, False, True]
    assert evaluation.baseline == "climatology"


def test_a_diverged_forecast_is_not_averaged_away():
    sim = Extrapolator()
    wild = with_arrays(sim, {"output.kernel": 1e9 * sim.output.kernel[...]})
    evaluation = evaluate({"tame": sim, "wild": wild}, random_walks(), members=2, devices=jax.devices()[:1])
    assert np.isfinite(evaluation.scores["crps"].sel(model="wild", lead=1)).all()
    assert (evaluation.blow_ups("wild"), evaluation.blow_ups("tame")) == (4, 0)
    for metric in ("crps", "vrmse", "ssr", "scaled_crps", "energy", "spectral_error"):
        assert evaluation.median("perturbed", metric).median == np.inf
    assert evaluation.improvement("tame", "wild") == (100, 100, 100)
    finite = np.isfinite(evaluation.scores["crps"].sel(model="perturbed"))
    assert evaluation.scores["rank_histogram"].sel(model="perturbed").sum() == 6 * finite.sum()


def test_scores_do_not_depend_on_the_devices():
    """Of three devices, two share the perturbed members of one trajectory, and the third takes the other."""
    models, data = {"model": Extrapolator()}, random_walks(2)
    one, every = (evaluate(models, data, members=2, devices=jax.devices()[:n]).scores for n in (1, 3))
    for name in ("crps", "spectrum", "rank_histogram"):
        np.testing.assert_allclose(every[name], one[name], rtol=1e-5)


def test_perturbed_members_are_rollouts_from_their_own_histories():
    sim, history = Extrapolator().with_limits(member_chunk=2), random_walks()[0][:2]
    offsets = np.random.default_rng(0).normal(size=(4, 6, 1)).astype(np.float32)
    actual = np.concatenate(list(stream(sim, history, 4, chunk=2, perturbations=offsets)), axis=1)
    expected = [rollout(sim, Trajectory(history.fields + offset, names=["u"]), 4)[0] for offset in offsets]
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    with pytest.raises(InputError, match=r"one frame of shape \(6, 1\) for each member"):
        stream(sim, history, 4, perturbations=offsets[0])
    with pytest.raises(InputError, match="for a deterministic simulator"):
        stream(retrofit(sim, key=KEY), history, 4, perturbations=offsets)


def test_perturbations_have_the_stated_size_and_keep_a_logarithm_defined():
    sim = Extrapolator()
    still = with_arrays(sim, {"output.kernel": 0 * sim.output.kernel[...]})
    still.binding = Binding(channels=(Channel(name="u", transform="log", std=7),))
    data = [Trajectory(np.random.default_rng(0).lognormal(0, 3, size=(200, 500, 1)), names=["u"])]
    forecast = rollout(still, data[0][:2], 1, members=8, perturbation=0.5, climate=data)
    assert np.log(forecast / data[0].fields[None, 1:2]).std() == pytest.approx(0.5 * 3, rel=0.05)


def test_one_chunk_length_holds_whole_network_calls_and_wastes_little():
    sim = Extrapolator()
    data = [*random_walks(1, frames=21), *random_walks(1, frames=61)]
    assert make_plan({"m": sim}, data, data, 2, None, None).chunk == 20
    sim.frames_per_call = 7
    assert make_plan({"m": sim}, data, data, 2, None, None).chunk == 21


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"models": {"a": Extrapolator(), "b": Extrapolator(("v",))}}, "a forecasts u, but b forecasts v"),
        ({"models": {"perturbed": Extrapolator()}}, "cannot be named perturbed"),
        ({"data": random_walks(frames=2)}, "has 2 frames, but scoring one takes 3"),
        ({"climate": random_walks(grid=(5,))}, "the grids differ"),
        ({"baseline": "b"}, "the rows are a, persistence, climatology, perturbed"),
        ({"baseline": "perturbed", "perturbation": 0}, "no row 'perturbed'"),
        ({"baseline": "a"}, "the only model"),
        ({"perturbation": np.nan}, "finite number"),
        ({"conventions": "well"}, "unit_free, paper, lola, the_well"),
        ({"members": 10**6}, "members must be at most 4096"),
        (
            {"members": 4096, "data": [Trajectory(np.broadcast_to(np.float32(0), (3, 2**25, 1)), names=["u"])]},
            "one frame of 4096",
        ),
        ({"members": 1e3}, "members must be a whole number"),
        ({"steps": np.inf}, "steps must be a whole number"),
        ({"start": 10**30}, "has 12 frames"),
        ({"seed": 10**30}, "seed must be"),
        ({"starts": 0}, "starts must be a whole number"),
        ({"starts": 3, "steps": 10}, "3 starts need fewer steps"),
        ({"models": {"a": np.zeros(3)}}, "a must be a simulator, an xarray.Dataset or a file's path"),
        ({"thresholds": {"w": 1}}, "the choices are u"),
        ({"thresholds": {"u": "high"}}, "must be a finite number"),
        ({"quantities": [len]}, "functions of a frame by name"),
        ({"quantities": {"q": lambda frame: frame["w"]}}, "q fails on a frame .* no 'w'; it has u, x"),
        ({"quantities": {"q": lambda frame: frame["u"]}}, "one number for a frame, and gives 6"),
        ({"symmetries": True}, "no symmetries to sample"),
        ({"regimes": ["laminar"]}, "each of the 4 trajectories"),
    ],
)
def test_what_cannot_be_scored_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        evaluate(**{"models": {"a": Extrapolator()}, "data": random_walks()} | options)


def test_models_are_named_after_their_folders():
    assert model_names([Path("ckpt/base"), Path("runs/rb")]) == ["base", "rb"]
    assert model_names([Path("a/run"), Path("b/run")]) == ["a/run", "b/run"]
    assert model_names([Path("a/climatology")]) == ["a/climatology"]
    assert model_names([Path("v1.2"), Path("a/fgn.v2.nc"), Path("x.zarr")]) == ["v1.2", "fgn.v2", "x"]
    assert model_names([Path("rb"), Path("rb.nc")]) == ["rb", "rb.nc"]


def test_regimes_come_from_file_names():
    data = open_well(DATA / "well" / "viscoelastic_instability", "test")
    assert find_regimes([data]) == [["transition + SAR", "CAR", "EIT", *["transition + SAR"] * 4]]

    def regimes(*endings):
        paths = [Path(f"viscoelastic_instability_{ending}.hdf5") for ending in endings]
        data.places = [data.places[0]._replace(file=dataclasses.replace(data.files[0], path=path)) for path in paths]
        return find_regimes([data])[0]

    assert regimes("v2_EIT", "v2_transtochaos_EIT_L") == ["EIT", "transition + SAR"]
    assert regimes("Re_100", "Re_200", "chunk_3", "00016") == ["Re_100", "Re_200", "all", "all"]
    assert regimes("Re_1_chunk_0", "Re_1_chunk_1", "Re_5_chunk_0") == ["Re_1", "Re_1", "Re_5"]
    assert set(regimes(*(f"run_{number}" for number in range(99)))) == {"all"}


def test_models_that_resample_the_data_differently_are_not_compared():
    models = {method: Extrapolator() for method in ("average", "linear")}
    for method, sim in models.items():
        sim.binding = dataclasses.replace(sim.binding, grid=(3,), resampling=method)
    with pytest.raises(InputError, match="no truth in common"):
        make_plan(models, random_walks(), random_walks(), 2, None, None)


def test_climatology_draws_from_the_datasets_train_split_by_default(tmp_path, one_device):
    splits = {"train": np.full((1, 4, 8, 1), 5.0), "test": np.zeros((1, 4, 8, 1))}
    write_well(tmp_path / "data", splits, names=["u"], boundaries=["periodic"])
    scores = evaluate({"a": Extrapolator()}, open_well(tmp_path / "data", "test"), perturbation=0).scores
    np.testing.assert_allclose(scores["crps"].sel(model="climatology"), 5)
