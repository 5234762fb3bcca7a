import json
import shutil

import h5py
import jax
import numpy as np
import pytest
import yaml
from flax import nnx
from helpers import DATA, Extrapolator, as_vector, random_walks, relative_error, seeded

import jaxretro
from jaxretro import InputError, load, retrofit, rollout, save, train
from jaxretro._util.errors import DivergenceError
from jaxretro.checkpoint import saved_steps
from jaxretro.training import data_checksums
from jaxretro.training.recipe import retrofit_config
from jaxretro.training.run_folder import RunFolder
from jaxretro.training.step import Trainer

CONFIG = {"steps": 12, "batch": 8, "backbone_rate": 1e-2, "noise_rate": 1e-2, "save_every": 4, "validate_every": 6}


@pytest.fixture
def sim():
    return retrofit(Extrapolator(), key=jax.random.key(0))


def read_metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_training_on_the_crps_learns_the_true_spread(sim):
    before = as_vector(sim)
    trained = train(sim, random_walks(200), {"steps": 400, "batch": 32, "backbone_rate": 1e-2, "noise_rate": 1e-2})
    np.testing.assert_array_equal(as_vector(sim), before)
    history = random_walks(seed=1)[0][:2]
    assert rollout(sim, history, 1, members=500).std(axis=0).mean() < 0.01
    assert rollout(trained, history, 1, members=500).std(axis=0).mean() == pytest.approx(1, abs=0.2)


def test_an_interrupted_run_resumes_to_the_same_bits(sim, tmp_path, monkeypatch):
    def run(name):
        return train(sim, random_walks(), CONFIG, validation=random_walks(seed=1), out=tmp_path / name)

    whole, step = run("whole"), Trainer.step

    def interrupted(self, state, batch):
        if int(state.step) == 11:
            raise KeyboardInterrupt
        return step(self, state, batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "step", interrupted)
        run("broken")
    assert len(read_metrics(tmp_path / "broken")) > 8
    np.testing.assert_array_equal(as_vector(run("broken")), as_vector(whole))
    metrics = read_metrics(tmp_path / "broken")
    assert metrics == read_metrics(tmp_path / "whole")
    assert [line["step"] for line in metrics] == list(range(1, 13))
    assert [line["step"] for line in metrics if "validation_loss" in line] == [6, 12]
    best = min((6, 12), key=lambda step: metrics[step - 1]["validation_loss"])
    assert {int(path.name) for path in (tmp_path / "broken/checkpoints").iterdir()} == {8, 12, best}
    np.testing.assert_array_equal(as_vector(run("broken")), as_vector(whole))
    np.testing.assert_array_equal(as_vector(load(tmp_path / "whole", like=Extrapolator(seed=5))), as_vector(whole))


def test_a_folder_with_something_else_is_left_alone(sim, tmp_path):
    train(sim, random_walks(), CONFIG, out=tmp_path / "run")
    before = read_metrics(tmp_path / "run")
    other = retrofit(Extrapolator(seed=1), key=jax.random.key(0))
    for arguments, message in [
        ((sim, random_walks(), CONFIG | {"seed": 1}), "its seed is 0, not 1"),
        ((sim, random_walks(seed=1), CONFIG), "other data"),
        ((other, random_walks(), CONFIG), "another checkpoint"),
        ((retrofit(Extrapolator(), key=jax.random.key(1)), random_walks(), CONFIG), "another checkpoint"),
        ((retrofit(Extrapolator(time_stride=2), key=jax.random.key(0)), random_walks(), CONFIG), "another checkpoint"),
    ]:
        with pytest.raises(InputError, match=message):
            train(*arguments, out=tmp_path / "run")
    assert read_metrics(tmp_path / "run") == before
    (tmp_path / "config.yaml").write_text("mine: 1")
    with pytest.raises(InputError, match="already exists"):
        train(sim, random_walks(), CONFIG, out=tmp_path)


def test_a_run_resumes_only_on_the_same_data(sim, tmp_path):
    def run(data=None, validation=None, **changes):
        config = CONFIG | {"steps": 2} | changes
        train(sim, data or random_walks(), config, validation=validation or random_walks(seed=1), out=tmp_path)

    run()
    data, labelled, validation = random_walks(), random_walks(), random_walks(seed=1)
    data[1].fields[5, 3] += 1e-3
    labelled[2].scalars["Rayleigh"] = np.float32(1e8)
    validation[2].fields[0, 0] += 1e-3
    for arguments, message in [
        ({"data": data}, "given other data"),
        ({"data": labelled}, "given other data"),
        ({"validation": validation}, "validated on other data"),
        ({"validation_batches": 1}, "its validation_batches is 8"),
    ]:
        with pytest.raises(InputError, match=message):
            run(**arguments)
    run(validate_every=1)


def test_a_change_in_any_part_of_large_data_is_noticed(monkeypatch):
    monkeypatch.setattr(data_checksums, "_BLOCK_VALUES", 6)
    monkeypatch.setattr(data_checksums, "_MOST_VALUES", 6 * 8)
    checksums = {data_checksums.checksum_data(random_walks(), [])[0]}
    for changed in range(4):
        data = random_walks()
        data[changed].fields[...] += 1
        checksums.add(data_checksums.checksum_data(data, [])[0])
    assert len(checksums) == 5


def test_a_second_writer_is_refused(sim, tmp_path):
    with (
        RunFolder(tmp_path, jaxretro.TrainConfig(), sim, sim, random_walks()),
        pytest.raises(InputError, match="process"),
    ):
        train(sim, random_walks(), CONFIG, out=tmp_path)


def test_a_bad_frame_costs_no_training(deterministic, tmp_path):
    with h5py.File(shutil.copyfile(deterministic.file, tmp_path / "bad.hdf5"), "a") as file:
        file["t0_fields/pressure"][0, -2] = np.nan
    bad, sim = jaxretro.open_well(tmp_path / "bad.hdf5"), Extrapolator(("pressure",))
    with pytest.raises(InputError, match="non-finite"):
        train(sim, deterministic.data, CONFIG, validation=bad, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    with pytest.raises(InputError, match="non-finite"):
        train(sim, bad, {"batch": 1, "steps": 60}, out=tmp_path / "run")
    assert saved_steps(tmp_path / "run") == [len(read_metrics(tmp_path / "run"))]
    train(sim, deterministic.data, {"batch": 1, "steps": 60}, out=tmp_path / "run")  # with that frame mended
    assert saved_steps(tmp_path / "run")[-1] == 60


def test_models_that_training_would_silently_change_are_refused(sim):
    sim.again = sim.hidden
    with pytest.raises(InputError, match="two names"):
        train(sim, random_walks(), CONFIG)
    sim.again = nnx.Dropout(0.1, rngs=nnx.Rngs(0))
    with pytest.raises(InputError, match="random state"):
        train(sim, random_walks(), CONFIG)


def test_divergence_stops_the_run(sim, tmp_path):
    with pytest.raises(DivergenceError, match="non-finite"):
        train(sim, random_walks(), CONFIG | {"steps": 50, "backbone_rate": 1e30, "save_every": 50}, out=tmp_path)
    assert read_metrics(tmp_path)[-1]["grad_norm"] is None


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"noise_rat": 1}, r"unknown key noise_rat \(did you mean noise_rate"),
        ({"batch": 0}, "batch is 0"),
        ({"accumulation": 3}, "must divide"),
        ({"members": 1}, "at least 2"),
        ({"noise_rate": float("nan")}, "noise_rate"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(sim, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        train(sim, random_walks(), CONFIG | settings, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_short_trajectory_is_named(sim):
    with pytest.raises(InputError, match="stub has 2 frames, but 3"):
        train(sim, [*random_walks(), jaxretro.Trajectory(np.zeros((2, 6, 1)), names=["u"], source="stub")], CONFIG)


@pytest.mark.parametrize(
    ("dataset", "assignments", "expected"),
    [
        ("mine", [], (1e-4, 3e-4, None)),
        ("shear_flow", ["accumulation=2"], (1e-4, 3e-3, 2)),
        ("euler_multi_quadrants_openBC", [], (3e-5, 1e-4, None)),
        ("euler_multi_quadrants_openBC", ["batch=6", "noise_rate=1e-2"], (3e-5, 1e-2, None)),
    ],
)
def test_retrofit_defaults_are_the_papers(deterministic, dataset, assignments, expected):
    config = retrofit_config(deterministic.sim, dataset, assignments)
    assert (config.backbone_rate, config.noise_rate, config.accumulation) == expected
    assert (config.steps, config.members, config.noise.features) == (51200, 4, 32)


def test_a_checkpoint_carries_everything(cases, tmp_path):
    sim = retrofit(cases["euler_deterministic"].sim, key=jax.random.key(0), features=5, blocks="half")
    sim = sim.with_precision("mixed")
    save(sim, tmp_path)
    loaded = load(tmp_path)
    assert jax.tree.structure(loaded) == jax.tree.structure(sim)
    np.testing.assert_array_equal(as_vector(loaded), as_vector(sim))


def test_saving_replaces_only_a_checkpoint_and_only_when_asked(sim, tmp_path):
    save(Extrapolator(), tmp_path / "model")
    with pytest.raises(InputError, match="already holds"):
        save(sim, tmp_path / "model")
    with pytest.raises(InputError, match="already exists"):
        save(sim, tmp_path, overwrite=True)
    save(sim, tmp_path / "model", overwrite=True)
    assert load(tmp_path / "model", like=Extrapolator()).is_probabilistic
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_checkpoint_that_cannot_be_opened_says_why(tmp_path):
    save(Extrapolator(), tmp_path)
    with pytest.raises(InputError, match="like=model"):
        load(tmp_path)
    with pytest.raises(InputError, match="another model"):
        load(tmp_path, like=Extrapolator(names=("u", "v")))
    shutil.rmtree(tmp_path / "weights")
    with pytest.raises(InputError, match="damaged"):
        load(tmp_path, like=Extrapolator())
    (tmp_path / "model.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        load(tmp_path)


def test_a_run_of_format_1_opens_and_resumes(deterministic, tmp_path):
    stored = DATA / "format_1"
    expected = np.load(stored / "expected.npz")
    forecast = rollout(
        load(stored / "run").with_precision("highest"), deterministic.history, 2, noise=expected["noise"]
    )
    np.testing.assert_allclose(forecast, expected["forecast"], atol=1e-5)

    run = shutil.copytree(stored / "run", tmp_path / "run")
    recorded = yaml.safe_load((run / "config.yaml").read_text())
    config = {key: recorded[key] for key in ("steps", "batch", "members", "save_every", "precision")}
    train(retrofit(deterministic.sim, key=jax.random.key(1)), deterministic.data, config, out=run)
    np.testing.assert_allclose([line["loss"] for line in read_metrics(run)], expected["losses"], rtol=1e-4)


@pytest.mark.parametrize("family", ["walrus", "poseidon"])
def test_a_checkpoint_of_format_1_gives_its_forecast(family):
    history = jaxretro.Trajectory(seeded("history", 2, 32, 32, 1), names=["vorticity"], boundaries="periodic")
    forecast = rollout(load(DATA / "format_1" / family).with_precision("highest"), history, 1, members=2)
    assert relative_error(forecast, np.load(DATA / "format_1" / f"{family}.npy")) < 1e-5
