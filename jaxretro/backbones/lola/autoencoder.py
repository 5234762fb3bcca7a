"""Lola's convolutional autoencoder (DCAE). It works on one frame at a time."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float, Key

from jaxretro.backbones.lola.config import AutoencoderConfig, Saturation
from jaxretro.core.tuning import Tunable
from jaxretro.layers.attention import attend
from jaxretro.layers.dropout import dropout
from jaxretro.layers.linear import Conv, Linear
from jaxretro.layers.norms import rms_normalise, standardise
from jaxretro.layers.patches import fold, unfold
from jaxretro.layers.stack import rematerialised

SATURATIONS: dict[Saturation, Callable[[Array], Array]] = {
    "softclip2": lambda z: z * jax.lax.rsqrt(1 + (z / 5) ** 2),
    "softclip": lambda z: z / (1 + jnp.abs(z) / 5),
    "tanh": lambda z: 5 * jnp.tanh(z / 5),
    "arcsinh": jnp.arcsinh,
    "rmsnorm": rms_normalise,
    None: lambda z: z,
}


class Dropout(NamedTuple):
    rate: float
    keys: Key[Array, " frame"]

    def at(self, number: int) -> "Dropout":
        return Dropout(self.rate, jax.vmap(jax.random.fold_in, (0, None))(self.keys, number))


class PixelAttention(Tunable):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.precision = "float32"
        self.qkv = Linear(width, 3 * width, rngs)
        self.output = Linear(width, width, rngs)

    def __call__(self, x: Float[Array, "frame *space width"]) -> Float[Array, "frame *space width"]:
        query, key, value = rearrange(self.qkv(x), "frame ... (n head w) -> n frame (...) head w", n=3, head=self.heads)
        return self.output(attend(query, key, value, self.precision).reshape(x.shape))


class ResidualBlock(nnx.Module):
    def __init__(self, config: AutoencoderConfig, level: int, axes: int, rngs: nnx.Rngs) -> None:
        width, heads = config.widths[level], config.heads[level]
        conv = partial(Conv, taps=(1 if heads else 3,) * axes, rngs=rngs, periodic=config.periodic)
        self.eps = nnx.Variable(jnp.array(1e-5, jnp.float32))
        self.attention = PixelAttention(width, heads, rngs) if heads else None
        self.expand = conv(width, config.ffn_factor * width)
        self.contract = conv(config.ffn_factor * width, width, scale=0.01)

    def __call__(
        self, x: Float[Array, "frame *space width"], drop: Dropout | None
    ) -> Float[Array, "frame *space width"]:
        y = standardise(x, self.eps[...], ddof=1)
        if self.attention is not None:
            y = y + self.attention(y)
        y = jax.nn.silu(self.expand(y))
        return x + self.contract(y if drop is None else dropout(y, *drop))


# A level's blocks are alike, so they share one trace.
_traced_once = jax.jit(ResidualBlock.__call__, inline=True)


class Level(nnx.Module):
    """The blocks at one resolution, and the convolution that links it to the next finer one or to the fields."""

    def __init__(self, config: AutoencoderConfig, level: int, axes: int, link: Conv, rngs: nnx.Rngs) -> None:
        self.link = link
        # Not scanned: inside a scan, XLA's CPU backend differentiates convolutions very slowly.
        self.blocks = nnx.List([ResidualBlock(config, level, axes, rngs) for _ in range(config.blocks[level])])

    def __call__(
        self, x: Float[Array, "frame *space width"], drop: Dropout | None
    ) -> Float[Array, "frame *space width"]:
        for number, block in enumerate(self.blocks):
            x = (
                _traced_once(block, x, None)
                if drop is None
                else rematerialised(partial(block, drop=drop.at(number)), self.link.limits)(x)
            )
        return x


class Autoencoder(nnx.Module):
    parameter_group = "frozen"

    def __init__(self, config: AutoencoderConfig, channels: int, axes: int, rngs: nnx.Rngs) -> None:
        conv = partial(Conv, taps=(3,) * axes, rngs=rngs, periodic=config.periodic)
        self.saturation = config.saturation
        self.cell = (2,) * axes
        self.encoder: nnx.List[Level] = nnx.List([])
        self.decoder: nnx.List[Level] = nnx.List([])
        for level, width in enumerate(config.widths):
            finer = 2**axes * config.widths[level - 1] if level else channels
            for levels, sizes in [(self.encoder, (finer, width)), (self.decoder, (width, finer))]:
                link = _near_identity(conv(*sizes)) if level else conv(*sizes, sensitive=True)
                levels.append(Level(config, level, axes, link, rngs))
        self.to_latent = _near_identity(conv(config.widths[-1], config.latent_channels, sensitive=True))
        self.from_latent = _near_identity(conv(config.latent_channels, config.widths[-1], sensitive=True))

    def encode(
        self, x: Float[Array, "frame ... channel"], drop: Dropout | None = None
    ) -> Float[Array, "frame ... latent"]:
        for index, level in enumerate(self.encoder):
            x = level(level.link(fold(x, self.cell) if index else x), drop and drop.at(index))
        return SATURATIONS[self.saturation](self.to_latent(x))

    def decode(
        self, z: Float[Array, "frame ... latent"], drop: Dropout | None = None
    ) -> Float[Array, "frame ... channel"]:
        x = self.from_latent(z)
        for index, level in reversed(list(enumerate(self.decoder))):
            x = level.link(level(x, drop and drop.at(index)))
            x = unfold(x, self.cell) if index else x
        return x


def _near_identity(conv: Conv) -> Conv:
    """Upstream's start for the links: each output copies one input, so that a deep untrained stack passes a signal."""
    *taps, inputs, outputs = conv.kernel.shape
    diagonal = (*(size // 2 for size in taps), np.arange(outputs) % inputs, np.arange(outputs))
    conv.kernel = nnx.Param((0.01 * conv.kernel[...]).at[diagonal].add(1))
    return conv
