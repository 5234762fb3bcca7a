"""Poseidon behind the `Simulator` interface: raw on bare arrays, or adapted to a dataset."""

import dataclasses
import logging
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange, repeat
from flax import nnx
from jaxtyping import Array, Float, Key

from jaxretro.backbones.poseidon.config import PoseidonConfig
from jaxretro.backbones.poseidon.network import Network, Recovery, Tables
from jaxretro.binding import Binding, Channel, with_constants
from jaxretro.data.statistics import standardising_binding
from jaxretro.errors import InputError, by
from jaxretro.layers.linear import uniform
from jaxretro.members import member_keys
from jaxretro.simulator import Observation, Prediction, Simulator
from jaxretro.trajectory import Trajectory
from jaxretro.weights import copied

log = logging.getLogger(__name__)

States = Float[Array, "batch side side channel"]


class Poseidon(Simulator):
    family = "poseidon"
    allows_tf32 = False

    def __init__(self, config: PoseidonConfig, binding: Binding, rngs: nnx.Rngs) -> None:
        super().__init__(binding, history_length=1, frames_per_call=1, window_length=2)
        self.config = config
        self.network = Network(config, rngs)

    @classmethod
    def for_data(cls, config: PoseidonConfig, data: Sequence[Trajectory], key: Key[Array, ""]) -> "Poseidon":
        config, binding = _fit(config, data, time_stride=1)
        return jax.jit(lambda key: cls(config, binding, nnx.Rngs(key)))(key)

    def adapt(self, data: Sequence[Trajectory], key: Key[Array, ""]) -> "Poseidon":
        if data[0].names is None or not self.binding.by_position:
            return self
        sim, rngs = copied(self), nnx.Rngs(key)
        config, sim.binding = _fit(self.config, data, self.time_stride)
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
        return sim.with_precision(self.precision)

    def conditions(self, trajectory: Trajectory) -> Float[np.ndarray | Array, "side side constant"] | None:
        config, grid = self.config, trajectory.grid
        if len(grid) != 2 or grid[0] != grid[1] or (grid[0] != config.size and (grid[0] % 2 or config.size % 2)):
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

    def encode(self, history: Observation) -> tuple[tuple[Tables, Array | None], Array]:
        constants = None if history.conditions is None else history.conditions[None]
        return self._context(constants), self.binding.normalise(history.fields[-1])

    def advance(
        self, context: tuple[Tables, Array | None], state: States, noise: Float[Array, "batch noise"] | None
    ) -> tuple[States, Float[Array, "batch 1 side side channel"]]:
        tables, constants = context
        base, scale = self._units(state)
        state = base + scale * self.network(with_constants(state, constants), tables, self.embed_noise(noise))
        return state, state[:, None]

    def predict(
        self,
        window: Observation,
        noise: Float[Array, "batch member noise"] | None,
        keys: Key[Array, " batch"],
        training: bool,
    ) -> Prediction:
        tables, constants = self._context(window.conditions)
        state, following = jnp.unstack(self.binding.normalise(window.fields), axis=1)
        members = 1 if noise is None else noise.shape[1]
        forecast = self.network(
            repeat(with_constants(state, constants), "batch ... -> (member batch) ...", member=members),
            tables,
            self.embed_noise(None if noise is None else rearrange(noise, "batch member n -> (member batch) n")),
            member_keys(keys, members).ravel() if training else None,
        )
        base, scale = self._units(state)
        target = ((following - base) / scale)[:, None]
        return Prediction(forecast.reshape(members, *target.shape), target, jnp.ones([1] * target.ndim))

    def loss_units(self, context: tuple[Tables, Array | None], state: Array) -> tuple[np.ndarray | float, float]:
        return 1 / self._units(state[None])[1], 1.0

    def _context(self, constants: Array | None) -> tuple[Tables, Array | None]:
        if constants is not None and not self.binding.by_position:
            constants = self.binding.of_constants.normalise(constants)
        return self.network.tables(jnp.array([self.config.lead_time])), constants

    def _units(self, state: States) -> tuple[Array | int, np.ndarray | int]:
        """The next state is `base + scale * output`."""
        if self.binding.by_position or self.config.output == "state":
            return 0, 1
        mean, scale = self.binding.delta_moments(state.ndim)
        return state + mean, scale


def raw_binding(config: PoseidonConfig) -> Binding:
    """For a checkpoint that knows no field names or scales."""
    return Binding(
        channels=tuple(Channel(name=f"channel {index}") for index in range(config.outputs)), by_position=True
    )


def _fit(config: PoseidonConfig, data: Sequence[Trajectory], time_stride: int) -> tuple[PoseidonConfig, Binding]:
    """Larger grids are averaged down to the network's. A smaller one is only made square; the network resamples it."""
    first = data[0]
    if len(first.grid) != 2 or min(first.grid) < 2:
        raise InputError(f"{first.source} has a {by(first.grid)} grid, but Poseidon takes 2D data only")
    side = min(config.size, min(first.grid) // 2 * 2)
    binding = dataclasses.replace(standardising_binding(data), grid=(side, side), time_stride=time_stride)
    outputs, residual = len(binding.channels), config.residual and config.output == "state"
    return dataclasses.replace(
        config, inputs=outputs + len(binding.constants), outputs=outputs, residual=residual
    ), binding
