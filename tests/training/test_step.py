import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import Extrapolator, as_vector, pretend_cudnn, random_walks, relative_error, scaled, small_model
from jax.sharding import Mesh

from jaxretro import TrainConfig, retrofit
from jaxretro._util.costs import count_flops
from jaxretro.backbones.lola import Lola
from jaxretro.core.members import MEMBERS
from jaxretro.core.prediction import Prediction
from jaxretro.core.weights import named_arrays
from jaxretro.training.auto_precision import choose_precision
from jaxretro.training.batches import batches
from jaxretro.training.estimate import estimate
from jaxretro.training.mesh import SAMPLES, make_mesh
from jaxretro.training.objectives import WindowLoss, score
from jaxretro.training.optimizer import epoch_factors, rate_factor
from jaxretro.training.step import Trainer
from jaxretro.training.windows import TrainingWindows

LOSS = WindowLoss("crps", members=4)


def first_batch(sim, data, size=8):
    return next(iter(batches(TrainingWindows(sim, data), size, 0, range(1))))


def gradients(sim, batch, mesh=(1, 1), **settings):
    if jax.default_backend() != "cpu" and jax.device_count() < np.prod(mesh):
        pytest.skip("too few accelerators")
    mesh = Mesh(np.reshape(jax.devices()[: np.prod(mesh)], mesh), (SAMPLES, MEMBERS))
    trainer = Trainer(sim, LOSS, TrainConfig(batch=len(batch.window.fields), **settings), mesh)
    parameters = trainer.initial_state(sim).parameters
    return jax.device_get(jax.jit(trainer.loss_and_gradients)(parameters, trainer.frozen, trainer.key, batch))


@pytest.fixture(scope="module")
def batch(probabilistic):
    return first_batch(probabilistic.sim, probabilistic.data)


@pytest.fixture(scope="module")
def on_one_device(probabilistic, batch):
    return gradients(probabilistic.sim, batch)


def test_loss_and_gradients_do_not_depend_on_the_layout(probabilistic, batch, on_one_device):
    sim = probabilistic.sim.with_limits(member_chunk=1, frame_chunk=3, remat="blocks")
    loss, gradient = gradients(sim, batch, (2, 2), accumulation=2, fsdp=True)
    assert relative_error(loss, on_one_device[0]) < 1e-4
    for name, expected in on_one_device[1].items():
        assert relative_error(gradient[name], expected) < 1e-4, name


@pytest.mark.parametrize("family", ["walrus", "poseidon"])
def test_nor_do_they_with_jitter_and_drop_path(family):
    sim, data = small_model(family)
    batch = first_batch(sim, data, 2)
    for actual, expected in zip(gradients(sim, batch, (2, 2), fsdp=True), gradients(sim, batch), strict=True):
        assert relative_error(as_vector(actual), as_vector(expected)) < 1e-4


@pytest.mark.parametrize(
    ("batch", "members", "accumulation", "shape"),
    [(8, 4, 1, (4, 1)), (2, 4, 1, (2, 2)), (1, 2, 1, (1, 2)), (6, 4, 2, (1, 4)), (3, 1, 1, (3, 1))],
)
def test_the_mesh_uses_as_many_devices_as_it_can(batch, members, accumulation, shape):
    if jax.device_count() != 4:
        pytest.skip("written for four devices")
    assert make_mesh(TrainConfig(batch=batch, members=members, accumulation=accumulation)).devices.shape == shape


def test_dropout_is_on_in_training_only_and_differs_between_members(probabilistic, batch):
    predict = jax.jit(Lola.predict, static_argnums=4)
    noise, keys = jnp.zeros((8, 2, 8)), jax.random.split(jax.random.key(0), 8)
    assert relative_error(*predict(probabilistic.sim, batch.window, noise, keys, False).forecast) < 1e-6
    assert relative_error(*predict(probabilistic.sim, batch.window, noise, keys, True).forecast) > 1e-3


def test_mixed_precision_gradients_are_close_on_a_mesh(probabilistic, batch, on_one_device):
    loss, gradient = gradients(probabilistic.sim.with_precision("mixed"), batch, (4, 1))
    assert relative_error(loss, on_one_device[0]) < 1e-2
    assert relative_error(as_vector(gradient), as_vector(on_one_device[1])) < 5e-2


def traced_step(sim, batch):
    config = TrainConfig(batch=8, members=4, accumulation=4)
    return Trainer(sim, LOSS, config, make_mesh(config)).trace(batch)


@pytest.mark.parametrize("family", ["lola", "walrus", "poseidon"])
def test_the_cudnn_step_lowers_for_a_gpu(probabilistic, family, monkeypatch):
    """As far as a CPU can check: the kernel's types fit `shard_map`, the scan and rematerialisation."""
    sim, data = (probabilistic.sim, probabilistic.data) if family == "lola" else small_model(family)
    pretend_cudnn(monkeypatch)
    traced = traced_step(sim.with_precision("mixed"), first_batch(sim, data))
    assert "SoftmaxBackward" in traced.lower(lowering_platforms=("cuda",)).as_text()
    counted = count_flops(traced.jaxpr.jaxpr)
    monkeypatch.setattr("jaxretro._util.costs._PRODUCTS", {"dot_general"})
    assert counted > count_flops(traced.jaxpr.jaxpr)


def test_the_program_does_not_grow_with_depth(probabilistic, batch):
    def size(blocks):
        config = probabilistic.sim.config
        config = dataclasses.replace(config, transformer=dataclasses.replace(config.transformer, blocks=blocks))
        shapes = jax.eval_shape(
            lambda: retrofit(Lola(config, probabilistic.sim.binding, nnx.Rngs(0)), key=jax.random.key(0))
        )
        sim = jax.tree.map(lambda shape: np.zeros(shape.shape, shape.dtype), shapes)
        return traced_step(sim, batch).lower().as_text().count("stablehlo.")

    assert size(12) == pytest.approx(size(6), rel=0.02)


def test_masks_follow_upstreams_distribution(probabilistic):
    masks = np.asarray(jax.jit(jax.vmap(probabilistic.sim.draw_mask))(jax.random.split(jax.random.key(0), 40_000)))
    expected = np.bincount(1 + np.random.default_rng(0).poisson(1, 10**6) % 4) / 10**6
    np.testing.assert_allclose(np.bincount(masks.sum(axis=1)) / len(masks), expected, atol=0.01)
    assert masks[:, 0].mean() == pytest.approx(0.66, abs=0.01)
    assert (np.diff(masks).sum(axis=1) == 1).all()


def small_trainer(**settings):
    sim, config = retrofit(Extrapolator(), key=jax.random.key(0)), TrainConfig(batch=8, **settings)
    return sim, Trainer(sim, WindowLoss("mse", members=3), config, make_mesh(config)), first_batch(sim, random_walks())


def test_a_step_reuses_the_states_memory_but_not_the_simulators():
    sim, trainer, batch = small_trainer()
    state = trainer.initial_state(sim)
    trainer.step(state, batch)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state))
    assert not any(leaf.is_deleted() for leaf in jax.tree.leaves(sim))


def test_each_group_moves_at_its_own_rate():
    sim, trainer, batch = small_trainer(backbone_rate=1e-3, noise_rate=1e-2, warmup=0, eps=1e-12)
    state, _ = trainer.step(trainer.initial_state(sim), batch)
    for name, before in named_arrays(sim).items():
        rate = 1e-2 if name.startswith(("noise_embedding", "modulation")) else 1e-3
        assert np.abs(np.asarray(state.parameters[name]) - before).max() == pytest.approx(rate, rel=1e-2)


def test_a_non_finite_gradient_changes_nothing():
    sim, trainer, batch = small_trainer()
    state, _ = trainer.step(trainer.initial_state(sim), batch)
    before = as_vector(state[1:])
    state, metrics = trainer.step(state, scaled(batch, np.nan))
    assert (int(state.step), np.isnan(metrics.grad_norm)) == (2, True)
    np.testing.assert_array_equal(as_vector(state[1:]), before)


def test_inverse_square_root_schedule_is_walruss():
    factors = epoch_factors(TrainConfig(schedule="inverse_sqrt", epochs=50, warmup=5, cooldown=5))
    np.testing.assert_allclose(factors[[0, 5, 6, 45, 46, 49]], [0.1, 1, 0.9578, 0.3777, 0.3522, 0.0794], atol=5e-5)


@pytest.mark.parametrize("steps", [7, 250, 51200])
def test_the_schedule_scales_with_the_steps(steps):
    config = TrainConfig(steps=steps)
    factors = jax.vmap(lambda step: rate_factor(config, step))(jnp.arange(steps))
    np.testing.assert_allclose(factors, epoch_factors(config)[np.arange(steps) * 100 // steps], rtol=1e-6)


def test_deterministic_objectives():
    forecast, target = np.random.default_rng(0).normal(size=(2, 2, 3, 5, 4)).astype(np.float32)
    squares = ((forecast - target) ** 2).mean(axis=(1, 2))
    expected = {
        "mae": np.abs(forecast - target).mean(axis=(1, 2)),
        "mse": squares,
        "vmse": squares / (target.var(axis=(1, 2), ddof=1) + 0.01),
    }
    prediction = Prediction(jnp.asarray(forecast[None]), jnp.asarray(target), jnp.ones((1, 1, 1, 1)))
    for objective, values in expected.items():
        np.testing.assert_allclose(score(objective, prediction), values.mean(axis=1), rtol=1e-5)


def test_mixed_precision_is_chosen_only_where_it_keeps_the_loss():
    sim, loss = Extrapolator(), WindowLoss("mae", 1, training=False)
    batch = first_batch(sim, random_walks())
    assert choose_precision(sim, loss, [batch]) == "mixed"
    # Targets that the model all but hits, so that rounding is most of its error.
    batch.window.fields[:, 2:] = sim.predict(batch.window, None, None, False).forecast[0] + 1e-5
    assert choose_precision(sim, loss, [batch]) == "float32"


def test_a_dry_run_counts_every_turn_of_a_loop_and_sees_what_sharding_saves():
    looped = jax.make_jaxpr(lambda x: jax.lax.scan(lambda x, _: (x @ x, None), x, length=5))(jnp.ones((8, 8)))
    assert count_flops(looped.jaxpr) == 5 * 2 * 8**3
    sim = retrofit(Extrapolator(), key=jax.random.key(0))
    whole, sharded = (estimate(sim, random_walks(), {"batch": 8, "fsdp": fsdp}) for fsdp in (False, True))
    assert whole.fit.need.held_bytes > 3 * whole.given_bytes
    assert sharded.fit.need.held_bytes < 1.1 * whole.fit.need.held_bytes / jax.device_count()
    assert whole.fit.flops == sharded.fit.flops > 0
