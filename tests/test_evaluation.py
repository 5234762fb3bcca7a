import csv
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr
from helpers import Extrapolator, random_walks

from jaxretro import InputError, Trajectory, evaluate, retrofit, rollout
from jaxretro.evaluation.job import model_names
from jaxretro.evaluation.report import write_report
from jaxretro.scores import metrics
from jaxretro.weights import with_arrays


def test_scores_are_those_of_plain_rollouts_on_shared_frames(monkeypatch):
    monkeypatch.setattr("jaxretro.forecast._CHUNK_FRAMES", 4)
    names = ("u", "v")
    data = [*random_walks(1, frames=30, names=names), *random_walks(1, frames=17, names=names, seed=1)]
    fine = retrofit(Extrapolator(names, time_stride=2), key=jax.random.key(0))
    coarse = Extrapolator(names[::-1], time_stride=3)
    scores = evaluate({"fine": fine, "coarse": coarse}, data, members=3, seed=7).scores
    assert scores["lead"].values.tolist() == [6, 12, 18, 24]

    for index, (trajectory, leads) in enumerate(zip(data, (4, 2), strict=True)):
        truth, history = trajectory.fields[9::6], trajectory[:4]
        key = jax.random.fold_in(jax.random.key(7), index)
        forecasts = {
            "fine": rollout(fine, history, 3 * leads, members=3, key=key)[:, 2::3],
            "coarse": rollout(coarse, history, 2 * leads)[:, 1::2, :, ::-1],
            "persistence": np.repeat(history.fields[None, -1:], leads, axis=1),
        }
        for model, forecast in forecasts.items():
            for name, metric in {
                "crps": metrics.crps,
                "vrmse": metrics.vrmse,
                "ssr": metrics.spread_skill_ratio,
            }.items():
                actual = scores[name].sel(model=model)[index]
                np.testing.assert_allclose(actual[:leads], metric(forecast, truth), rtol=1e-4)
                assert np.isnan(actual[leads:]).all()


def test_climatology_is_calibrated_on_independent_frames():
    climate, data = (
        [Trajectory(frames, names=["u"]) for frames in np.random.default_rng(seed).normal(size=(8, 100, 400, 1))]
        for seed in (0, 1)
    )
    summary = {row[:2]: row.median for row in evaluate({"m": Extrapolator()}, data, climate=climate, steps=3).summary()}
    assert summary["climatology", "crps"] == pytest.approx(1 / np.sqrt(np.pi), rel=0.03)
    assert summary["persistence", "crps"] == pytest.approx(2 / np.sqrt(np.pi), rel=0.03)
    assert summary["climatology", "ssr"] == pytest.approx(1, rel=0.03)
    assert ("m", "ssr") not in summary


def test_a_diverged_forecast_is_not_averaged_away(tmp_path):
    sim = Extrapolator()
    evaluation = evaluate({"wild": with_arrays(sim, {"output.kernel": 1e9 * sim.output.kernel[...]})}, random_walks())
    assert np.isfinite(evaluation.scores["crps"].sel(model="wild", lead=1)).all()
    assert (evaluation.summary()[0].median, evaluation.diverged("wild")) == (np.inf, 4)
    write_report(evaluation, tmp_path)
    assert "non-finite values on 4 trajectories" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("grid", [(6,), (6, 4), (4, 3, 2)])
def test_report_holds_tables_and_pictures_and_names_stay_text(tmp_path, grid):
    field, model = "<script>$\\bad$", "=HYPERLINK(<b>)"
    sim = retrofit(Extrapolator((field,)), key=jax.random.key(0))
    evaluation = evaluate({model: sim}, random_walks(2, frames=5, grid=grid, names=(field,)), members=2)
    write_report(evaluation, tmp_path, "<i>")

    page = (tmp_path / "report.html").read_text()
    assert page.count("data:image/png;base64,") == 2
    assert not any(tag in page for tag in ("<script>", "<b>", "<i>"))
    header, first, *_ = csv.reader((tmp_path / "summary.csv").read_text().splitlines())
    assert header == ["model", "metric", "median", "low", "high"]
    assert first == [f"'{model}", "crps", *map(str, evaluation.summary()[0][2:])]
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "scores.nc"), evaluation.scores)
    with pytest.raises(InputError, match="already holds a report"):
        write_report(evaluation, tmp_path)


def test_models_that_cannot_be_compared_are_refused():
    with pytest.raises(InputError, match="a forecasts u, but b forecasts v"):
        evaluate({"a": Extrapolator(), "b": Extrapolator(("v",))}, random_walks())
    with pytest.raises(InputError, match="has 2 frames, but scoring one takes 3"):
        evaluate({"a": Extrapolator()}, random_walks(frames=2))


def test_models_are_named_after_their_folders():
    assert model_names([Path("ckpt/base"), Path("runs/rb")]) == ["base", "rb"]
    assert model_names([Path("a/run"), Path("b/run")]) == ["a/run", "b/run"]
    assert model_names([Path("a/climatology")]) == ["a/climatology"]


@pytest.mark.parametrize("count", [2, 5])  # with four devices: two for each trajectory, and one
def test_scores_do_not_depend_on_the_devices(count):
    models, data = {"model": retrofit(Extrapolator(), key=jax.random.key(0))}, random_walks(count)
    one, every = (evaluate(models, data, members=4, devices=devices) for devices in (jax.devices()[:1], None))
    np.testing.assert_allclose(every.scores.crps, one.scores.crps, rtol=1e-5)
