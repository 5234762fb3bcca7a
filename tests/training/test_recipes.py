"""Beyond the paper's retrofit: rollouts in training, other forms of the CRPS, averaged weights, a frozen backbone."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.fft
from helpers import Extrapolator, as_vector, pretend_cudnn, random_walks, relative_error, seeded, small_model

from jaxretro import InputError, TrainConfig, Trajectory, load, retrofit, rollout, train
from jaxretro._util.costs import count_flops
from jaxretro.checkpoint import read_arrays, saved_steps
from jaxretro.core.noise import DiffusionConfig
from jaxretro.core.observation import Encoded, window_latents
from jaxretro.core.prediction import Prediction
from jaxretro.core.weights import named_arrays, with_arrays
from jaxretro.layers.building import as_denoiser
from jaxretro.scores.crps import almost_fair_crps
from jaxretro.scores.modes import to_modes
from jaxretro.training.config import at_equal_compute, matched_finetuning
from jaxretro.training.objectives import score, spectral_score
from jaxretro.training.plan import make_plan
from jaxretro.training.recipe import retrofit_config
from jaxretro.training.step import Metrics, Trainer
from jaxretro.training.unrolling import predict_unrolled
from jaxretro.training.validation import validate
from jaxretro.training.windows import TrainingWindows

RECIPE = {"unroll": 3, "unroll_share": 0.5, "spectral": 0.5, "fairness": 0.9, "ema": 0.3}
# On four devices, two share the samples and two the members.
RUN = RECIPE | {"steps": 8, "batch": 2, "backbone_rate": 1e-2, "noise_rate": 1e-2, "save_every": 1, "keep": 8}
KEYS = jax.random.split(jax.random.key(0), 2)


@pytest.fixture(scope="module")
def sim():
    return jax.jit(lambda key: retrofit(Extrapolator(), key=key))(jax.random.key(0))


def test_the_almost_fair_crps_is_its_formula():
    def by_pairs(x, y):
        spread = sum(jnp.abs(x[j] - x[k]) for j in range(4) for k in range(j)) / (4 * 3)
        return jnp.abs(x - y[None]).mean(axis=0) - (1 - (1 - 0.8) / 4) * spread

    def with_gradient(function):
        return jax.jit(jax.value_and_grad(lambda x: function(x, seeded("y", 9)).sum()))(seeded("x", 4, 9))

    actual = with_gradient(lambda x, y: almost_fair_crps(x, y, fairness=0.8))
    assert relative_error(as_vector(actual), as_vector(with_gradient(by_pairs))) < 1e-6


def test_modes_are_waves_on_periodic_axes_and_cosines_on_others():
    fields = seeded("fields", 2, 6, 5, 3)
    waves = np.fft.fft(scipy.fft.dct(fields, axis=2, norm="ortho"), axis=1, norm="ortho")
    modes = jax.jit(to_modes)(fields, np.array([True, False]))
    assert relative_error(modes, waves.real - waves.imag) < 1e-5
    assert np.linalg.norm(modes) == pytest.approx(np.linalg.norm(fields), rel=1e-5)


def test_only_the_spectral_term_sees_noise_of_the_wrong_scale():
    @jax.jit
    def scores(forecast, truth):
        prediction = Prediction(forecast, truth, jnp.ones((1, 1, 1, 1)))
        return score("crps", prediction).mean(), spectral_score(prediction, jnp.ones((len(truth), 1), bool)).mean()

    # At every point all are standard normal, but the truth is flat.
    flat = np.repeat(seeded("flat", 5, 4000, 1, 1, 1), 16, axis=3)
    right, rough = np.array([scores(x, flat[0]) for x in (flat[1:], seeded("rough", 4, 4000, 1, 16, 1))])
    assert rough[0] == pytest.approx(right[0], rel=0.05)
    assert right[1] == pytest.approx(right[0] / 4, rel=1e-4)
    assert rough[1] > 2 * right[1]


def test_masked_points_count_for_nothing_whatever_they_hold():
    weights = (seeded("mask", 2, 2, 6, 1) > 0).astype(np.float32)

    @jax.jit
    @jax.value_and_grad
    def loss(forecast, truth):
        prediction = Prediction(forecast, truth, weights)
        return (score("crps", prediction, 0.9) + spectral_score(prediction, None, 0.9)).sum()

    arrays = seeded("x", 3, *weights.shape), seeded("y", *weights.shape)
    clean, holed = loss(*arrays), loss(*(np.where(weights, array, np.nan) for array in arrays))
    np.testing.assert_array_equal(as_vector(holed), as_vector(clean))
    assert np.isfinite(as_vector(clean)).all()
    assert not np.any(np.asarray(clean[1]) * (1 - weights))


def test_windows_know_their_periodic_axes():
    data = [Trajectory(np.zeros((4, 2, 2, 1)), names=["u"], boundaries=ends) for ends in (["wall", "periodic"], None)]
    batch = TrainingWindows(Extrapolator(), data).unrolled(2).stack([0, 1]).window
    assert (batch.fields.shape[1], batch.periodic.tolist()) == (4, [[False, True], [False, False]])


@pytest.mark.parametrize("family", ["walrus", "poseidon"])
def test_the_first_unrolled_call_has_the_errors_of_a_single_one(family):
    sim, data = small_model(family)
    window = TrainingWindows(sim, data).unrolled(2).stack([0, 1]).window

    @jax.jit
    def errors(sim, window):
        noise = jax.vmap(lambda key: sim.draw_noise(jax.random.fold_in(key, 0), 2))(KEYS)
        single = sim.predict(window._replace(fields=window.fields[:, :-1]), noise, KEYS, False)
        both = (single, -1), (predict_unrolled(sim, window, KEYS, 2), 0)
        return [each.factor * (each.forecast - each.target[None])[:, :, frame] for each, frame in both]

    assert relative_error(*errors(sim, window)) < 1e-4


def test_lola_unrolls_cached_latents_as_it_rolls_out(probabilistic):
    sim, trajectory = probabilistic.sim, probabilistic.data[0]
    window = TrainingWindows(sim, [trajectory]).unrolled(2).stack([0]).window

    @jax.jit
    def unrolled(sim, window):
        latents = window_latents(sim, window)
        prediction = predict_unrolled(sim, Encoded(latents, *window[1:]), KEYS[:1], 2)
        context, _ = sim.encode(Encoded(latents[0, :1], window.conditions[0]))
        return sim.decode(context, prediction.forecast[1, 0]), prediction.target - latents[:, 1:]

    decoded, misalignment = unrolled(sim, window)
    assert relative_error(decoded, rollout(sim, trajectory[:1], 8, members=2, key=KEYS[0])[1]) < 1e-4
    assert not np.any(misalignment)


def test_on_a_mesh_the_loss_and_gradients_are_those_of_whole_rollouts(sim):
    plan = make_plan(sim, random_walks(), RUN | {"unroll_share": 1, "member_chunk": 1}, None)
    trainer, batch = plan.trainer(sim), plan.windows.stack([0, 9])

    def plain(arrays):
        def sample(fields, index):
            key = jax.random.split(jax.random.fold_in(trainer.key, index))[0]
            forecast = rollout(with_arrays(sim, arrays), Trajectory(fields[:2], names=["u"]), 3, members=4, key=key)
            modes = [jax.scipy.fft.dct(x, axis=x.ndim - 2, norm="ortho") for x in (forecast, fields[2:])]
            return almost_fair_crps(forecast, fields[2:], fairness=0.9) + 0.5 * almost_fair_crps(*modes, fairness=0.9)

        return jax.vmap(sample)(batch.window.fields, jnp.arange(2)).mean()

    arrays = {name: seeded(name, *x.shape) / 3 for name, x in named_arrays(sim).items()}
    actual = jax.jit(trainer.loss_and_gradients)(arrays, {}, trainer.key, batch)
    for ours, expected in zip(actual, jax.jit(jax.value_and_grad(plain))(arrays), strict=True):
        assert relative_error(as_vector(ours), as_vector(expected)) < 1e-4


@pytest.fixture(scope="module")
def run(sim, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, train(sim, random_walks(), RUN, validation=random_walks(seed=1), out=folder)


def metrics(folder, *keys):
    return [[json.loads(line).get(key) for key in keys] for line in (folder / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("saved", [3, 6])
def test_a_run_resumes_to_the_same_bits_on_either_side_of_the_switch(sim, run, tmp_path, saved):
    folder, trained = run
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns(f"[{saved + 1}-8]"))
    assert saved_steps(tmp_path)[-1] == saved
    resumed = train(sim, random_walks(), RUN | {"save_every": 8}, out=tmp_path)
    np.testing.assert_array_equal(as_vector(resumed), as_vector(trained))
    assert metrics(tmp_path, "step", "loss") == metrics(folder, "step", "loss")
    assert metrics(tmp_path, "network_calls") == [[2 * 4 * calls] for calls in (1, 2, 3, 4, 7, 10, 13, 16)]


@pytest.mark.parametrize(("fitting", "done", "saved"), [(0, 0, []), (1, 4, [3, 4])])
def test_an_unrolled_step_that_does_not_fit_loses_no_work(sim, tmp_path, monkeypatch, fitting, done, saved):
    fits = iter([True] * fitting)

    def step(self, state, batch):
        if batch.unrolled and not next(fits, False):
            raise RuntimeError("RESOURCE_EXHAUSTED")
        return state._replace(step=np.asarray(state.step) + 1), Metrics(1.0, 1.0, 1.0)

    monkeypatch.setattr(Trainer, "step", step)
    with pytest.raises(MemoryError, match="accumulation"):
        train(sim, random_walks(), RUN | {"save_every": 3}, out=tmp_path)
    assert (len(metrics(tmp_path, "step")), saved_steps(tmp_path)) == (done, saved)


def test_a_run_gives_and_validates_the_average_of_its_weights(sim, run):
    folder, trained = run
    plan = make_plan(sim, random_walks(), RUN | {"ema": 0}, random_walks(seed=1))
    like, average = make_plan(sim, random_walks(), RUN, None).trainer(sim).state_shapes.moments, named_arrays(sim)
    for step in range(8):
        stored, decay = (
            read_arrays(folder / f"checkpoints/{step + 1}/optimizer", like),
            min(0.3, (1 + step) / (10 + step)),
        )
        average = {name: decay * old + (1 - decay) * stored[f"unaveraged.{name}"] for name, old in average.items()}
    assert relative_error(as_vector(named_arrays(trained)), as_vector(average)) < 1e-6
    np.testing.assert_array_equal(as_vector(load(folder, like=sim)), as_vector(trained))
    trainer = plan.trainer(trained)
    expected = validate(plan, trainer, trainer.initial_state(trained), 8)["validation_loss"]
    assert metrics(folder, "validation_loss")[-1][0] == pytest.approx(expected, rel=1e-6)


def test_a_frozen_backbone_has_no_state_and_no_gradient(sim):
    def traced(noise_only):
        plan = make_plan(sim, random_walks(), {"batch": 4, "noise_only": noise_only}, None)
        return plan.trainer(sim).trace(*plan.batch_shapes())

    whole, frozen = traced(False), traced(True)
    branch = {name for name in named_arrays(sim) if name.startswith(("noise_embedding", "modulation"))}
    assert set(frozen.out_info[0].moments) == {"count", *(f"{m}.{name}" for m in ("mu", "nu") for name in branch)}
    # The kernels of 2 x 8, on a history that members share, and of 8 x 1: at 6 points of 4 windows of 4 members.
    assert count_flops(whole.jaxpr.jaxpr) - count_flops(frozen.jaxpr.jaxpr) == 2 * 6 * 4 * (2 * 8 + 4 * 8)


def test_the_unrolled_cudnn_step_lowers_for_a_gpu(probabilistic, monkeypatch):
    sim, data = probabilistic.sim, probabilistic.data
    pretend_cudnn(monkeypatch)
    plan = make_plan(sim, data, RUN | {"unroll": 2, "unroll_share": 1, "cache": True}, None)
    traced = plan.trainer(plan.sim.with_precision("mixed")).trace(*plan.batch_shapes())
    assert "__cudnn$fmhaSoftmaxBackward" in traced.lower(lowering_platforms=("cuda",)).as_text()


def test_a_recipe_keeps_the_papers_rates_and_compute(deterministic):
    paper, ours = (retrofit_config(deterministic.sim, "shear_flow", [], name) for name in ("paper", "calibrated"))
    assert (paper.steps, paper.unroll, paper.spectral, paper.fairness, paper.ema) == (51200, 1, 0, 1, 0)
    assert ours.unroll > 1
    assert ours.network_calls() <= 51200 * 32 * 4 < dataclasses.replace(ours, steps=ours.steps + 1).network_calls()
    assert matched_finetuning(ours).network_calls() == ours.network_calls()
    assert retrofit_config(deterministic.sim, "", ["steps=10", "unroll=5"], "calibrated").steps == 10
    assert at_equal_compute(TrainConfig(steps=1000, unroll=4, unroll_share=0.5)).steps == 400
    make_plan(Extrapolator(), random_walks(), matched_finetuning(TrainConfig(**RUN, noise_only=True)), None)
    with pytest.raises(InputError, match="no recipe 'best'; the choices are calibrated, paper"):
        retrofit_config(deterministic.sim, "", [], "best")


def test_settings_that_cannot_work_are_refused_before_anything_is_written(sim, deterministic, tmp_path):
    denoiser = jax.eval_shape(lambda lola: as_denoiser(lola, DiffusionConfig(), KEYS[0]), deterministic.sim)
    for model, settings, message in [
        (sim, {"unroll": 11}, "has 12 frames, but unroll=11 needs 13"),
        (sim, {"unroll": 4}, "has 5 frames, but unroll=4 needs 6"),
        (sim, {"spectral": 1, "objective": "mse"}, "the objective is mse"),
        (sim, {"noise_only": True, "noise_rate": 0}, "train nothing"),
        (sim, {"ema": 1}, "ema is 1"),
        (Extrapolator(), {"fairness": 0.9, "noise_only": True}, "takes fairness, noise_only, and this is a determin"),
        (denoiser, {"spectral": 1}, "takes spectral, and this is a diffusion"),
        (denoiser, {"unroll": 2}, "cannot be unrolled"),
    ]:
        with pytest.raises(InputError, match=message):
            train(model, random_walks(), settings, validation=random_walks(frames=5), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
