import importlib
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import Extrapolator, random_walks

import jaxretro

ROOT = Path(__file__).parents[1]


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module("retrofit_unet")


def test_the_example_is_short_and_is_the_one_in_the_manual():
    source = (ROOT / "examples/retrofit_unet.py").read_text()
    assert len([line for line in source.splitlines() if line]) < 40
    assert source[source.index("class ") : source.index("\n\n\ndef main")] in (ROOT / "docs/own_model.md").read_text()


def test_a_plain_unet_is_retrofitted_saved_loaded_and_evaluated(example, tmp_path, monkeypatch, one_device):
    monkeypatch.setattr(jaxretro, "evaluate", partial(jaxretro.evaluate, perturbation=0))  # one rollout less to compile
    evaluation = example.main(tmp_path, steps=100)
    assert evaluation.improvement("retrofitted", "base").low > 10
    assert evaluation.improvement("retrofitted", "climatology").low > 0


def test_wrapping_keeps_the_unets_function_and_flaxs_own_precision(example):
    def wrapped():
        unet = importlib.import_module("unet").UNet(1, 4, nnx.Rngs(0))
        return example.UNetSimulator(unet, jaxretro.Binding(channels=[jaxretro.Channel(name="height")]))

    rng = np.random.default_rng(0)
    sim = jax.tree.map(lambda like: rng.random(like.shape, np.float32), jax.eval_shape(wrapped))
    history = jaxretro.Trajectory(example.drifting_waves(1, seed=0)[0, :1], names=["height"])
    expected = jax.jit(type(sim.unet).__call__)(sim.unet, history.fields)
    np.testing.assert_allclose(jaxretro.rollout(sim.with_precision("mixed"), history, 1)[0], expected, rtol=1e-5)


def test_the_default_prediction_is_the_one_written_by_hand():
    sim, keys = jaxretro.retrofit(Extrapolator(), key=jax.random.key(0)), jax.random.split(jax.random.key(1), 2)
    window = jaxretro.Observation(np.stack([walk[:3].fields for walk in random_walks(2)]), None)
    noise = np.random.default_rng(0).standard_normal((2, 3, 32), np.float32)
    ours, theirs = (
        jax.jit(cls.predict, static_argnums=4)(sim, window, noise, keys, True)
        for cls in (jaxretro.Simulator, Extrapolator)
    )
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    longer = jaxretro.Observation(np.stack([walk[:4].fields for walk in random_walks(2)]), None)
    with pytest.raises(jaxretro.InputError, match="advance must give"):
        jax.eval_shape(lambda: jaxretro.Simulator.predict(sim, longer, noise, keys, True))
