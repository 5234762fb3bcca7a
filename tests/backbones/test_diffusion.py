import jax
import numpy as np
import pytest
from helpers import DATA, relative_error

import jaxretro
from jaxretro import InputError
from jaxretro.backbones.lola.sampler import noise_level, sampler_tables
from jaxretro.converters import convert
from jaxretro.core.noise import DiffusionConfig
from jaxretro.core.weights import named_arrays, parameter_groups
from jaxretro.layers.building import as_denoiser, blank
from jaxretro.training.objectives import score

EXPECTED = np.load(DATA / "lola/rb_diffusion/expected.npz")
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def sim(probabilistic):
    run = DATA / "lola/rb_diffusion/run"
    return convert(run, autoencoder=probabilistic.run / "autoencoder").with_precision("highest")


def test_noise_levels_are_upstreams():
    assert relative_error(noise_level(DiffusionConfig(), np.linspace(1, 0, 17)), EXPECTED["sample_sigmas"]) < 1e-4


@pytest.mark.parametrize("schedule", ["log_logit", "log_linear"])
def test_the_sampler_integrates_a_parabola_exactly(schedule):
    config = DiffusionConfig(schedule=schedule, sigma_min=0.1, sigma_max=10, steps=6)
    levels, weights = sampler_tables(config)
    stops = np.append(levels[1:], config.sigma_min)
    for step in range(2, 6):
        assert weights[step] @ levels[step::-1][:3] ** 2 == pytest.approx((stops**3 - levels**3)[step] / 3, rel=1e-4)


def test_loss_is_upstreams(sim):
    names = "surrogate_input", "surrogate_mask", "surrogate_label", "denoiser_t", "denoiser_loss_noise"
    latents, given, *others = (EXPECTED[name] for name in names)
    prediction = jax.jit(type(sim).denoising)(sim, latents, given.astype(bool), *others)
    assert relative_error(score("mse", prediction).mean(), EXPECTED["denoiser_loss"]) < 1e-4


def test_rollout_is_upstreams_also_from_a_checkpoint(sim, probabilistic, tmp_path):
    jaxretro.save(sim, tmp_path)
    noise = EXPECTED["rollout_noise"][:, 0]
    forecast = jaxretro.rollout(jaxretro.load(tmp_path), probabilistic.history, 10, noise=noise)
    for channel in range(4):
        assert relative_error(forecast[..., channel], EXPECTED["rollout"][0, ..., channel]) < 1e-4
    with pytest.raises(InputError, match=r"shape \(2, 5, 8, 4, 3\)"):
        jaxretro.rollout(sim, probabilistic.history, 10, noise=noise[..., :2])


def test_a_member_is_the_same_in_any_ensemble_on_any_devices(sim, probabilistic):
    two = jaxretro.rollout(sim, probabilistic.history, 1, members=2, devices=jax.devices())
    keys = sim.draw_noise(jax.random.fold_in(KEY, 0), 3)[None]
    assert relative_error(jaxretro.rollout(sim, probabilistic.history, 1, noise=keys)[:2], two) < 1e-4
    assert relative_error(*two) > 1e-2


def test_a_retrofit_adds_only_the_level_embedding(deterministic, sim):
    denoiser = as_denoiser(deterministic.sim, DiffusionConfig(), KEY)
    before, after = named_arrays(deterministic.sim), named_arrays(denoiser)
    assert all(after[name] is array for name, array in before.items())
    assert {group for name, group in parameter_groups(denoiser).items() if name not in before} == {"new"}
    with pytest.raises(InputError, match="diffusion model already"):
        jaxretro.retrofit(denoiser, key=KEY)
    with pytest.raises(InputError, match="one member"):
        jaxretro.train(denoiser, deterministic.data, {"members": 4})
    with pytest.raises(InputError, match="only a deterministic model"):
        as_denoiser(sim, DiffusionConfig(), KEY)


def test_a_lola_without_labels_gets_heads():
    plain = convert(DATA / "lola/variants/one_axis_unlabelled")
    denoiser = as_denoiser(plain, DiffusionConfig(), KEY)
    shapes = blank(type(denoiser), denoiser.config, denoiser.binding, None)
    assert jax.tree.map(np.shape, named_arrays(denoiser)) == jax.tree.map(np.shape, named_arrays(shapes))
    bias = denoiser.transformer.label.heads.output.bias[...]
    np.testing.assert_array_equal(bias.ravel(), plain.transformer.label.values[...].ravel())
