"""A residual network for periodic 2D data, as a family that jaxretro's commands and checkpoints know."""

from dataclasses import dataclass
from functools import partial

from flax import nnx

import jaxretro


@dataclass(frozen=True)
class ConvNetConfig:
    width: int = 32


class ConvNet(jaxretro.Simulator):
    def __init__(self, config, binding, rngs):
        super().__init__(binding, history_length=1, frames_per_call=1, window_length=2)
        conv = partial(nnx.Conv, kernel_size=(3, 3), padding="CIRCULAR", rngs=rngs)
        self.config = config
        self.expand = conv(len(binding.channels), config.width)
        self.modulation = jaxretro.Modulation(config.width, parts=2)
        self.contract = conv(config.width, len(binding.channels))

    def encode(self, history):
        return None, self.binding.normalise(history.fields[-1])

    def advance(self, context, state, noise):
        scale, shift = self.modulation(self.embed_noise(noise))[:, :, None, None]
        state = state + self.contract(nnx.gelu((1 + scale) * self.expand(state) + shift))
        return state, state[:, None]


FAMILY = jaxretro.Family(
    name="convnet",
    simulator=ConvNet,
    config=ConvNetConfig,
    retrofit_defaults={"batch": 8, "backbone_rate": 1e-3, "noise_rate": 1e-2},
)
