"""Nothing that is trained here may depend on the units of its data."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Extrapolator, seeded

import jaxretro
from jaxretro import Trajectory, standardising_binding
from jaxretro.backbones.lola.label import for_plain_labels
from jaxretro.backbones.walrus.fields import bind_fields
from jaxretro.core.family import find_family
from jaxretro.core.prediction import Prediction
from jaxretro.core.weights import named_arrays, with_arrays
from jaxretro.layers.building import build
from jaxretro.training.objectives import score
from jaxretro.training.run_folder import read_metrics
from jaxretro.training.windows import TrainingWindows

NAMES = ("noisy", "from_rest", "static", "uniform")
LOLA = {"transformer": {"patch": [2, 8, 8], "width": 8, "blocks": 1, "heads": 1, "embedding": 4}, "window": 2}
WALRUS = {
    "width": 16,
    "blocks": 1,
    "heads": 1,
    "inner": 2,
    "dimensions": [2],
    "history": 2,
    "patch": 8,
    "jitter": False,
}
POSEIDON = {"size": 8, "width": 4, "depths": [1], "heads": [1], "skips": [0], "window": 2}
KEY = jax.random.key(0)


def flows(factors):
    """`factors` are those of the fields, two constant fields and three scalars."""
    fields = 3 + seeded("fields", 3, 4, 8, 8, 4).astype(float)
    fields[:, :2, ..., 1], fields[..., 2], fields[..., 3] = 0, fields[:, :1, ..., 2], 0.7
    constants = np.stack([seeded("depth", 8, 8), np.full((8, 8), 9.81)], axis=-1)
    return [
        Trajectory(
            each * factors[:4],
            names=NAMES,
            boundaries="periodic",
            constant_fields=constants * factors[4:6],
            constant_names=["depth", "gravity"],
            scalars=dict(zip("abc", np.multiply([index - 1.0, 100.0**index, 0.7], factors[6:]), strict=True)),
        )
        for index, each in enumerate(fields)
    ]


def drawn_factors(seed):
    return 1e8 ** np.random.default_rng(seed).permutation(np.resize([1, -1], 9))


def shapes_for(family, settings, data):
    return jax.eval_shape(lambda: build(family, settings, data, KEY))


def with_seeded_weights(shapes):
    return jax.device_put(
        with_arrays(shapes, {name: seeded(name, *x.shape) / 3 for name, x in named_arrays(shapes).items()})
    )


@pytest.mark.parametrize(("family", "settings"), [("lola", LOLA), ("walrus", WALRUS), ("poseidon", POSEIDON)])
def test_a_forecast_and_its_loss_follow_the_units(family, settings):
    def results(factors):
        data = flows(factors)
        sim = with_seeded_weights(shapes_for(family, settings, data))

        def run(sim, history, batch):
            return jaxretro.rollout(sim, history, 1), sim.predict(batch, None, KEY[None], True)[:3]

        forecast, prediction = jax.jit(run)(sim, data[0][:2], TrainingWindows(sim, data).stack([1]).window)
        # Apart, since fused with it a static field's target is a rounding error over Walrus's epsilon, and not zero.
        return np.asarray(forecast) / factors[:4], score(sim.deterministic_objective, Prediction(*prediction))

    (forecast, loss), (scaled_forecast, scaled_loss) = results(np.ones(9)), results(drawn_factors(len(family)))
    for ours, theirs in zip(*np.moveaxis([forecast, scaled_forecast], -1, 1), strict=True):
        np.testing.assert_allclose(theirs, ours, rtol=0, atol=1e-4 * np.abs(ours).max())
    np.testing.assert_allclose(scaled_loss, loss, rtol=1e-4)


@pytest.mark.parametrize("seed", range(4))
def test_scales_follow_the_units(seed):
    def scales(factors):
        data = flows(factors)
        walrus = find_family("walrus").parse({"normalisation": "dataset", "relative": True, "centred": seed % 2})
        bindings = standardising_binding(data), bind_fields(walrus, data, 1, True)
        states = [[each.std for each in binding.channels + binding.constants] for binding in bindings]
        changes = [[each.delta_std for each in binding.channels] for binding in bindings]
        return np.concatenate([states / factors[:6], changes / factors[:4]], axis=1)

    np.testing.assert_allclose(scales(drawn_factors(seed)), scales(np.ones(9)), rtol=1e-5)


def test_a_small_spread_about_a_large_mean_keeps_its_scale():
    fields = np.float32([101325, 3e-6] + [0.1, 2e-7] * seeded("air", 50, 64, 64, 2))
    binding = standardising_binding([Trajectory(fields, names=["pressure", "humidity"])])
    expected = fields.astype(float).std(axis=(0, 1, 2))
    np.testing.assert_allclose([channel.std for channel in binding.channels], expected, rtol=1e-6)


@pytest.mark.usefixtures("one_device")
def test_training_and_validating_a_model_of_ones_own_follow_the_units(tmp_path):
    def trained(factors, out):
        data, sim = flows(factors), Extrapolator(NAMES[:2])
        sim.binding = standardising_binding(data, names=NAMES[:2])
        config = {"steps": 2, "batch": 2, "warmup": 0, "rollout_every": 2, "rollout_trajectories": 1}
        sim = jaxretro.train(sim, data, config, validation=data, out=out)
        return named_arrays(sim), read_metrics(out, 2)[-1]

    (weights, line), (scaled_weights, scaled_line) = (
        trained(factors, tmp_path / name) for name, factors in {"a": np.ones(9), "b": drawn_factors(0)}.items()
    )
    for name in weights:
        np.testing.assert_allclose(scaled_weights[name], weights[name], atol=1e-6)
    for name in ("loss", "validation_loss", "rollout_crps", "rollout_vrmse"):
        assert scaled_line[name] == pytest.approx(line[name], rel=1e-4)


def test_a_new_lola_takes_the_scalars_that_vary():
    data = flows(np.ones(9))
    bare = [Trajectory(each.fields, names=NAMES, scalars=each.scalars) for each in data]
    for trajectories, code in [(data, 2), (bare, 0)]:
        sim = with_seeded_weights(shapes_for("lola", LOLA, trajectories))
        labels = np.array([sim.conditions(each) for each in trajectories])
        np.testing.assert_allclose(labels[:, :2].T, [[-(1.5**0.5), 0, 1.5**0.5]] * 2, atol=1e-6)
        np.testing.assert_array_equal(labels[:, 2:], code)
        plain = jax.device_put(with_arrays(sim, for_plain_labels(sim.config.label, named_arrays(sim))))
        theirs = plain.transformer.label.embedding(jnp.array([[1, np.log(1e4), 2, 2, 2, 2]]))
        np.testing.assert_allclose(theirs, sim.transformer.label.embedding(jnp.array(labels[2:])), atol=1e-5)
    assert shapes_for("lola", LOLA, data[:1]).config.label is None
    assert shapes_for("lola", LOLA | {"label": None}, data).config.label is None
