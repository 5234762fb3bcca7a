"""Walrus behind the `Simulator` interface: binding to data, the sliding history, and training windows."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Key, PyTree

from jaxretro._util.errors import InputError, listing
from jaxretro.backbones.walrus import draws
from jaxretro.backbones.walrus.config import WalrusConfig
from jaxretro.backbones.walrus.fields import bind_fields, find_dataset, log_transforms, row_names, unscaled_binding
from jaxretro.backbones.walrus.layout import Layout, read_layout
from jaxretro.backbones.walrus.network import Network, Tables
from jaxretro.backbones.walrus.scales import Frames, Scales, cleared, read_constants, read_scales
from jaxretro.core.binding import Binding, with_constants
from jaxretro.core.noise import normal_noise
from jaxretro.core.observation import Observation
from jaxretro.core.origins import lacking_boundaries
from jaxretro.core.prediction import Prediction
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.layers.building import initialised

log = logging.getLogger(__name__)

# Upstream's. It matters, since gradients are clipped after it.
_LOSS_FACTOR = 100


class Conditions(NamedTuple):
    layout: Layout
    constants: Float[np.ndarray | Array, "... constant"] | None


class Context(NamedTuple):
    """`constants` are normalised, and `solid` marks the cells inside objects. Both broadcast against frames."""

    tables: Tables
    constants: Array | None
    solid: Array | None


class State(NamedTuple):
    history: Float[Array, "... channel"]
    #: Whether the members still have one history.
    shared: Bool[Array, "..."]


class Walrus(Simulator):
    def __init__(self, config: WalrusConfig, binding: Binding, rngs: nnx.Rngs) -> None:
        super().__init__(binding, history_length=config.history, frames_per_call=1, window_length=config.history + 1)
        self.config = config
        self.network = Network(config, rngs)

    @classmethod
    def for_data(cls, config: WalrusConfig, data: Sequence[Trajectory], key: Key[Array, ""]) -> "Walrus":
        _require_boundaries(data)
        kinds = _kinds(config, data)
        binding = bind_fields(config, data, 1, training=True) if len(kinds) == 1 else Binding()
        config = _with_fields(config, _unknown_fields(config, kinds))
        return initialised(cls, config, binding, key)

    def bind(self, trajectory: Trajectory) -> Simulator:
        return Simulator.bind(self if self.binding.channels else self._bound([trajectory], training=False), trajectory)

    def with_binding(self, binding: Binding, history_length: int | None = None) -> "Walrus":
        sim = super().with_binding(binding, history_length)
        sim.config = sim.network.config = dataclasses.replace(self.config, history=sim.history_length)
        return sim

    def adapt(self, data: Sequence[Trajectory], key: Key[Array, ""]) -> "Walrus":
        """A mixture of datasets with different fields leaves it a foundation model, bound to none of them."""
        _require_boundaries(data)
        kinds = _kinds(self.config, data)
        if len(kinds) > 1:
            sim = self.with_binding(Binding(time_stride=self.time_stride))
        elif self.binding.matches(data[0]):
            return self
        else:
            sim = self._bound(data, training=True)
        if unknown := _unknown_fields(sim.config, kinds):
            log.info("New rows for fields that the checkpoint has never seen: %s", listing(unknown, len(unknown)))
            sim.config = sim.network.config = _with_fields(sim.config, unknown)
            rngs = nnx.Rngs(key)
            for ends in sim.network.ends.values():
                ends.add_rows(len(unknown), rngs)
        return sim

    def reconfigure(self, config: WalrusConfig) -> WalrusConfig:
        bound = ("normalisation", "centred", "relative", "transforms", "datasets") if self.binding.channels else ()
        if changed := [key for key in bound if getattr(config, key) != getattr(self.config, key)]:
            raise InputError(
                f"this Walrus is bound to its data's fields and scales, so {listing(changed)} cannot change"
            )
        if config.history == self.config.history:
            return config
        return dataclasses.replace(
            config, datasets=tuple(dataclasses.replace(each, history=None) for each in config.datasets)
        )

    def unused_weights(self, trajectory: Trajectory) -> tuple[str, ...]:
        used = read_layout(self.config, self.binding, trajectory).dimension
        return tuple(f"network.ends.in_{axes}d." for axes in self.config.dimensions if axes != used)

    def conditions(self, trajectory: Trajectory) -> Conditions:
        return Conditions(read_layout(self.config, self.binding, trajectory), self.binding.read_constants(trajectory))

    def draw_noise(self, key: Key[Array, ""], members: int) -> PyTree:
        branch, frames = self.noise_config, [self.history_length] * self.config.noise_per_frame
        noise = None if branch is None else normal_noise(key, members, *frames, branch.features)
        return draws.with_jitter(noise, key, self.config.blocks) if self.config.jitter else noise

    def encode(self, history: Observation) -> tuple[Context, State]:
        conditions = jax.tree.map(lambda array: array[None], history.conditions)
        return self._context(conditions), State(self.binding.normalise(history.fields), jnp.array(True))

    def advance(self, context: Context, state: State, noise: PyTree) -> tuple[State, Array]:
        drawn = draws.unpack(jax.tree.map(lambda array: array[None], noise), batch=1)
        history = state.history[None]
        scales = self._scales(history)
        inputs = with_constants(scales.normalise(history), context.constants)

        def embed(inputs: Array) -> Array:
            tokens = self.network.embed(context.tables, inputs, drawn.pixel_rolls)
            return jnp.broadcast_to(tokens, (*history.shape[:2], *tokens.shape[2:]))

        alone = len(state.history) == 1
        tokens = embed(inputs) if alone else lax.cond(state.shared[0], lambda x: embed(x[:, :1]), embed, inputs)
        outputs = self._from_tokens(context.tables, tokens, drawn, None, self.history_length - 1)
        frame = scales.following(history[:, :, -1:], outputs)
        frame = cleared(context.solid, frame, self.binding.normalised_zero(frame.ndim))[0]
        return State(jnp.concatenate([state.history[:, 1:], frame], axis=1), jnp.zeros_like(state.shared)), frame

    def predict(self, window: Observation, noise: PyTree, keys: Key[Array, " batch"], training: bool) -> Prediction:
        context, drawn = self._context(window.conditions), draws.unpack(noise, len(keys))
        frames = self.binding.normalise(window.fields)[:, None]
        history, layout = frames[:, :, :-1], context.tables.layout
        scales = self._scales(history)
        inputs = with_constants(scales.normalise(history), context.constants)
        field_keys, path_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        if training and self.config.field_drop:
            inputs = _drop_fields(
                inputs, self.config.field_drop / (len(layout.rows) + layout.zero_channels), field_keys
            )
        # Members differ from the first block on, so the encoder runs once for all.
        tokens = self.network.embed(context.tables, inputs, drawn.pixel_rolls)
        tokens = jnp.repeat(tokens, 1 if drawn.noise is None else drawn.noise.shape[1], axis=1)
        first = self._first_scored_frame
        forecast = self._from_tokens(context.tables, tokens, drawn, path_keys if training else None, first)
        target = scales.target(history, frames[:, :, 1:])[:, :, first:]
        # As upstream, solid cells and zero components are right by construction, and yet count in the mean.
        return Prediction(
            cleared(context.solid, forecast).swapaxes(0, 1),
            cleared(context.solid, target)[:, 0],
            jnp.ones([1] * window.fields.ndim),
            _LOSS_FACTOR * layout.forecast_share,
        )

    def loss_units(self, context: Context, state: State) -> tuple[Float[Array, "1 ... #channel"], float]:
        history = state.history[None, None]
        units = jnp.ones([1] * history.ndim) / self._scales(history).outputs
        return cleared(context.solid, units)[0, 0], _LOSS_FACTOR * context.tables.layout.forecast_share

    @property
    def _first_scored_frame(self) -> int:
        if not self.config.causal:
            return self.history_length - 1
        return self.config.unscored_frames if self.config.unscored_frames < self.history_length else 0

    def _bound(self, data: Sequence[Trajectory], training: bool) -> "Walrus":
        binding = bind_fields(self.config, data, self.time_stride, training)
        if not self.binding.channels:  # one that is bound to other fields has the interval of another system
            binding = dataclasses.replace(binding, interval=self.binding.interval, time_unit=self.binding.time_unit)
        log_transforms(binding)
        return self.with_binding(binding, find_dataset(self.config, data[0]).history)

    def _context(self, conditions: Conditions) -> Context:
        layout = conditions.layout
        constants, solid = read_constants(self.config, self.binding, conditions.constants)
        if layout.offsets:
            offsets = jnp.array(layout.offsets, ndmin=len(layout.grid) + 4)
            constants = offsets if constants is None else with_constants(constants, offsets)
        return Context(self.network.tables(layout), constants, solid)

    def _scales(self, history: Frames) -> Scales:
        return read_scales(self.config, self.binding, history, self.config.output == "increment")

    def _from_tokens(self, tables: Tables, tokens: Array, drawn: draws.Draws, keys: Array | None, first: int) -> Array:
        noise = drawn.noise
        embedding = self.embed_noise(None if noise is None else noise.reshape(-1, noise.shape[-1]))
        embedding = None if noise is None or embedding is None else embedding.reshape(*noise.shape[:-1], -1)
        tokens = self.network.process(tables, tokens, embedding, drawn.token_rolls, keys, first)
        return self.network.debed(tables, tokens, drawn.pixel_rolls)


def _drop_fields(inputs: Frames, rate: float, keys: Key[Array, " batch"]) -> Frames:
    kept = jax.vmap(lambda key: jax.random.bernoulli(key, 1 - rate, inputs.shape[-1:]))(keys)
    return inputs * jnp.expand_dims(kept / (1 - rate), range(1, inputs.ndim - 1))


def _require_boundaries(data: Sequence[Trajectory]) -> None:
    """Now, and not after a pass over the data for its statistics."""
    if lacking := [each for each in data if each.boundaries is None]:
        raise lacking_boundaries(lacking[0], "Walrus")


def _kinds(config: WalrusConfig, data: Sequence[Trajectory]) -> list[Trajectory]:
    """One trajectory for each binding that the data needs."""
    kinds: dict[object, Trajectory] = {}
    for each in data:
        dataset = find_dataset(config, each)
        fields = frozenset(each.names or ()), frozenset(each.constant_names or ())
        kinds.setdefault((fields, dataset.transforms, dataset.history), each)
    return list(kinds.values())


def _unknown_fields(config: WalrusConfig, kinds: Sequence[Trajectory]) -> list[str]:
    """Zero components get rows with the rest of their field, as upstream's field map would have them."""
    known, unknown = dict(config.fields), []
    for trajectory in kinds:
        unscaled = unscaled_binding(config, trajectory)
        for channels in (unscaled.channels, unscaled.constants):
            names, zeros = row_names(config, channels, trajectory)
            new = [name for name in names if name not in known]
            bases = {name.rpartition("_")[0] for name in new}
            unknown += new + [name for name in zeros if name not in known and name.rpartition("_")[0] in bases]
    return list(dict.fromkeys(unknown))


def _with_fields(config: WalrusConfig, names: list[str]) -> WalrusConfig:
    return dataclasses.replace(
        config, fields=config.fields + tuple(zip(names, range(config.rows, 2**31), strict=False))
    )
