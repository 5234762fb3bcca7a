"""Against upstream's recorded outputs, from the parts to the whole, so that the first failure names the fault."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import DATA, relative_error

import jaxretro
from jaxretro.converters import convert
from jaxretro.converters.lola_keys import emulator_rows
from jaxretro.converters.table import their_tensors
from jaxretro.core.weights import named_arrays, parameter_groups
from jaxretro.training.mesh import make_mesh
from jaxretro.training.objectives import score
from jaxretro.training.optimizer import epoch_factors
from jaxretro.training.step import Trainer

TOLERANCE = 1e-4
CONFIG = jaxretro.TrainConfig(steps=51200, batch=4, backbone_rate=0.011, noise_rate=0.055)


@pytest.fixture(params=["rb_deterministic", "rb_crps", "euler_deterministic"])
def case(request, cases):
    return cases[request.param]


def test_label(case):
    np.testing.assert_allclose(case.sim.conditions(case.history), case.expected["label"][0], rtol=1e-6)


def test_autoencoder(case):
    @jax.jit
    def run(sim, frames, latents):
        frames = sim.binding.normalise(frames)
        return frames, sim.autoencoder.encode(frames), sim.autoencoder.decode(latents)

    outputs = run(case.sim, case.data[0][:: 3 * case.sim.time_stride][:2].fields, case.expected["decoder_input"])
    for actual, name in zip(outputs, ["encoder_input", "latent", "decoder_output"], strict=True):
        assert relative_error(actual, case.expected[name]) < TOLERANCE


def test_transformer(case):
    expected = case.expected
    inputs = expected["surrogate_input"], expected["surrogate_mask"].astype(bool), expected["surrogate_label"]
    fill_in = jax.jit(type(case.sim).fill_in)
    plain = fill_in(case.sim, *inputs, None)
    if case.sim.is_probabilistic:
        noisy = fill_in(case.sim, *inputs, expected["surrogate_noise"][:, None])
        assert relative_error(noisy.forecast[0], expected["surrogate_output"]) < TOLERANCE
        assert relative_error(plain.forecast[0], expected["surrogate_output_without_noise"]) < TOLERANCE
    else:
        assert relative_error(plain.forecast[0], expected["surrogate_output"]) < TOLERANCE
        assert (
            relative_error(score(case.sim.deterministic_objective, plain).mean(), expected["surrogate_loss"])
            < TOLERANCE
        )


def test_rollout_from_file_to_physical_units(case):
    expected = case.expected["rollout"][0]
    noise = case.expected["rollout_noise"][:, 0] if case.sim.is_probabilistic else None
    forecast = jaxretro.rollout(case.sim, case.history, steps=expected.shape[1], noise=noise)
    for channel in range(expected.shape[-1]):
        assert relative_error(forecast[..., channel], expected[..., channel]) < TOLERANCE
    truth = case.sim.targets(case.data[0], start=1, steps=expected.shape[1])
    assert (
        relative_error(jaxretro.fair_crps(forecast, truth).mean((1, 2)), case.expected["rollout_crps"][0]) < TOLERANCE
    )


@pytest.mark.parametrize("name", ["pixels_half", "three_axes", "one_axis_unlabelled"])
def test_rollouts_of_other_architectures(name):
    folder = DATA / "lola/variants" / name
    expected = dict(np.load(folder / "expected.npz"))
    history = jaxretro.Trajectory(
        expected["history"], names=["a", "b"], boundaries=expected["boundaries"], scalars={"rho0": 3}
    )
    sim = convert(folder, context=len(history)).with_precision("highest")
    forecast = jaxretro.rollout(sim, history, steps=6, noise=expected.get("noise"))
    assert relative_error(forecast, expected["rollout"]) < TOLERANCE


@pytest.fixture(scope="module")
def training(probabilistic):
    sim, expected = probabilistic.sim, probabilistic.expected
    trainer = Trainer(sim, lambda sim, batch, _: score("crps", sim.fill_in(*batch)), CONFIG, make_mesh(CONFIG))
    columns = expected["train_latents"], expected["train_masks"].astype(bool), expected["train_labels"]
    batches = list(zip(*columns, expected["train_noise"], strict=True))
    names = json.loads((probabilistic.folder / "parameters.json").read_text())
    table = [row for row in emulator_rows(sim.config, sim.noise_embedding.config) if row.target in trainer.groups]

    def norms(arrays):
        tensors = their_tensors(table, jax.device_get(arrays))
        return [np.linalg.norm(tensors[name]) for name in names["parameter_names"]]

    groups = parameter_groups(sim)
    assert {key for row in table for key in row.keys if groups[row.target] == "new"} == set(names["new_group"])
    return trainer, batches, norms


def test_loss_and_gradient_norms(probabilistic, training):
    trainer, batches, norms = training
    state = trainer.initial_state(probabilistic.sim)
    loss, gradients = jax.jit(trainer.loss_and_gradients)(state.parameters, trainer.frozen, trainer.key, batches[0])
    assert relative_error(loss, probabilistic.expected["train_loss"]) < TOLERANCE
    assert relative_error(norms(gradients), probabilistic.expected["train_grad_norms"]) < TOLERANCE


def test_ten_adamw_steps(probabilistic, training):
    trainer, batches, norms = training
    state, history = trainer.initial_state(probabilistic.sim), []
    for batch in batches:
        state, metrics = trainer.step(state, batch)
        history.append(metrics)
    losses, gradient_norms, _ = jnp.array(history).T
    start = named_arrays(probabilistic.sim)
    updates = {name: np.asarray(array) - np.asarray(start[name]) for name, array in state.parameters.items()}
    assert relative_error(losses, probabilistic.expected["train_losses"]) < TOLERANCE
    assert relative_error(gradient_norms, probabilistic.expected["train_global_grad_norms"]) < TOLERANCE
    assert relative_error(norms(updates), probabilistic.expected["train_update_norms"]) < TOLERANCE


def test_cosine_schedule(probabilistic):
    rates = np.outer(epoch_factors(CONFIG), [CONFIG.backbone_rate, CONFIG.noise_rate])
    np.testing.assert_allclose(rates, probabilistic.expected["train_lr_by_epoch"], rtol=1e-6)
