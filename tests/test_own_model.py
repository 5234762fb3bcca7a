import importlib
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx
from helpers import Extrapolator, random_walks

import jaxretro
from jaxretro.training.plan import make_plan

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
    theirs = theirs._replace(weights=theirs.weights.repeat(2, axis=0))  # by default each window has its own
    for actual, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-6)
    longer = jaxretro.Observation(np.stack([walk[:4].fields for walk in random_walks(2)]), None)
    with pytest.raises(jaxretro.InputError, match="advance must give"):
        jax.eval_shape(lambda: jaxretro.Simulator.predict(sim, longer, noise, keys, True))


class Persistence(jaxretro.Simulator):
    def __init__(self):
        binding = jaxretro.Binding(channels=[jaxretro.Channel(name="u", std=2.0)])
        super().__init__(binding, history_length=1, frames_per_call=1, window_length=2)

    def encode(self, history):
        return None, self.binding.normalise(history.fields[-1])

    def advance(self, context, state, noise):
        return state, state[:, None]


class Masked(Persistence):
    def loss_weights(self, context, target):
        return np.array([[1], [0]])


class Rescaled(Persistence):
    def encode(self, history):
        return history.fields.max(), history.fields[-1] / history.fields.max()

    def decode(self, context, frames):
        return context * frames


class InOwnUnits(Persistence):
    def encode(self, history):
        return None, self.to_latent(history.fields)[-1]

    def to_latent(self, fields):
        return fields / 100

    def decode(self, context, frames):
        return 100 * frames


#: Two points, which rise by 2 and by 10 in each frame.
RAMPS = [jaxretro.Trajectory(100 + np.outer(range(3), [2, 10])[..., None], names=["u"])]
UNROLLED = {"steps": 2, "batch": 4, "unroll": 2}


@pytest.mark.parametrize(("model", "error"), [(Persistence, 3), (Masked, 1), (Rescaled, 3), (InOwnUnits, 0.06)])
def test_both_stages_keep_a_models_own_weights_and_units(model, error):
    plan, keys = make_plan(model(), RAMPS, UNROLLED, None), jax.random.key(0)[None]
    losses = jax.jit(lambda batches: [plan.loss(plan.sim, batch, keys)[0] for batch in batches])
    np.testing.assert_allclose(losses([stage.windows.stack([0]) for stage in plan.stages]), [error, 1.5 * error], 1e-5)


def test_an_own_predict_is_not_unrolled_without_its_weights(tmp_path):
    class Halved(Persistence):
        def predict(self, *arguments):
            return super().predict(*arguments)._replace(weights=np.array([[[[1], [0]]]]))

    with pytest.raises(jaxretro.InputError, match="Define `loss_weights`"):
        jaxretro.train(Halved(), RAMPS, UNROLLED, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


class Normed(Extrapolator):
    def __init__(self, running):
        super().__init__()
        self.norm, self.running = nnx.BatchNorm(1, rngs=nnx.Rngs(0)), running

    def predict(self, window, *arguments):
        return super().predict(window._replace(fields=self.norm(window.fields, self.running)), *arguments)


def test_batchnorm_is_refused_only_where_it_runs_in_training_mode(tmp_path):
    plan = make_plan(Normed(running=True), random_walks(), {"batch": 4}, None)
    assert plan.trainer(plan.sim).trace(*plan.batch_shapes()).out_info[1].loss.shape == ()
    with pytest.raises(jaxretro.InputError, match="BatchNorm in training mode"):
        jaxretro.train(Normed(running=None), random_walks(), {"batch": 4}, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_model_with_random_state_is_retrofitted_for_rollouts():
    sim = Extrapolator()
    sim.dropout = nnx.Dropout(0.1, deterministic=True, rngs=nnx.Rngs(0))
    sim = jaxretro.retrofit(sim, key=jax.random.key(0))
    assert jax.eval_shape(lambda sim: jaxretro.rollout(sim, random_walks()[0], 2, members=3), sim).shape == (3, 2, 6, 1)
