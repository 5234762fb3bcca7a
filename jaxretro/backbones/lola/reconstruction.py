"""Lola's autoencoder on its own, as the trainer sees it: a window is one frame, and the target is that frame."""

import dataclasses
from collections.abc import Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Key, PyTree

from jaxretro._util.errors import InputError
from jaxretro.backbones.lola.autoencoder import Autoencoder, Dropout
from jaxretro.backbones.lola.config import ReconstructionConfig
from jaxretro.backbones.lola.fields import require_multiples, scaling_binding
from jaxretro.core.binding import Binding
from jaxretro.core.observation import Observation
from jaxretro.core.prediction import Prediction
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.layers.building import initialised


class LolaAutoencoder(Simulator):
    def __init__(self, config: ReconstructionConfig, binding: Binding, rngs: nnx.Rngs) -> None:
        super().__init__(binding, history_length=1, frames_per_call=0, window_length=1, objective="vmse")
        self.config = config
        self.autoencoder = Autoencoder(config.autoencoder, len(binding.channels), config.space_axes or 0, rngs)
        self.autoencoder.parameter_group = "backbone"

    @classmethod
    def for_data(
        cls, config: ReconstructionConfig, data: Sequence[Trajectory], key: Key[Array, ""]
    ) -> "LolaAutoencoder":
        config = dataclasses.replace(config, space_axes=config.space_axes or len(data[0].grid))
        binding = Binding(channels=config.channels) if config.channels else scaling_binding(data)
        return initialised(cls, config, binding, key)

    def reconfigure(self, config: ReconstructionConfig) -> ReconstructionConfig:
        if config.channels != self.config.channels:
            raise InputError("this autoencoder is bound to its data's fields and scales, so channels cannot change")
        return config

    def conditions(self, trajectory: Trajectory) -> None:
        require_multiples(trajectory, [self.config.autoencoder.reduction] * (self.config.space_axes or 0))

    def encode(self, history: Observation) -> NoReturn:
        raise TypeError("an autoencoder makes no forecasts")

    def advance(self, context: PyTree, state: PyTree, noise: PyTree) -> NoReturn:
        raise TypeError("an autoencoder makes no forecasts")

    def predict(self, window: Observation, noise: None, keys: Key[Array, " batch"], training: bool) -> Prediction:
        frames, config = self.binding.normalise(window.fields), self.config
        encoder_keys, noise_keys, decoder_keys = jax.vmap(lambda key: jax.random.split(key, 3), out_axes=1)(keys)
        latents = self.autoencoder.encode(frames[:, 0], Dropout(config.dropout, encoder_keys) if training else None)
        if training and config.latent_noise:
            latents += config.latent_noise * jax.vmap(lambda key: jax.random.normal(key, latents.shape[1:]))(noise_keys)
        decoded = self.autoencoder.decode(latents, Dropout(config.dropout, decoder_keys) if training else None)
        return Prediction(decoded[None, :, None], frames, jnp.ones([1] * frames.ndim))
