"""Against upstream's recorded outputs."""

import gzip
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import DATA, edited_config, relative_error, seeded, seeded_weight

import jaxretro
from jaxretro.backbones.walrus.draws import Draws
from jaxretro.backbones.walrus.scales import read_scales
from jaxretro.converters import convert
from jaxretro.converters.table import their_tensors
from jaxretro.converters.walrus_keys import walrus_rows
from jaxretro.core.binding import with_constants
from jaxretro.core.observation import observe
from jaxretro.layers.building import configure
from jaxretro.training.mesh import make_mesh
from jaxretro.training.objectives import score
from jaxretro.training.optimizer import groups_for_data
from jaxretro.training.step import Trainer
from jaxretro.training.windows import TrainingWindows

TOLERANCE = 1e-4
VARIANTS = json.loads(gzip.decompress((DATA / "walrus/variants.json.gz").read_bytes()))


@jax.jit
def stages(sim, history, drawn):
    """The encoder's tokens, the last block's and the output, for all frames."""
    context, state = sim.encode(history)
    frames, tables, network = state.history[None, None], context.tables, sim.network
    inputs = with_constants(frames / read_scales(sim.config, sim.binding, frames).inputs, context.constants)
    embedding = None if drawn.noise is None else jax.vmap(jax.vmap(sim.embed_noise))(drawn.noise)
    embedded = network.embed(tables, inputs, drawn.pixel_rolls)
    embedded = jnp.repeat(embedded, 1 if embedding is None else embedding.shape[1], axis=1)
    processed = network.process(tables, embedded, embedding, drawn.token_rolls, None, 0)
    tokens = [each[0].reshape(*each.shape[1:3], *tables.layout.tokens, -1) for each in (embedded, processed)]
    return *tokens, network.debed(tables, processed, drawn.pixel_rolls)[0]


@pytest.mark.parametrize(
    ("name", "prefix"), [("crps_2d", ""), ("mixed_3d", ""), ("periodic_2d", "jitter_"), ("wall_2d_dcp", "jitter_")]
)
def test_encoder_blocks_and_decoder(walrus, name, prefix):
    case, expected = walrus[name], walrus[name].expected
    sim = configure(case.sim, jitter=bool(prefix)).bind(case.history)
    noise = expected["net_noise"].swapaxes(0, 1)[None] if sim.is_probabilistic else None
    rolls = [expected[key][None] for key in ("jitter_pixel_roll", "jitter_token_rolls")] if prefix else None
    drawn = Draws(noise, *(rolls or (np.zeros((1, 3), int), None)))
    embedded, processed, output = stages(sim, observe(sim, case.history, 6), drawn)
    if prefix:  # upstream moves the tokens themselves
        processed = np.roll(processed, expected["jitter_token_rolls"].sum(axis=0), (2, 3))
    for actual, key in [(embedded, "tokens_encoder"), (processed, "tokens_block_1"), (output, "net_output")]:
        assert relative_error(case.sampled(actual, prefix + key), expected[prefix + key]) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "key"),
    [(name, "rollout") for name in ("periodic_2d", "wall_2d_dcp", "crps_2d", "mixed_3d")]
    + [("crps_2d", "rollout_tied")],
)
def test_rollout_from_file_to_physical_units(walrus, name, key):
    case, noise = walrus[name], walrus[name].expected.get(f"{key}_noise")
    noise = None if noise is None else np.moveaxis(noise, -2, 1)
    forecast = case.sampled(jaxretro.rollout(case.sim, case.history, steps=3, noise=noise), key)
    for channel in range(forecast.shape[-1]):
        assert relative_error(forecast[..., channel], case.expected[key][..., channel]) < TOLERANCE


@pytest.mark.parametrize(("name", "objective"), [("periodic_2d", "mae"), ("crps_2d", "crps")])
def test_loss_and_gradient_norms(walrus, name, objective):
    case, expected, config = walrus[name], walrus[name].expected, jaxretro.TrainConfig(batch=2)
    sim = case.sim.bind(case.history)
    noise = expected["train_noise"].swapaxes(0, 1).reshape(2, 3, 6, -1) if sim.is_probabilistic else None

    def loss(sim, batch, keys):
        return score(objective, sim.predict(*batch, keys, training=False))

    trainer = Trainer(sim, loss, config, make_mesh(config), groups_for_data(sim, sim, case.history))
    batch = TrainingWindows(sim, case.data[:1]).stack([0, 1]).window, noise
    parameters = trainer.initial_state(sim).parameters
    value, gradients = jax.jit(trainer.loss_and_gradients)(parameters, trainer.frozen, trainer.key, batch)
    table = [row for row in walrus_rows(sim.config, sim.noise_config) if row.target in gradients]
    tensors, names = their_tensors(table, jax.device_get(gradients)), expected["train_grad_names"]
    assert set(tensors) == set(names)  # so the 3D weights that 2D data never uses have no gradient here either
    assert relative_error(value, expected["train_loss"]) < TOLERANCE
    assert relative_error([np.linalg.norm(tensors[key]) for key in names], expected["train_grad_norms"]) < TOLERANCE


@pytest.mark.parametrize("name", VARIANTS)
def test_a_step_with_other_options_and_grids(name, tmp_path):
    variant = VARIANTS[name]
    folder = edited_config(DATA / "walrus/periodic_2d", tmp_path / "run", variant["changes"])
    state = {key: torch.tensor(seeded_weight(key, shape)) for key, shape in variant["shapes"].items()}
    torch.save({"app": {"model": state}}, folder / "walrus.pt")
    sim = convert(folder, context=variant["history"], jitter=True).with_precision("highest")
    frames = seeded(name, variant["history"], *variant["grid"], 2)
    history = jaxretro.Trajectory(frames, names=["pressure", "tracer"], boundaries=variant["boundaries"])
    rolls = {"pixel_rolls": np.array([variant["rolls"]]), "token_rolls": np.array([variant["token_rolls"]])}
    change = np.squeeze(jaxretro.rollout(sim, history, 1, noise=rolls)[0, 0] - frames[-1])
    if name == "periodic_384_and_768":  # upstream loses two cells at each end
        change = change[2:-2, 2:-2]
    rows, columns = variant["strides"]
    assert relative_error(change[::rows, ::columns], np.load(DATA / "walrus/variants.npz")[name]) < TOLERANCE
