import importlib
from collections import deque
from functools import cached_property, partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from helpers import Extrapolator, random_walks

import jaxretro
from jaxretro.training.plan import make_plan

ROOT = Path(__file__).parents[2]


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


class Wrapped(Persistence):
    """Calls its network in every method that may have one."""

    def __init__(self, network):
        super().__init__()
        self.network = network

    def encode(self, history):
        return None, self.network(history.fields[-1:])[0]

    def advance(self, context, state, noise):
        return (state := self.network(state)), state[:, None]

    def decode(self, context, frames):
        return self.network(frames)


class Recurrent(nnx.Module):
    """Flax's transforms, and a loop that starts from a constant."""

    def __init__(self):
        self.cell = nnx.RNN(nnx.SimpleCell(1, 1, rngs=nnx.Rngs(0)), rngs=False)
        self.norm = nnx.BatchNorm(1, rngs=nnx.Rngs(0))
        self.eval(rngs=None)

    @nnx.remat
    def __call__(self, x):
        return self.cell(self.norm(x), initial_carry=jnp.zeros((len(x), 1)))


def test_flaxs_transforms_trace_in_training_and_rollouts():
    sim = Wrapped(Recurrent())
    sim.modulation = jaxretro.Modulation(1)
    sim = jaxretro.retrofit(sim, key=jax.random.key(0))
    plan = make_plan(sim, RAMPS, UNROLLED | {"batch": 2, "member_chunk": 1}, None)
    assert [plan.trainer(plan.sim).trace(batch).out_info[1].loss.shape for batch in plan.batch_shapes()] == [(), ()]
    rollout = partial(jaxretro.rollout, history=RAMPS[0], steps=2, members=4, devices=jax.devices())
    assert jax.eval_shape(rollout, sim.with_limits(frame_chunk=1)).shape == (4, 2, 2, 1)


class Counting(nnx.Module):
    def __init__(self):
        self.calls = nnx.Variable(jnp.zeros(()))

    def __call__(self, x):
        self.calls[...] += 1
        return x + self.calls[...]


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (Counting, r"writes to network\.calls"),
        (lambda: nnx.Dropout(0.5, rngs=nnx.Rngs(0)), r"writes to network\.rngs"),
        (lambda: nnx.BatchNorm(1, rngs=nnx.Rngs(0)), "BatchNorm in training mode"),
    ],
)
def test_a_rollout_refuses_a_layer_that_changes_itself(layer, message):
    with pytest.raises(jaxretro.InputError, match=message):
        jaxretro.rollout(Wrapped(layer()), RAMPS[0], 2)


class Helper:
    pass


class Stateful(nnx.Module):
    def __init__(self, write):
        self.helper = Helper()
        self.write, self.calls, self.log = write, 0, deque()
        self.stat, self.weight = nnx.BatchStat(jnp.zeros((2, 2))), nnx.Param(jnp.ones((2, 2)))

    def __call__(self, x):
        self.write(self, x)
        return x * self.weight[...].mean()

    @cached_property
    def size(self):
        return self.weight.size


def _count(layer, _=None):
    layer.stat[...] += 1


def _set_by_update(layer, x):
    nnx.update(layer, {"weight": jnp.full((2, 2), x.mean())})


TRANSFORMS = {
    "plain": lambda write: write,
    "jit": nnx.jit,
    "remat": nnx.remat,
    "cond": lambda write: lambda layer, x: nnx.cond(x.sum() > 0, write, lambda *_: None, layer, x),
    "vmap": lambda write: nnx.vmap(write, in_axes=(1, None)),
    "scan": lambda write: lambda layer, x: nnx.scan(lambda x, y: write(y, x) or x, out_axes=nnx.Carry)(x, layer),
    "while": lambda write: (
        lambda layer, x: nnx.while_loop(lambda c: c[1].sum() < 0, lambda c: write(*c) or (c[0], -c[1]), (layer, x))
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_write_is_told_from_what_flaxs_transforms_put_back(name):
    def forecast(write):
        return jax.eval_shape(lambda sim: jaxretro.rollout(sim, RAMPS[0], 2), Wrapped(Stateful(write)))

    reading = TRANSFORMS[name](lambda layer, x: None)
    assert forecast(lambda layer, x: layer.size and reading(layer, x)).shape == (1, 2, 2, 1)
    for write in (TRANSFORMS[name](_count), lambda layer, x: (_count(layer), reading(layer, x))):
        with pytest.raises(jaxretro.InputError, match=r"writes to network\.stat,"):
            forecast(write)


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (_count, "stat"),
        (lambda layer, x: layer.weight.set_value(layer.stat[...]), "weight"),
        (lambda layer, x: setattr(layer, "weight", nnx.Param(2 * layer.weight[...])), "weight"),
        (_set_by_update, "weight"),
        (nnx.remat(_set_by_update), "weight"),
        (lambda layer, x: layer.sow(nnx.Intermediate, "seen", x), "seen"),
        (lambda layer, x: setattr(layer, "calls", layer.calls + 1), "calls"),
        (lambda layer, x: setattr(layer, "last", x), "last"),
        (lambda layer, x: delattr(layer, "calls"), "calls"),
        (lambda layer, x: layer.log.append(1), "log"),
        (lambda layer, x: setattr(layer.helper, "calls", 1), "helper"),
    ],
)
def test_no_write_to_the_model_is_lost_in_silence(write, name, tmp_path, one_device):
    for use in (
        lambda sim: jaxretro.rollout(sim, RAMPS[0], 2),
        lambda sim: jaxretro.train(sim, RAMPS, {"batch": 2}, out=tmp_path / "run"),
        lambda sim: jaxretro.evaluate({"ours": sim}, RAMPS),
    ):
        with pytest.raises(jaxretro.InputError, match=rf"writes to network\.{name}\b"):
            use(Wrapped(Stateful(write)))
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("norm", [nnx.WeightNorm, partial(nnx.SpectralNorm, update_stats=False)])
def test_weights_that_flax_normalises_in_place_are_no_lost_write(norm):
    sim = Wrapped(norm(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), rngs=nnx.Rngs(0)))
    assert jax.eval_shape(lambda sim: jaxretro.rollout(sim, RAMPS[0], 2), sim).shape == (1, 2, 2, 1)


class Scaled(Persistence):
    def __init__(self, weight):
        super().__init__()
        self.weight = nnx.Param(weight)

    def advance(self, context, state, noise):
        point = (state[:, 0] + 1j * state[:, 1]) * self.weight.get_value()
        return (state := jnp.stack([point.real, point.imag], axis=1)), state[:, None]


@pytest.mark.parametrize(("start", "factor"), [(np.ones((), np.complex64), np.exp(0.5j)), (1.0, 0.5)])
def test_complex_weights_and_python_numbers_are_learned(start, factor, tmp_path, one_device):
    points = (1 + 1j) * factor ** np.arange(3)
    data = [jaxretro.Trajectory(np.stack([points.real, points.imag], axis=1)[..., None], names=["u"])]
    config = {"steps": 150, "batch": 2, "objective": "mse", "backbone_rate": 0.03, "warmup": 0}
    jaxretro.train(Scaled(start), data, config, out=tmp_path)
    np.testing.assert_allclose(jaxretro.load(tmp_path, like=Scaled(start)).weight[...], factor, atol=0.01)


def test_16_bit_weights_are_refused_unless_frozen(tmp_path, one_device):
    sim = Extrapolator()
    sim.norm = nnx.LayerNorm(1, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    with pytest.raises(jaxretro.InputError, match=r"bfloat16 weights norm\.bias"):
        jaxretro.train(sim, random_walks(), {"batch": 2})
    sim.norm.parameter_group = "frozen"
    jaxretro.train(sim, random_walks(), {"batch": 2, "steps": 1}, out=tmp_path)
    assert jaxretro.load(tmp_path, like=sim).norm.scale.dtype == jnp.bfloat16


def test_a_linen_module_is_told_how_to_drop_its_random_state():
    sim = Wrapped(nnx.bridge.ToNNX(linen.Dense(1), rngs=nnx.Rngs(0)).lazy_init(jnp.ones((1, 1))))
    with pytest.raises(jaxretro.InputError, match=r"random state in network\.to_nnx__rngs"):
        make_plan(sim, RAMPS, {"batch": 4}, None)
    sim.network.to_nnx__rngs = None
    plan = make_plan(sim, RAMPS, {"batch": 4}, None)
    assert plan.trainer(plan.sim).trace(*plan.batch_shapes()).out_info[1].loss.shape == ()
