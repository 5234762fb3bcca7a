"""An imported network behind the `Simulator` interface."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float

from jaxretro._util.errors import InputError, by, listing
from jaxretro.backbones.imported.config import ImportedConfig
from jaxretro.backbones.imported.graph import Type
from jaxretro.backbones.imported.network import Network
from jaxretro.core.binding import Binding, with_constants
from jaxretro.core.observation import Observation
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory


class Conditions(NamedTuple):
    """`(*space, constant)` and `(scalar,)`; each is None where the network takes none."""

    constants: Any
    scalars: Any


class Imported(Simulator):
    def __init__(self, config: ImportedConfig, binding: Binding, rngs: nnx.Rngs) -> None:
        super().__init__(binding, history_length=config.history, frames_per_call=1, window_length=config.history + 1)
        channels, constants, result = len(binding.channels), len(binding.constants), config.parsed()[-1].type
        if config.inputs != config.history * channels + constants or result != Type(
            "float32", (1, channels, *config.grid)
        ):
            raise InputError(
                f"a graph from {config.inputs} channels to {result} does not fit {config.history} frames of "
                f"{channels} channels and {constants} constant ones on a {by(config.grid)} grid"
            )
        self.config = config
        self.network = Network(config)

    def conditions(self, trajectory: Trajectory) -> Conditions:
        if trajectory.grid != self.config.grid:
            raise InputError(
                f"{trajectory.source} has a {by(trajectory.grid)} grid, but this {self.config.module} was captured on "
                f"{by(self.config.grid)}. Capture its weights again: from_torch(module, data, trained=sim)"
            )
        return read_conditions(self.binding, self.config.scalars, trajectory)

    def encode(self, history: Observation) -> tuple[Conditions, Float[Array, "frame *space channel"]]:
        return normalised(self.binding, history.conditions), self.binding.normalise(
            jnp.asarray(history.fields[-self.history_length :])
        )

    def advance(
        self,
        context: Conditions,
        state: Float[Array, "member frame *space channel"],
        noise: Float[Array, "member noise"] | None,
    ) -> tuple[Float[Array, "member frame *space channel"], Float[Array, "member 1 *space channel"]]:
        inputs = stacked(state, context.constants)
        frame = self.network(self.config.parsed(), inputs, context.scalars, self.embed_noise(noise))[:, None]
        if self.config.predicts == "scaled_change":
            mean, scale = self.binding.delta_moments(frame.ndim)
            frame = frame * scale + mean
        if self.config.predicts != "state":
            frame = state[:, -1:] + frame
        return jnp.concatenate([state[:, 1:], frame], axis=1), frame

    @staticmethod
    def weight_name(index: int) -> str:
        """What `named_arrays` and checkpoints call `config.weights[index]`."""
        return f"network.weights.{index}.kernel"

    def state_dict(self) -> dict[str, np.ndarray]:
        """The weights under the module's own keys, without the noise branch."""
        pairs = zip(self.config.weights, self.network.weights, strict=True)
        return {key: np.asarray(stored.kernel[...]) for weight, stored in pairs for key in weight.keys}

    def reconfigure(self, config: ImportedConfig) -> ImportedConfig:
        if config != self.config:
            raise InputError("an imported model's settings follow from its module; import it again to change them")
        return config

    def summary(self) -> Iterator[str]:
        config = self.config
        yield f"Module: {config.module}, as {len(config.graph):,} operations on a {by(config.grid)} grid"
        yield f"Predicts: the {config.predicts.replace('_', ' ')}"
        yield f"Scalars: {listing(config.scalars, 99)}"
        yield from (f"Noise site {index}: {site}" for index, site in enumerate(config.sites))


def read_conditions(binding: Binding, scalars: tuple[str, ...], trajectory: Trajectory) -> Conditions:
    if missing := [name for name in scalars if name not in trajectory.scalars]:
        raise InputError(
            f"{trajectory.source} lacks the scalars {listing(missing)}; it has {listing(trajectory.scalars)}"
        )
    values = [trajectory.scalars[name] for name in scalars]
    on_host = all(isinstance(value, np.ndarray) for value in values)
    if on_host and not np.isfinite(values).all():
        raise InputError(f"{trajectory.source} has non-finite values among the scalars {listing(scalars)}")
    return Conditions(binding.read_constants(trajectory), (np if on_host else jnp).stack(values) if values else None)


def normalised(binding: Binding, conditions: Conditions) -> Conditions:
    constants, scalars = (None if each is None else jnp.asarray(each) for each in conditions)
    return Conditions(None if constants is None else binding.of_constants.normalise(constants), scalars)


def stacked(
    frames: Float[Array, "batch frame *space channel"], constants: Float[Array, "*space constant"] | None
) -> Float[Array, "batch *space inputs"]:
    return with_constants(rearrange(frames, "batch frame ... channel -> batch ... (frame channel)"), constants)
