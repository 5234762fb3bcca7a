"""A run loses nothing to signals, kills, full disks or divergence."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import Extrapolator, as_vector, random_walks, scaled

from jaxretro import load, retrofit, train
from jaxretro._util.errors import DivergenceError
from jaxretro.checkpoint import saved_steps
from jaxretro.training.step import Trainer

CONFIG = {"steps": 30, "batch": 4, "backbone_rate": 1e-2, "noise_rate": 1e-2, "save_every": 4}
RUN = f"""
import sys, jax, jaxretro
from helpers import Extrapolator, random_walks
sim = jaxretro.retrofit(Extrapolator(), key=jax.random.key(0))
jaxretro.train(sim, random_walks(), {CONFIG} | {{"steps": 14, "save_every": 1}}, out=sys.argv[1])
"""


def run(out, validation=None, **changes):
    sim = retrofit(Extrapolator(), key=jax.random.key(0))
    return train(sim, random_walks(), CONFIG | changes, validation=validation, out=out)


def lines(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def weights(out):
    return as_vector(load(out, like=Extrapolator()))


def before_step(monkeypatch, change):
    step = Trainer.step
    monkeypatch.setattr(
        Trainer, "step", lambda self, state, batch: step(self, *change(int(state.step) + 1, state, batch))
    )


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    run(out)
    return out


@pytest.mark.parametrize(("number", "error"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_a_signal_saves_and_exits(whole, tmp_path, monkeypatch, number, error):
    def signalled(step, *arguments):
        if step == 7:
            signal.raise_signal(number)
        return arguments

    handler = signal.getsignal(number)
    before_step(monkeypatch, signalled)
    with pytest.raises(error):
        run(tmp_path)
    assert (saved_steps(tmp_path), signal.getsignal(number)) == ([4, 7], handler)
    np.testing.assert_array_equal(as_vector(run(tmp_path)), weights(whole))
    assert lines(tmp_path) == lines(whole)


def test_a_run_killed_while_it_saves_ends_with_the_same_bits(tmp_path):
    def start(name):
        environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1]), "JAX_NUM_CPU_DEVICES": "1"}
        return subprocess.Popen([sys.executable, "-c", RUN, tmp_path / name], env=environment)

    assert start("whole").wait() == 0
    for delay in np.random.default_rng(0).uniform(0, 0.1, 2):
        process, done = start("killed"), max(saved_steps(tmp_path / "killed"), default=0)
        while process.poll() is None and not (tmp_path / f"killed/checkpoints/{done + 2}").exists():
            time.sleep(0.005)
        time.sleep(delay)
        process.kill()
        assert process.wait() == -signal.SIGKILL
    assert start("killed").wait() == 0
    np.testing.assert_array_equal(weights(tmp_path / "killed"), weights(tmp_path / "whole"))
    assert lines(tmp_path / "killed") == lines(tmp_path / "whole")
    assert sorted(path.name for path in (tmp_path / "killed/checkpoints").iterdir()) == ["13", "14"]


def test_a_full_disk_leaves_earlier_checkpoints_whole(whole, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)

    def full_in_the_second_save(folder):
        return usage._replace(free=0) if saved_steps(tmp_path) and (folder / "weights").exists() else usage

    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr(shutil, "disk_usage", full_in_the_second_save)
        run(tmp_path, keep=1)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["4"]
    np.testing.assert_array_equal(as_vector(run(tmp_path)), weights(whole))


def test_weights_that_diverge_never_replace_the_last_good_checkpoint(tmp_path, monkeypatch):
    def ruined(step, state, batch):
        return state, scaled(batch, np.nan) if step == 2 or step > 8 else batch

    before_step(monkeypatch, ruined)
    with pytest.raises(DivergenceError, match=r"last good checkpoint is .*4"):
        run(tmp_path, keep=1)
    assert saved_steps(tmp_path) == [4]
    assert [line.get("skipped") for line in lines(tmp_path)[:10]] == [None, *[1] * 7, 2, 3]


def test_a_run_that_diverges_in_its_last_steps_does_not_pass_for_finished(tmp_path, monkeypatch):
    before_step(
        monkeypatch,
        lambda step, state, batch: (state, scaled(batch, np.nan if step > 24 else 1)),
    )
    with pytest.raises(DivergenceError):
        run(tmp_path)
    assert saved_steps(tmp_path) == [16, 20]


def test_the_best_checkpoint_is_kept_beside_the_last(tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "mean_loss", lambda self, loss, state, *_: abs(int(state.step) - 10.0))
    run(tmp_path, random_walks(seed=1), validate_every=5, keep=1)
    assert saved_steps(tmp_path) == [10, 30]
    np.testing.assert_array_equal(weights(tmp_path / "best"), weights(tmp_path / "checkpoints/10"))


def test_running_out_of_memory_names_what_would_help(tmp_path, monkeypatch):
    before_step(monkeypatch, lambda *_: jax.numpy.zeros(2**50, np.uint8).block_until_ready())
    with pytest.raises(MemoryError, match=r"accumulation.*remat=blocks"):
        run(tmp_path)


@pytest.mark.parametrize("damaged", ["model.json", "weights/_METADATA", "optimizer/ocdbt.process_0/d/*"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(whole, tmp_path, damaged):
    out = shutil.copytree(whole, tmp_path / "run[2]\\ *")
    shutil.rmtree(out / "checkpoints/30")
    shutil.copytree(out / "checkpoints/28", out / "checkpoints/29")
    (out / "checkpoints/28/notes.txt").write_text("mine")
    for file in (out / "checkpoints/29").glob(damaged):
        file.write_bytes(b"")
    if damaged == "model.json":
        np.testing.assert_array_equal(weights(out), weights(out / "checkpoints/28"))
    np.testing.assert_array_equal(as_vector(run(out, keep=1)), weights(whole))
    assert lines(out) == lines(whole)
    assert saved_steps(out) == [30]
    assert [path.name for path in (out / "checkpoints/28").iterdir()] == ["notes.txt"]
