"""A block: attention along time at each token, then attention and a feed-forward layer within each frame."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxretro.backbones.walrus.config import WalrusConfig
from jaxretro.backbones.walrus.norm import normalise_over_space
from jaxretro.layers.attention import attend, attend_briefly
from jaxretro.layers.linear import Linear
from jaxretro.layers.norms import LayerNorm
from jaxretro.layers.positions import rotate
from jaxretro.layers.precision import Precise

Tokens = Float[Array, "batch member frame token width"]
KeptTokens = Float[Array, "batch member kept token width"]

_LAG_ROWS = 32
# Upstream starts each branch near zero by drawing its last layer this much smaller than usual.
_QUIET = {"scale": math.sqrt(6 / 5) * 1e-6, "bias_scale": 1e-6}


class Steering(NamedTuple):
    """What noise and drop path do to a branch. Each array is `(batch, member, frame, width)`, or broadcasts to that."""

    scale: Array
    shift: Array
    gate: Array

    def modulate(self, x: Array, norm_scale: Array) -> Array:
        scale = (1 + self.scale) * norm_scale[None, None, None]
        return normalise_over_space(x) * scale[..., None, :] + self.shift[..., None, :]

    def from_frame(self, first: int) -> "Steering":
        return Steering(*(part if part.shape[2] == 1 else part[:, :, first:] for part in self))


class TimeMixing(nnx.Module):
    def __init__(self, config: WalrusConfig, rngs: nnx.Rngs) -> None:
        self.heads, self.causal = config.time_heads or config.heads, config.causal
        self.norm_scale = nnx.Param(jnp.ones(config.width))
        self.qkv = Linear(config.width, 3 * config.width, rngs)
        self.query_norm = LayerNorm(config.width // self.heads)
        self.key_norm = LayerNorm(config.width // self.heads)
        self.lag_bias = nnx.Param(rngs.params.normal((_LAG_ROWS, self.heads)))
        self.output = Linear(config.width, config.width, rngs, **_QUIET)  # type: ignore[arg-type]

    def __call__(self, x: Tokens, steering: Steering, first: int) -> KeptTokens:
        """Gives the frames from `first` on. Earlier ones serve only as keys and values."""
        frames, _, width = x.shape[2:]
        y = steering.modulate(x, self.norm_scale[...])

        def project(y: Array, part: int) -> Array:
            projected = self.qkv(y, slice(part * width, (part + 1) * width))
            return rearrange(projected, "b m frame token (head w) -> (b m) frame token head w", head=self.heads)

        query, key, value = self.query_norm(project(y[:, :, first:], 0)), self.key_norm(project(y, 1)), project(y, 2)
        lags = np.arange(first, frames)[:, None] - np.arange(frames)
        bias = self.lag_bias[...][_lag_rows(lags, self.causal)]
        mixed = attend_briefly(
            query, key, value, jnp.where(lags[..., None] < 0, -jnp.inf, bias) if self.causal else bias
        )
        x = x[:, :, first:]
        return x + steering.from_frame(first).gate[..., None, :] * self.output(mixed.reshape(x.shape))


class SpaceMixing(Precise):
    def __init__(self, config: WalrusConfig, rngs: nnx.Rngs) -> None:
        self.heads, self.hidden = config.heads, config.hidden or 2 * config.width
        self.precision = "float32"
        self.norm_scale = nnx.Param(jnp.ones(config.width))
        self.expand = Linear(config.width, 2 * self.hidden + 3 * config.width, rngs)
        self.query_norm = LayerNorm(config.width // config.heads)
        self.key_norm = LayerNorm(config.width // config.heads)
        self.output = Linear(config.width, config.width, rngs, bias=False, **_QUIET)  # type: ignore[arg-type]
        self.contract = Linear(self.hidden, config.width, rngs, **_QUIET)  # type: ignore[arg-type]

    def __call__(self, x: Tokens, steering: Steering, rotation: Float[Array, "2 #batch token pair"]) -> Tokens:
        y = steering.modulate(x, self.norm_scale[...])
        stops = np.cumsum([self.hidden] * 2 + [x.shape[-1]] * 3).tolist()
        signal, gate, *qkv = (self.expand(y, slice(*span)) for span in zip([0, *stops], stops, strict=False))
        query, key, value = (part.reshape(*x.shape[:-1], self.heads, -1) for part in qkv)
        cos, sin = rotation[:, :, None, None, :, None]
        query, key = (rotate(part, cos, sin, adjacent=True) for part in (self.query_norm(query), self.key_norm(key)))
        query, key, value = (part.reshape(-1, *part.shape[3:]) for part in (query, key, value))
        mixed = attend(query, key, value, self.precision)
        branch = self.output(mixed.reshape(x.shape)) + self.contract(signal * jax.nn.silu(gate))
        return x + steering.gate[..., None, :] * branch


class Block(nnx.Module):
    def __init__(self, config: WalrusConfig, rngs: nnx.Rngs) -> None:
        self.time = TimeMixing(config, rngs)
        self.space = SpaceMixing(config, rngs)

    def __call__(
        self, x: Tokens, time: Steering, space: Steering, rotation: Float[Array, "2 #batch token pair"], first: int = 0
    ) -> KeptTokens:
        return self.space(self.time(x, time, first), space.from_frame(first), rotation)


def _lag_rows(lags: Int[np.ndarray, "kept frame"], causal: bool) -> Int[np.ndarray, "kept frame"]:
    """T5's buckets: a row for each short lag, then wider ones up to 32. Future frames, if seen, take the upper half."""
    rows = _LAG_ROWS if causal else _LAG_ROWS // 2
    distance, exact = np.abs(lags), rows // 2
    wide = exact + (np.log2(np.maximum(distance, exact) / exact) / np.log2(32 / exact) * exact).astype(int)
    return np.where(distance < exact, distance, np.minimum(wide, rows - 1)) + (0 if causal else rows * (lags < 0))
