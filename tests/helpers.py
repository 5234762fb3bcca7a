import dataclasses
import shutil
import zlib
from functools import cached_property
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import yaml
from flax import nnx
from omegaconf import OmegaConf

import jaxretro
from jaxretro.converters import convert
from jaxretro.core.binding import Binding, Channel
from jaxretro.core.members import member_keys
from jaxretro.core.prediction import Prediction
from jaxretro.core.weights import named_arrays, with_arrays
from jaxretro.layers.building import build
from jaxretro.layers.linear import Linear

DATA = Path(__file__).parent / "fixtures"


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def as_vector(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


class LolaCase:
    def __init__(self, name):
        self.folder = DATA / "lola" / name
        self.run = self.folder / "run"
        self.file = self.folder / "data.hdf5"
        self.expected = dict(np.load(self.folder / "expected.npz"))
        self.data = jaxretro.open_well(self.file)
        self.history = self.data[0][:1]

    @cached_property
    def sim(self):
        return convert(self.run).with_precision("highest")


class Extrapolator(jaxretro.Simulator):
    """A user's own model: two frames in, one increment out. It compiles in a moment, and shares no code with Lola."""

    def __init__(self, names=("u",), time_stride=1, seed=0):
        binding = Binding(channels=tuple(Channel(name=name) for name in names), time_stride=time_stride)
        super().__init__(binding, history_length=2, frames_per_call=1, window_length=3)
        rngs = nnx.Rngs(seed)
        self.hidden = Linear(2 * len(names), 8, rngs)
        self.modulation = jaxretro.Modulation(8, parts=2)
        self.output = Linear(8, len(names), rngs, scale=0.1)

    def encode(self, history):
        return None, self.binding.normalise(history.fields)

    def advance(self, context, state, noise):
        hidden = self.hidden(jnp.concatenate([state[:, 0], state[:, 1]], axis=-1))
        scale, shift = jnp.expand_dims(self.modulation(self.embed_noise(noise)), range(2, hidden.ndim))
        frame = (state[:, 1] + self.output((1 + scale) * hidden + shift))[:, None]
        return jnp.concatenate([state[:, 1:], frame], axis=1), frame

    def predict(self, window, noise, keys, training):
        frames = self.binding.normalise(window.fields)

        def member(noise):
            return self.advance(None, frames[:, :2], noise)[1]

        forecast = member(None)[None] if noise is None else jax.vmap(member, in_axes=1)(noise)
        return Prediction(forecast, frames[:, 2:], jnp.ones([1] * frames.ndim))

    def loss_weights(self, context, target):
        return 1.0


def random_walks(count=4, frames=12, grid=(6,), names=("u",), seed=0):
    """Each frame adds one random number to the whole grid."""
    rng = np.random.default_rng(seed)
    jumps = rng.normal(size=(count, frames, *[1] * len(grid), len(names)))
    fields = rng.normal(size=(count, 1, *grid, len(names))) + jumps.cumsum(axis=1)
    return [jaxretro.Trajectory(walk, names=names) for walk in fields]


class WalrusCase:
    def __init__(self, name):
        self.folder = DATA / "walrus" / name
        self.file = self.folder / "data.hdf5"
        self.expected = dict(np.load(self.folder / "expected.npz"))
        self.data = jaxretro.open_well(self.file)
        self.history = self.data[0][:6]

    @cached_property
    def sim(self):
        return convert(self.folder).with_precision("highest")

    def sampled(self, array, name):
        """The grid points that the reference keeps of `(..., *space, channel)`."""
        return np.asarray(array)[..., *(slice(None, None, step) for step in self.expected[f"{name}_strides"]), :]


def scaled(batch, factor):
    return dataclasses.replace(batch, window=batch.window._replace(fields=batch.window.fields * factor))


def seeded(name, *shape):
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)


def seeded_weight(key, shape):
    """Large enough for every layer to matter."""
    return seeded(key, *shape) / np.float32(np.sqrt(np.prod(shape[1:]) if len(shape) > 1 else 1))


def small_model(family, **changes):
    """With seeded weights, drop path, and for Walrus jitter and heads that cuDNN takes only when padded."""
    settings = (
        {
            "walrus": {"width": 24, "blocks": 2, "heads": 2, "inner": 2, "dimensions": [2], "history": 2, "patch": 8},
            "poseidon": {"size": 16, "width": 8, "depths": [2], "heads": [2], "skips": [1], "window": 2},
        }[family]
        | {"drop_path": 0.5}
        | changes
    )
    data = [jaxretro.Trajectory(seeded("flow", 6, 16, 16, 1), names=["u"], boundaries=["periodic", "wall"])]
    shapes = jax.eval_shape(
        lambda key: jaxretro.retrofit(build(family, settings, data, key), key=key), jax.random.key(0)
    )
    return with_arrays(shapes, {name: seeded(name, *x.shape) / 3 for name, x in named_arrays(shapes).items()}), data


def pretend_cudnn(monkeypatch):
    monkeypatch.setattr("jaxretro.layers.precision._has_recent_gpu", lambda: True)
    if jax.default_backend() == "cpu":
        monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91200)
        monkeypatch.setattr("jax.default_backend", lambda: "gpu")
        monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_compute_capability", lambda _: True)
        if jax.__version_info__ >= (0, 11):
            monkeypatch.setattr("jax._src.pallas.triton.gpu_info.get_device_kind", lambda: "NVIDIA H100")


def merged(values, changes):
    return OmegaConf.to_container(OmegaConf.merge(values, changes))


def edited_config(source, folder, changes, name="extended_config.yaml"):
    """A copy of a checkpoint folder with other values in its config."""
    folder = shutil.copytree(source, folder)
    (folder / name).write_text(yaml.safe_dump(merged(yaml.safe_load((folder / name).read_text()), changes)))
    return folder


class Walker(jaxretro.Simulator):
    """Each step adds normal noise of these sizes to each cell of `u` and `v`. At 1, that is the law of `walks`."""

    is_probabilistic = True

    def __init__(self, sizes=(1.0, 1.0), **binding):
        channels = binding.pop("channels", (Channel(name="u"), Channel(name="v")))
        super().__init__(Binding(channels=channels, **binding), history_length=1, frames_per_call=1, window_length=2)
        self.sizes = nnx.Param(jnp.asarray(sizes))

    def draw_noise(self, key, members):
        return member_keys(key, members)

    def encode(self, history):
        return None, self.binding.normalise(history.fields)

    def advance(self, context, state, noise):
        draws = jax.vmap(lambda key: jax.random.normal(key, state.shape[1:]))(noise)
        state = state + self.sizes[...].reshape(1, 1, 1, 2) * draws
        return state, state


def walks(count, frames, cells, seed=0):
    """Each frame adds standard normal noise to each cell."""
    fields = np.random.default_rng(seed).normal(size=(count, frames, cells, 2)).cumsum(axis=1)
    return [jaxretro.Trajectory(walk, names=("u", "v")) for walk in fields]
