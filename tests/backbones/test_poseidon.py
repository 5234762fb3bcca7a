"""Poseidon on data: raw arrays, adaptation, downsampling and noise."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from helpers import DATA, Extrapolator, relative_error, seeded

from jaxretro import InputError, Trajectory, configure, evaluate, load, open_well, retrofit, rollout, save, train
from jaxretro.converters import convert
from jaxretro.core.weights import named_arrays, with_arrays
from jaxretro.layers.building import build
from jaxretro.layers.norms import standardise
from jaxretro.training.job import job_config, run_job
from jaxretro.training.optimizer import groups_for_data
from jaxretro.training.recipe import retrofit_config, run_retrofit

BARE = Trajectory(seeded("bare", 1, 32, 32, 2))


@pytest.fixture(scope="module")
def raw():
    return convert(DATA / "poseidon/resampled").with_precision("highest")


def flow(names=("a", "b"), grid=(64, 96), **options):
    return Trajectory(5 + 3 * seeded("flow", 4, *grid, len(names)), names=names, **options)


def silenced(sim):
    return with_arrays(
        sim, {name: jnp.zeros_like(x) for name, x in named_arrays(sim).items() if "heads.output" in name}
    )


def test_a_default_retrofit_with_no_modulation_is_the_deterministic_model(raw):
    ensemble, expected = retrofit(raw, key=jax.random.key(0)), rollout(raw, BARE, 1)[0]
    assert not any("decoder.noise" in name for name in named_arrays(ensemble))
    for member in rollout(silenced(ensemble), BARE, 1, members=2):
        assert relative_error(member, expected) < 1e-6
    assert 1e-5 < relative_error(rollout(ensemble, BARE, 1, members=2)[0], expected) < 0.05


@pytest.mark.parametrize("form", ["preserving", "paper"])
def test_a_block_follows_algorithm_5_where_it_has_noise(raw, form):
    """The first block by hand, from the attention that the parity tests check. The second has no noise."""
    stage = retrofit(configure(raw, noise_form=form), key=jax.random.key(0), blocks="half").network.levels[1].encoder

    @jax.jit
    def both(stage, x, embedding):
        tables, expected = stage.tables(jnp.array([0.05])), x
        for index in range(2):
            block, own = jax.tree.map(lambda array, index=index: array[index], (stage.blocks, tables))
            scale, shift, gate = stage.noise(embedding)[index, :, :, None]
            start = standardise(expected) if form == "paper" and index == 0 else expected
            attended = block._attend(start + scale * standardise(expected) + shift, own, jnp.array(index))
            expected = expected + own.attention_norm.normalise(attended.total())
            hidden = jax.nn.gelu(block.expand(expected), approximate=False)
            expected = expected + (1 + gate) * own.mlp_norm.normalise(block.contract(hidden))
        return stage(x, tables, embedding, jnp.ones((2, 2, 1))), expected

    assert relative_error(*both(stage, seeded("x", 3, 16, 24), 30 * seeded("embedding", 3, 32))) < 1e-5


def test_a_raw_checkpoint_refuses_named_data_and_says_how_to_adapt(raw, deterministic, tmp_path):
    save(raw, tmp_path / "raw")
    for use in (
        lambda: rollout(raw, deterministic.history, 1),
        lambda: evaluate({"raw": raw, "other": deterministic.sim}, deterministic.data),
        lambda: run_retrofit(tmp_path / "raw", deterministic.file, tmp_path / "run", []),
    ):
        with pytest.raises(InputError, match="jaxretro train adapt"):
            use()
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("shape", "message"), [((32, 16, 2), "square"), ((33, 33, 2), "even"), ((32, 32, 3), "takes 2")]
)
def test_arrays_that_do_not_fit_are_refused(raw, shape, message):
    with pytest.raises(InputError, match=message):
        rollout(raw, Trajectory(np.zeros((1, *shape))), 1)


@pytest.mark.parametrize("output", ["increment", "state"])
def test_an_adapted_model_normalises_its_input_and_output(raw, output):
    sim = configure(raw, output=output, residual=False).adapt([flow()], jax.random.key(0))
    fields, coarse = flow().fields.astype(float), flow().resized((32, 32)).fields[-1:]
    (mean, std), (delta_mean, delta_std) = (
        (x.mean((0, 1, 2), keepdims=True), x.std((0, 1, 2), keepdims=True)) for x in (fields, np.diff(fields, axis=0))
    )
    outputs = rollout(configure(raw, residual=False), Trajectory((coarse - mean) / std), 1)[0]
    expected = coarse + delta_mean + delta_std * outputs if output == "increment" else mean + std * outputs
    assert relative_error(rollout(sim, flow(), 1)[0], expected) < 1e-4


def test_only_end_layers_of_another_shape_are_new(raw, caplog):
    data = flow(constant_fields=seeded("depth", 64, 96, 1), constant_names=["depth"])
    with caplog.at_level(logging.INFO, "jaxretro"):
        sim = raw.adapt([data], jax.random.key(0))
    assert ("new embedding layer, for 3" in caplog.text, "recovery" in caplog.text) == (True, False)
    assert groups_for_data(raw, sim, data) == {"network.embed.kernel": "new"}
    with pytest.raises(InputError, match="lacks the fields a"):
        train(sim, [flow(("c", "b"))], {})


def test_adapting_from_a_config_then_scoring_on_the_coarse_grid(raw, tmp_path):
    dataset = DATA / "walrus/periodic_2d/data.hdf5"
    save(raw, tmp_path / "raw")
    with pytest.raises(InputError, match="needs data="):
        job_config("adapt", [f"checkpoint={tmp_path / 'raw'}"])
    settings = [f"checkpoint={tmp_path / 'raw'}", f"data={dataset}", "steps=20", "batch=1", "backbone_rate=1e-2"]
    run_job(job_config("adapt", settings), tmp_path / "run")
    sim, data = load(tmp_path / "run"), open_well(dataset)
    assert (sim.names, sim.binding.grid) == (data.names, (32, 32))

    scores = evaluate({"adapted": sim, "fine": Extrapolator(data.names)}, data, members=2, steps=1).scores
    coarse = data[0][1:3].fields.reshape(2, 32, 4, 32, 4, -1).mean((2, 4))
    np.testing.assert_allclose(sim.targets(data[0], 2, 1), coarse[1:], rtol=1e-4, atol=1e-6)
    persistence = scores.crps.sel(model="persistence")[0, 0]
    np.testing.assert_allclose(persistence, np.abs(coarse[1] - coarse[0]).mean((0, 1)), rtol=1e-4)
    assert np.isfinite(scores.crps).all()


def test_averaging_down_keeps_the_mean_at_any_ratio():
    data = flow(grid=(12, 10), coordinates={"x": np.arange(12.0), "y": np.arange(10.0)})
    coarse = data.resized((3, 4))
    fine = torch.tensor(data.fields).movedim(-1, 1).repeat_interleave(2, dim=-1)
    expected = torch.nn.functional.avg_pool2d(fine, (4, 5)).movedim(1, -1)
    np.testing.assert_allclose(coarse[1:].fields, expected[1:], rtol=1e-5)
    np.testing.assert_allclose(jax.jit(lambda data: data.resized((3, 4)).fields)(data), expected, rtol=1e-5)
    np.testing.assert_allclose(coarse.coordinates["x"], [1.5, 5.5, 9.5])
    with pytest.raises(InputError, match="cannot be averaged down"):
        data.resized((16, 4))


def test_a_small_grid_is_made_square_but_never_finer():
    values = {"size": 32, "width": 4, "depths": [1], "heads": [1], "skips": [0]}
    assert jax.eval_shape(lambda: build("poseidon", values, [flow(grid=(48, 17))], jax.random.key(0))).binding.grid == (
        16,
        16,
    )


def test_the_defaults_are_table_5s(raw):
    config, euler = (retrofit_config(raw, name, []) for name in ("rayleigh_benard", "euler_multi_quadrants_openBC"))
    assert (config.steps * config.batch, config.members, config.clip, config.noise.blocks) == (800_000, 4, 5, "encoder")
    assert (config.backbone_rate, config.noise_rate, euler.noise_rate) == (5e-5, 1e-4, 5e-4)
