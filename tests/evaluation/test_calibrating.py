import dataclasses
import json
import shlex
from pathlib import Path

import jax
import numpy as np
import pytest
import xarray as xr
from helpers import Extrapolator, Walker, random_walks, walks

import jaxretro
from jaxretro import Channel, InputError, Trajectory, calibrate, forecast_dataset, rollout
from jaxretro.cli.commands import app
from jaxretro.core.calibration import say_once
from jaxretro.evaluation.calibrating_sums import Sums

#: Too little spread in u, and too much in v.
FLAWED = Walker((0.5, 2.0))
VALID, TEST = walks(10, 5, 256), walks(10, 5, 256, seed=1)


@pytest.fixture(autouse=True)
def _as_a_new_process():
    say_once.cache_clear()


@pytest.fixture(scope="module")
def calibrated():
    return calibrate(FLAWED, VALID, members=8)


def coverage(dataset, name):
    truth = dataset[f"{name}_truth"]
    return ((dataset[f"{name}_lower"] <= truth) & (truth <= dataset[f"{name}_upper"])).mean(["trajectory", "x"])


def changed(trajectory, fields=None, **options):
    return Trajectory(trajectory.fields if fields is None else fields, names=trajectory.names, **options)


@pytest.mark.parametrize("members", [8, 3])
def test_too_little_and_too_much_spread_are_repaired_at_any_size(calibrated, members):
    options = {"members": members, "truth": True, "mean": True, "spread": True, "intervals": (0.5, 0.9)}
    dataset = forecast_dataset(calibrated, TEST, **options)
    for name in "uv":
        np.testing.assert_allclose(coverage(dataset, name), [[0.5] * 4, [0.9] * 4], atol=0.035)
        error, variance = ((dataset[f"{name}_mean"] - dataset[f"{name}_truth"]) ** 2), dataset[f"{name}_spread"] ** 2
        assert abs(variance.mean() * (1 + 1 / members) / error.mean() - 1) < 0.08


def test_the_factors_are_the_known_laws(calibrated):
    # The mean of 8 members errs by 1 + size² / 8 in variance, and their spread claims size² (1 + 1 / 8).
    expected = [np.sqrt((1 + size**2 / 8) / (size**2 * 9 / 8)) for size in (0.5, 2)]
    np.testing.assert_allclose(calibrated.calibration.spread, [expected] * 4, rtol=0.05)
    assert FLAWED.calibration is None


def test_chunks_devices_and_later_leads_take_their_own_factors(calibrated):
    spread = ((1.0, 2.0), (2.0, 1.0), (3.0, 0.5), (4.0, 0.25))
    sim = FLAWED.with_calibration(dataclasses.replace(calibrated.calibration, spread=spread))
    raw = np.asarray(rollout(FLAWED, TEST[0], 6, members=8))
    expected = raw.mean(0) + np.array([*spread, spread[-1], spread[-1]])[:, None] * (raw - raw.mean(0))
    np.testing.assert_allclose(rollout(sim, TEST[0], 6, members=8), expected, atol=1e-4)
    chunks = jaxretro.stream(sim.with_limits(member_chunk=1), TEST[0], 6, members=8, chunk=3, devices=jax.devices())
    np.testing.assert_allclose(np.concatenate(list(chunks), axis=1), expected, atol=1e-4)


def test_a_logarithms_field_stays_positive_and_a_blow_up_stays_alone(calibrated):
    channels = (Channel(name="u", transform="log"), Channel(name="v"))
    calibration = dataclasses.replace(calibrated.calibration, channels=channels)
    members = np.random.default_rng(0).lognormal(sigma=2, size=(8, 1, 50, 2)).astype(np.float32)
    members[3, :, 7] = np.nan
    corrected = jax.jit(calibration.rescale)(members, np.array([1]))
    np.testing.assert_array_equal(np.isnan(corrected), np.isnan(members))
    assert np.nanmin(corrected[..., 0]) > 0
    assert np.nanmin(jax.jit(calibration.interval)(corrected, np.array([1]))[0][..., 0]) > 0


def test_cells_count_by_their_size_and_solid_ones_not_at_all():
    points, solid = np.append(np.arange(128) / 1e3, 1 + np.arange(128)), np.arange(256) % 8 == 0
    scale = np.where(points < 0.5, 3, 1)[:, None]
    data = [changed(each, each.fields * scale, coordinates={"x": points}, solid=solid) for each in VALID]
    np.testing.assert_allclose(calibrate(Walker(), data, members=8, starts=3, steps=2).calibration.spread, 1, atol=0.07)


@pytest.mark.parametrize(("between", "most"), [(0, 0.905), (0.5, 0.92), (20, 0.92)])
def test_the_promise_holds_however_much_trajectories_differ(between, most):
    rng, repeats, cells = np.random.default_rng(0), 400, 100

    def scores():
        sizes = np.exp(rng.normal(size=(1, repeats)) * between / (1 + between))
        return sizes * np.abs(rng.normal(size=(cells, repeats))) ** (1 / (1 + between))

    sums = Sums(9, 1, np.zeros(repeats))
    for trajectory in range(9):
        sums.add(trajectory, 0, scores(), np.ones((cells, repeats)), np.full(cells, 1 / cells))
    bounds = sums.bounds(0.9, 1)
    assert 0.89 < np.mean([scores() <= bounds for _ in range(20)]) < most


def test_it_says_when_trajectories_are_too_few(caplog):
    caplog.set_level("INFO")
    calibrate(FLAWED, VALID[:4], members=8)
    assert "4 validation trajectories are too few for the conformal promise, which takes 9 for 90%" in caplog.text
    assert "marginal" in caplog.text
    caplog.clear()
    calibrate(FLAWED, VALID[:9], members=8)
    assert ("too few" in caplog.text, "take more: 19 for 95%" in caplog.text) == (False, True)


def test_a_field_without_spread_still_gets_an_interval():
    sim = calibrate(Walker((1.0, 0.0)), VALID, members=8)
    assert {row[1] for row in sim.calibration.spread} == {1}
    assert abs(coverage(forecast_dataset(sim, TEST, members=8, truth=True), "v").mean() - 0.9) < 0.03


def test_a_blow_up_ends_the_fit(caplog):
    class Doomed(Walker):
        def decode(self, context, frames):
            return jax.numpy.where(abs(frames) > 12, np.inf, frames)

    data = [changed(each, each.fields - each.fields[:1]) for each in VALID]
    assert 1 <= calibrate(Doomed((2.0, 1.0)), data, members=8).calibration.leads < 4
    assert "so the fit ends before that" in caplog.text
    with pytest.raises(InputError, match="blows up in its first step"):
        calibrate(Walker((1.0, np.inf)), VALID, members=8)


def test_it_is_applied_only_where_it_holds(calibrated, caplog):
    def timed(interval):
        return changed(TEST[0], time=interval * np.arange(5))

    calibration = dataclasses.replace(calibrated.calibration, step=1.0)
    paced = Walker(interval=1.0).with_calibration(calibration)
    assert paced.bind(timed(0.5)).calibration_for(timed(0.5)) == calibration
    assert FLAWED.with_calibration(calibration).calibration_for(timed(0.5)) is None
    assert "fitted for steps of 1, and these are 0.5" in caplog.text
    assert calibrated.calibration_for(TEST[0], symmetries=True) is None
    assert calibrated.with_binding(dataclasses.replace(FLAWED.binding, time_stride=2)).calibration_for(TEST[0]) is None
    assert calibrated.with_binding(jaxretro.Binding(channels=(Channel(name="w"),))).calibration is None
    with pytest.raises(InputError, match="calibrate again with that level"):
        forecast_dataset(calibrated, TEST, intervals=0.7)


@pytest.mark.usefixtures("one_device")
def test_a_free_ensemble_is_calibrated_until_it_is_trained(tmp_path):
    data = random_walks(3, 5)
    with pytest.raises(InputError, match="no spread to calibrate"):
        calibrate(Extrapolator(), data)
    sim = calibrate(Extrapolator(), data, members=4, perturbation=0.3, climate=data)
    jaxretro.save(sim, tmp_path / "model")
    assert jaxretro.load(tmp_path / "model", like=Extrapolator()).calibration == sim.calibration
    dataset = forecast_dataset(sim, data, members=4, climate=data)
    assert "u_lower" in dataset
    streamed = next(jaxretro.stream(sim, data[0][:2], 3, members=4, climate=data))
    np.testing.assert_array_equal(streamed[..., 0], dataset["u"][0])
    assert "u_lower" not in forecast_dataset(sim, data, members=4, climate=data, perturbation=0.1)
    assert jaxretro.retrofit(sim, key=jax.random.key(0)).calibration is None
    assert jaxretro.train(sim, data, {"steps": 1, "batch": 1}).calibration is None


@pytest.mark.usefixtures("one_device")
def test_the_command_harms_nothing(tmp_path, monkeypatch, capsys):
    def command(line):
        app(shlex.split(line), standalone_mode=False)

    def files(folder):
        return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}

    monkeypatch.chdir(tmp_path)
    load = jaxretro.checkpoint.load_on_host
    monkeypatch.setattr("jaxretro.checkpoint.load_on_host", lambda path: load(path, like=FLAWED))
    Path("run/checkpoints").mkdir(parents=True)
    Path("run/config.yaml").touch()
    for path in ("model", "run/checkpoints/7"):
        jaxretro.save(FLAWED, path)
    fields, about = np.stack([each.fields for each in VALID]), {"names": ["u", "v"], "boundaries": ["periodic"]}
    jaxretro.write_well("data", {"train": fields[:1], "valid": fields[:3], "test": fields[:1]}, **about)
    jaxretro.write_well("unsplit", {"train": fields[:1], "test": fields[:1]}, **about)

    before = files("run") | files("model")
    command("calibrate run data --out new --members 8 --level 0.7")
    command("calibrate model data --out model --members 8 --level 0.7")
    after = files("run") | files("model")
    assert {path for path in after if after[path] != before.get(path)} == {Path("model/model.json")}
    assert json.loads(Path("new/model.json").read_text()) == json.loads(Path("model/model.json").read_text())
    for line, message in [
        ("run data --out run --overwrite", "is a run folder"),
        ("run data --out run/checkpoints/7 --overwrite", "part of a run folder"),
        ("model data --out model", "calibrated already"),
        ("model data --out new", "already holds a checkpoint"),
        ("model data --out data --overwrite", "already exists"),
        ("model unsplit --out other", "no validation split"),
        ("model data --out model --overwrite --level 90", "between 0 and 1"),
    ]:
        with pytest.raises(InputError, match=message):
            command(f"calibrate {line}")
    assert files("run") | files("model") == after

    command("inspect model")
    assert "Calibration: fitted up to lead 4 on 3 trajectories and 8 members" in capsys.readouterr().out
    command("rollout model data --out f.nc --members 8")
    command("rollout model data --out raw.nc --members 8 --no-calibration")
    corrected, raw = xr.load_dataset("f.nc"), xr.load_dataset("raw.nc")
    assert ("u_lower" in corrected, "u_lower" in raw) == (True, False)
    assert (corrected["u"].std("member") > 1.5 * raw["u"].std("member")).all()
