"""Poseidon behind the `Simulator` interface: raw on bare arrays, or bound to a dataset."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from einops import rearrange, repeat
from flax import nnx
from jaxtyping import Array, Float, Key, PyTree

from jaxretro._util.errors import InputError, by, listing
from jaxretro.backbones.poseidon.absent import following_values, inserted, removed, uniform_values
from jaxretro.backbones.poseidon.config import PoseidonConfig
from jaxretro.backbones.poseidon.network import Network, Recovery, Tables
from jaxretro.backbones.walrus.config import Conventions
from jaxretro.backbones.walrus.fields import bind_fields, find_dataset, log_transforms, unscaled_binding
from jaxretro.backbones.walrus.scales import Frames, Scales, cleared, read_constants, read_scales
from jaxretro.core.binding import Binding, Channel, with_constants
from jaxretro.core.components import components, find_tensors, lone_channels
from jaxretro.core.members import member_keys
from jaxretro.core.observation import Observation
from jaxretro.core.prediction import Prediction
from jaxretro.core.scales import standardising_binding
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.core.weights import copied
from jaxretro.layers.building import initialised
from jaxretro.layers.linear import uniform

log = logging.getLogger(__name__)


# Outside Walrus's trainer, all scales are the binding's.
_STANDARDISED = Conventions(history=1, normalisation="dataset", masked=False)


class Context(NamedTuple):
    """`constants` are normalised, and `solid` marks the cells inside objects. Both broadcast against frames."""

    tables: Tables
    constants: Array | None
    solid: Array | None


class Poseidon(Simulator):
    allows_tf32 = False

    def __init__(self, config: PoseidonConfig, binding: Binding, rngs: nnx.Rngs) -> None:
        history = (config.trainer or _STANDARDISED).history
        super().__init__(binding, history_length=history, frames_per_call=1, window_length=history + 1)
        self.config = config
        self.network = Network(config, rngs)

    @classmethod
    def for_data(cls, config: PoseidonConfig, data: Sequence[Trajectory], key: Key[Array, ""]) -> "Poseidon":
        if config.trainer:
            raise InputError("model.trainer describes a converted run; a Poseidon from scratch takes none")
        config, binding = _fit(config, data, Binding())
        return initialised(cls, config, binding, key)

    def bind(self, trajectory: Trajectory) -> Simulator:
        return Simulator.bind(self if self.binding.channels else self._bound([trajectory], training=False), trajectory)

    def adapt(self, data: Sequence[Trajectory], key: Key[Array, ""]) -> "Poseidon":
        if not self.binding.channels:
            return self._bound(data, training=True)
        if not all(each.held for each in self.config.absent):  # no loss trains their outputs, so they would drift
            sim, held = copied(self), tuple(dataclasses.replace(each, held=True) for each in self.config.absent)
            sim.config = sim.network.config = dataclasses.replace(self.config, absent=held)
            return sim
        if data[0].names is None or not self.binding.by_position:
            return self
        sim, rngs = copied(self), nnx.Rngs(key)
        config, sim.binding = _fit(self.config, data, self.binding)
        sim.config = sim.network.config = config
        if sim.binding.grid != data[0].grid:
            log.info("Averaging the %s grid down to %s", by(data[0].grid), by(sim.binding.grid or ()))
        if config.inputs != self.config.inputs:
            log.info("A new embedding layer, for %d input channels in place of %d", config.inputs, self.config.inputs)
            fan_in = config.inputs * config.patch**2
            sim.network.embed.kernel = nnx.Param(uniform((fan_in, config.width), fan_in, rngs))
        if config.outputs != self.config.outputs:
            log.info("New recovery layers, for %d output channels in place of %d", config.outputs, self.config.outputs)
            sim.network.recover = Recovery(config, rngs)
        if config.inputs == self.config.inputs or config.outputs == self.config.outputs:
            log.warning(
                "The pre-trained end layers now take %s, in that order, with this data's scales. If the checkpoint is "
                "trained on this system already, convert it with --channels or binding= in place of adapting it",
                listing(sim.names + sim.binding.of_constants.names, 99),
            )
        return sim.with_precision(self.precision)

    def reconfigure(self, config: PoseidonConfig) -> PoseidonConfig:
        if [each.place for each in config.absent] != [each.place for each in self.config.absent]:
            raise InputError("the channels that this Poseidon's data lacks follow from its binding, and cannot change")
        if config.trainer != self.config.trainer and (self.binding.channels or config.trainer is None):
            raise InputError("this Poseidon's fields and scales follow from its trainer setting, which cannot change")
        return config

    def conditions(self, trajectory: Trajectory) -> Float[np.ndarray | Array, "x y constant"] | None:
        config, grid = self.config, trajectory.grid
        if grid != config.grid and (config.trainer or config.grid[0] != config.grid[1]):
            raise InputError(
                f"{trajectory.source} has a {by(grid)} grid, but this Poseidon is made for {by(config.grid)}, and "
                "does not resample. To run its weights on this grid, change model.size"
            )
        if grid != config.grid and (len(grid) != 2 or grid[0] != grid[1] or grid[0] % 2 or config.grid[0] % 2):
            raise InputError(
                f"{trajectory.source} has a {by(grid)} grid, but Poseidon needs a square with an even side"
            )
        if not self.binding.by_position:
            return self.binding.read_constants(trajectory)
        if config.outputs > config.inputs:
            raise InputError(f"this Poseidon cannot take its {config.outputs} outputs back as {config.inputs} inputs")
        if trajectory.shape[-1] != config.inputs:
            raise InputError(
                f"{trajectory.source} has {trajectory.shape[-1]} channels, but Poseidon takes {config.inputs}"
            )
        # The inputs past the outputs stay as they are, as in upstream's rollouts.
        fixed = config.inputs > config.outputs and len(trajectory)
        return trajectory[-1:].fields[0, ..., config.outputs :] if fixed else None

    def encode(self, history: Observation) -> tuple[Context, PyTree]:
        """The state is the last frames; and where the data lacks channels, a pair of those and their values."""
        constants = None if history.conditions is None else history.conditions[None]
        frames, absent = self.binding.normalise(history.fields[-self.history_length :]), self.config.absent
        return self._context(constants), (frames, uniform_values(absent, frames.shape[1:-1])) if absent else frames

    def advance(
        self, context: Context, state: PyTree, noise: Float[Array, "member noise"] | None
    ) -> tuple[PyTree, Float[Array, "member 1 x y channel"]]:
        absent = self.config.absent
        history, values = state if absent else (state, None)
        scales, last = self._scales(history[None]), history[None, :, -1:]
        inputs = with_constants(scales.normalise(last), context.constants)[0, :, 0]
        outputs = self.network(inserted(absent, inputs, values), context.tables, self.embed_noise(noise))
        frame = scales.following(last, removed(absent, outputs)[None, :, None, ..., : len(self.names)])
        frame = cleared(context.solid, frame, self.binding.normalised_zero(frame.ndim))[0]
        history = jnp.concatenate([history[:, 1:], frame], axis=1)
        return (history, following_values(absent, outputs)) if absent else history, frame

    def predict(
        self,
        window: Observation,
        noise: Float[Array, "batch member noise"] | None,
        keys: Key[Array, " batch"],
        training: bool,
    ) -> Prediction:
        context, frames = self._context(window.conditions), self.binding.normalise(window.fields)[:, None]
        scales, last = self._scales(frames[:, :, :-1]), frames[:, :, -2:-1]
        members = 1 if noise is None else noise.shape[1]
        inputs = inserted(self.config.absent, with_constants(scales.normalise(last), context.constants))
        outputs = self.network(
            repeat(inputs, "batch 1 1 ... -> (member batch) ...", member=members),
            context.tables,
            self.embed_noise(None if noise is None else rearrange(noise, "batch member n -> (member batch) n")),
            member_keys(keys, members).ravel() if training else None,
        )
        forecast = rearrange(
            removed(self.config.absent, outputs)[..., : len(self.names)],
            "(member batch) ... -> batch member 1 ...",
            member=members,
        )
        target = cleared(context.solid, scales.target(last, frames[:, :, -1:]))[:, 0]
        return Prediction(cleared(context.solid, forecast).swapaxes(0, 1), target, jnp.ones([1] * target.ndim))

    def loss_units(self, context: Context, state: PyTree) -> tuple[Float[Array, "1 #x #y #channel"], float]:
        history = (state[0] if self.config.absent else state)[None, None]
        return cleared(context.solid, jnp.ones([1] * history.ndim) / self._scales(history).outputs)[0, 0], 1.0

    def _bound(self, data: Sequence[Trajectory], training: bool) -> "Poseidon":
        """A run of Walrus's trainer records no channels: it takes the data's, by default in The Well's order."""
        trainer, first = self.config.trainer, data[0]
        assert trainer is not None
        require_channels(self.config, unscaled_binding(trainer, first), first.source)  # before a pass over the data
        fields = bind_fields(trainer, data, self.time_stride, training)
        channels, constants = (_in_well_order(each, first) for each in (fields.channels, fields.constants))
        if order := self.config.order:
            channels, constants = _in_given_order(order, channels, constants, first.source)
        binding = dataclasses.replace(self.binding, channels=channels, constants=constants)
        log.info("The network takes %s, in that order", listing(binding.names + binding.of_constants.names, 99))
        log_transforms(binding)
        sim = self.with_binding(binding, find_dataset(trainer, first).history)
        trainer = dataclasses.replace(trainer, history=sim.history_length)
        sim.config = sim.network.config = dataclasses.replace(self.config, trainer=trainer)
        return sim

    def _context(self, constants: Float[Array, "#batch x y constant"] | None) -> Context:
        tables = self.network.tables(jnp.array([self.config.lead_time]))
        if self.binding.by_position:
            return Context(tables, None if constants is None else constants[:, None, None], None)
        return Context(tables, *read_constants(self.config.trainer or _STANDARDISED, self.binding, constants))

    def _scales(self, history: Frames) -> Scales:
        increments = self.config.output == "increment" and not self.binding.by_position
        return read_scales(self.config.trainer or _STANDARDISED, self.binding, history, increments)


def require_channels(config: PoseidonConfig, binding: Binding, source: str) -> None:
    """A network may also give outputs for its constant inputs, which are dropped."""
    varying, constant = len(binding.channels) + len(config.absent), len(binding.constants)
    if varying + constant != config.inputs or config.outputs not in (varying, config.inputs) or not varying:
        raise InputError(
            f"this Poseidon takes {config.inputs} channels and gives {config.outputs}, but {source} has {varying} to "
            f"forecast ({listing(binding.names)}) and {constant} constant ones"
        )


def _in_well_order(channels: Sequence[Channel], trajectory: Trajectory) -> tuple[Channel, ...]:
    """Scalars, vectors and tensors, as a dataset has them. Arrays of one's own may have another order."""
    by_name, axes = {channel.name: channel for channel in channels}, trajectory.axes
    tensors = sorted(find_tensors(list(by_name), axes), key=lambda tensor: tensor[1])
    names = [name for field, order in tensors for name in components(field, axes, order)]
    return tuple(by_name[name] for name in lone_channels(list(by_name), axes) + names)


def _in_given_order(
    order: Sequence[str], channels: Sequence[Channel], constants: Sequence[Channel], source: str
) -> tuple[tuple[Channel, ...], tuple[Channel, ...]]:
    by_name, varying = {each.name: each for each in (*channels, *constants)}, len(channels)
    if set(order) != set(by_name) or set(order[:varying]) != {each.name for each in channels}:
        raise InputError(
            f"this Poseidon takes {listing(order, 99)}, with constant fields last, "
            f"but {source} has {listing(by_name, 99)}"
        )
    ordered = tuple(by_name[name] for name in order)
    return ordered[:varying], ordered[varying:]


def raw_binding(config: PoseidonConfig) -> Binding:
    """For a checkpoint that knows no field names or scales."""
    return Binding(
        channels=tuple(Channel(name=f"channel {index}") for index in range(config.outputs)), by_position=True
    )


def _fit(config: PoseidonConfig, data: Sequence[Trajectory], before: Binding) -> tuple[PoseidonConfig, Binding]:
    """Larger grids are averaged down to the network's. A smaller one is only made square; the network resamples it."""
    first = data[0]
    if len(first.grid) != 2 or min(first.grid) < 2:
        raise InputError(f"{first.source} has a {by(first.grid)} grid, but Poseidon takes 2D data only")
    side = min(*config.grid, min(first.grid) // 2 * 2)
    grid = (side, side) if config.grid[0] == config.grid[1] else config.grid
    binding = dataclasses.replace(
        standardising_binding(data),
        grid=grid,
        time_stride=before.time_stride,
        interval=before.interval,
        time_unit=before.time_unit,
    )
    outputs, residual = len(binding.channels), config.residual and config.output == "state"
    return dataclasses.replace(
        config, inputs=outputs + len(binding.constants), outputs=outputs, residual=residual
    ), binding
