import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import jax
import numpy as np
import pytest
import xarray as xr
import yaml
from helpers import DATA, as_vector, relative_error, seeded

import jaxretro
from jaxretro._util.settings import parse, shipped
from jaxretro.cli import main
from jaxretro.cli.demo import DemoConfig
from jaxretro.layers.building import build

SCRIPTS = Path(__file__).parents[2] / "scripts"
WITHOUT = """
import sys

class Absent:
    def find_spec(self, name, *_):
        if name in {!r}:
            raise ModuleNotFoundError(name, name=name)

sys.meta_path.insert(0, Absent())
from jaxretro.cli import main
main()
"""


def in_a_process(*arguments, without):
    """Runs a command where the modules in `without` cannot be imported."""
    code = WITHOUT.format(without)
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    return subprocess.run(
        [sys.executable, "-c", code, *map(str, arguments)], env=environment, text=True, capture_output=True
    )


@pytest.fixture
def command(monkeypatch):
    """Runs a command here, and returns its error message or 0."""
    log = jaxretro.cli.logging.getLogger("jaxretro")
    for attribute in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, attribute, getattr(log, attribute))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["jaxretro", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code

    return run


def summary(report):
    rows = csv.DictReader((report / "summary.csv").read_text().splitlines())
    return {(row["model"], row["metric"]): float(row["median"]) for row in rows}


def losses(run):
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_convert_retrofit_rollout_evaluate(command, deterministic, tmp_path):
    base, run, data = tmp_path / "base", tmp_path / "run", deterministic.file
    assert command("convert", deterministic.run, base) == 0
    retrofit = ("retrofit", base, data, "--steps", 4, "--batch", 4, "noise.features=6", "noise_rate=1e-2")
    assert command(*retrofit, "--out", run) == 0
    assert yaml.safe_load((run / "config.yaml").read_text())["noise"]["features"] == 6

    alone = in_a_process(*retrofit, "--out", tmp_path / "alone", without=("torch",))
    assert (alone.returncode, "on 1 of 1 devices" in alone.stderr) == (0, True), alone.stderr
    assert relative_error(losses(tmp_path / "alone"), losses(run)) < 1e-4

    assert command("rollout", run, data, "--out", tmp_path / "f.nc", "--members", 3, "--steps", 14, "--start", 2) == 0
    written, trajectory = xr.load_dataset(tmp_path / "f.nc"), deterministic.data[0]
    expected = jaxretro.rollout(jaxretro.load(run), trajectory[:2], 14, members=3, key=jax.random.key(0))
    assert written["buoyancy"].dims == ("member", "time", "x", "y")
    assert relative_error(np.stack([written[name] for name in trajectory.names], axis=-1), expected) < 1e-5
    np.testing.assert_allclose(written["time"], trajectory.time[0] + np.diff(trajectory.time)[0] * np.arange(2, 16))

    few = "--members", 3, "--no-symmetries", "--perturbation", 0.1
    assert command("evaluate", base, run, "--data", data, "--out", tmp_path / "report", *few) == 0
    assert {model for model, _ in summary(tmp_path / "report")} == {
        "base",
        "run",
        "persistence",
        "climatology",
        "perturbed",
    }

    for arguments, message in [
        (("convert", deterministic.run, base), "already holds a checkpoint"),
        (("rollout", run, data, "--out", tmp_path / "f.nc"), "already holds a forecast"),
        (("rollout", run, data, "--out", tmp_path / "g.nc", "--trajectory", 9), "no trajectory 9"),
        (("rollout", run, data, "--out", tmp_path / "g.zarr"), "written as NetCDF"),
        (("evaluate", base, "--data", data, "--out", tmp_path / "report"), "already holds a report"),
        ((*retrofit, "--out", run, "--seed", 1), "its seed is 0, not 1"),
        ((*retrofit, "--out", run, "stepz=1"), "did you mean steps"),
        ((*retrofit, "--out", run, "steps"), "expected key=value"),
        (("retrofit", deterministic.run, data, "--out", tmp_path / "new"), "jaxretro convert"),
        (("simulate", "kolmogorov", tmp_path), "already exists"),
        (("demo", "--out", tmp_path), "already exists"),
        (retrofit, "--out"),
        ((*retrofit, "--out", run, "noise.featurs=1"), "did you mean noise.features"),
        (("train", "adopt", "--out", run), "adapt"),
    ]:
        error = command(*arguments)
        assert message in error
        assert "\n" not in error


def test_two_processes_train_like_one_and_either_resumes_the_other(command, probabilistic, tmp_path, capsys):
    jaxretro.save(probabilistic.sim, tmp_path / "base")
    config = tmp_path / "job.yaml"
    lines = [
        f"checkpoint: {tmp_path / 'base'}",
        f"data: {probabilistic.file}",
        "steps: 4e0",
        "batch: 2",
        "save_every: 2",
    ]
    config.write_bytes("\r\n".join([*lines, "noise_rate: 1e-2", "fsdp: true"]).encode("utf-8-sig"))
    launcher = [sys.executable, SCRIPTS / "launch.py", "2", "train", config, "--out", tmp_path / "two"]
    environment = os.environ | {
        "JAX_NUM_CPU_DEVICES": "2",
        "JAX_PLATFORMS": "cpu",
    }
    two = subprocess.run(launcher, env=environment, text=True, capture_output=True, timeout=300)
    assert (two.returncode, "of 2 processes (2 over samples x 2 over members" in two.stderr) == (0, True), two.stderr

    assert command("train", config, "--out", tmp_path / "one") == 0
    assert relative_error(losses(tmp_path / "two"), losses(tmp_path / "one")) < 1e-4
    shutil.rmtree(tmp_path / "two/checkpoints/4")
    assert command("train", config, "--out", tmp_path / "two") == 0
    assert relative_error(*(as_vector(jaxretro.load(tmp_path / name)) for name in ("two", "one"))) < 1e-4

    assert command("inspect", tmp_path / "two") == 0
    assert "step 4 of 4; checkpoints at 2, 4" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("dataset", "problems"),
    [
        ("shear_flow", ["Schmidt_1e-1.hdf5 (test) is a copy of trajectory 1 of"]),
        ("viscoelastic_instability", ["CAR.hdf5: frame 8 repeats frame 7"]),
        ("rayleigh_benard", []),
        ("acoustic_scattering_maze", []),
    ],
)
def test_inspect_finds_what_was_planted_and_nothing_else(command, dataset, problems, capsys):
    assert command("inspect", DATA / "well" / dataset) == bool(problems)
    found = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Problem")]
    assert all(problem in line for problem, line in zip(problems, found, strict=True))


def test_inspect_goes_on_past_a_nonfinite_frame(command, deterministic, tmp_path, capsys):
    with h5py.File(shutil.copyfile(deterministic.file, tmp_path / "bad.hdf5"), "a") as file:
        file["t0_fields/pressure"][0, 2] = np.inf
        for field in ("t0_fields/pressure", "t0_fields/buoyancy", "t1_fields/velocity"):
            file[field][0, 5] = file[field][0, 4]
    assert command("inspect", tmp_path / "bad.hdf5") == 1
    printed = capsys.readouterr().out
    assert "pressure has non-finite values in trajectory 0, first at frame 2" in printed
    assert "frame 5 repeats frame 4" in printed


def test_a_small_demo_runs_without_pytorch(tmp_path):
    sizes = "data={train: 4, valid: 4, test: 4, frames: 12, test_frames: 12, grid: 16}"
    result = in_a_process("demo", "--out", tmp_path, sizes, "base.steps=150", "retrofit.steps=50", without=("torch",))
    assert result.returncode == 0, result.stderr
    scores = summary(tmp_path / "report")
    assert {model for model, _ in scores} == {
        "base",
        "finetuned",
        "retrofitted",
        "persistence",
        "climatology",
        "perturbed",
    }
    assert scores["retrofitted", "crps"] < scores["finetuned", "crps"]
    assert np.mean(losses(tmp_path / "base")[-10:]) < losses(tmp_path / "base")[0] / 2
    stages = [yaml.safe_load((tmp_path / name / "config.yaml").read_text()) for name in ("finetuned", "retrofitted")]
    assert len({stage["steps"] * stage["batch"] * stage["members"] for stage in stages}) == 1


@pytest.mark.parametrize("family", ["walrus", "poseidon"])
def test_the_demos_other_backbones_take_its_data(family):
    config = parse(DemoConfig, shipped("demo/data") | shipped(f"demo/{family}") | {"family": family}, "demo")
    frames = seeded("vorticity", 3, config.data.grid, config.data.grid, 1)
    history = jaxretro.Trajectory(frames, names=["vorticity"], boundaries="periodic")

    def forecast(key):
        return jaxretro.rollout(
            jaxretro.retrofit(build(family, config.model, [history], key), key=key), history, 2, members=3
        )

    assert jax.eval_shape(forecast, jax.random.key(0)).shape == (3, 2, *frames.shape[1:])


def test_help_imports_nothing_heavy():
    assert "retrofit" in in_a_process("--help", without=("jax", "numpy")).stdout


def test_converting_without_pytorch_says_what_to_install(deterministic, tmp_path):
    result = in_a_process("convert", deterministic.run, tmp_path, without=("torch",))
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "pip install torch" in result.stderr
