"""A block: attention along time at each token, then attention and a feed-forward layer within each frame."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxretro.backbones.walrus.config import WalrusConfig
from jaxretro.backbones.walrus.norm import inverse_norm
from jaxretro.core.tuning import Precision, Tunable
from jaxretro.layers.attention import attend, attend_briefly, attend_to_each
from jaxretro.layers.fusion import Narrow, Operand, fuse
from jaxretro.layers.linear import Linear
from jaxretro.layers.norms import LayerNorm
from jaxretro.layers.positions import rotate
from jaxretro.layers.precision import takes_kernels
from jaxretro.layers.rows import HEAD_MULTIPLE

Tokens = Float[Array, "batch member frame token width"]
KeptTokens = Float[Array, "batch member kept token width"]

Norms = tuple[LayerNorm, LayerNorm]

_LAG_ROWS = 32
# A kernel holds every frame of a token in registers.
_KERNEL_FRAMES = 8
# Upstream starts each branch near zero by drawing its last layer this much smaller than usual.
_QUIET = {"scale": math.sqrt(6 / 5) * 1e-6, "bias_scale": 1e-6}


class Conditioning(NamedTuple):
    """What noise and drop path do to a branch. Each array is `(batch, member, frame, width)`, or broadcasts to that."""

    scale: Array
    shift: Array
    gate: Array

    def modulate(self, x: Array, norm_scale: Array, precision: Precision) -> tuple[Array, Array]:
        """`x` itself, to go on with, and the branch's input."""
        scale = inverse_norm(x) * ((1 + self.scale) * norm_scale[None, None, None])[..., None, :]
        return fuse(_scale, x, scale, self.shift[..., None, :], as_kernel=takes_kernels(precision), sums_rows=False)

    def from_frame(self, first: int) -> "Conditioning":
        return Conditioning(*(part if part.shape[2] == 1 else part[:, :, first:] for part in self))


class TimeMixing(Tunable):
    def __init__(self, config: WalrusConfig, rngs: nnx.Rngs) -> None:
        self.heads, self.causal = config.time_heads or config.heads, config.causal
        self.precision = "float32"
        self.norm_scale = nnx.Param(jnp.ones(config.width))
        self.qkv = Linear(config.width, 3 * config.width, rngs)
        self.query_norm = LayerNorm(config.width // self.heads)
        self.key_norm = LayerNorm(config.width // self.heads)
        self.lag_bias = nnx.Param(rngs.params.normal((_LAG_ROWS, self.heads)))
        self.output = Linear(config.width, config.width, rngs, **_QUIET)  # type: ignore[arg-type]

    def __call__(self, x: Tokens, conditioning: Conditioning, first: int) -> KeptTokens:
        """Gives the frames from `first` on. Earlier ones serve only as keys and values."""
        frames, _, width = x.shape[2:]
        x, y = conditioning.modulate(x, self.norm_scale[...], self.precision)
        y = rearrange(y, "batch member ... -> (batch member) ...")
        query, key, value = (
            self.qkv.operand(y[:, start:], self.heads, -1, columns=slice(at * width, (at + 1) * width), in_parts=True)
            for at, start in enumerate([first, 0, 0])
        )
        lags = np.arange(first, frames)[:, None] - np.arange(frames)
        if takes_kernels(self.precision) and frames <= _KERNEL_FRAMES:
            least = 0 if self.causal else lags.min()
            bias = Operand(self._bias(np.arange(least, frames))[:, None, :, None], in_parts=True)
            attention, norms = partial(_attend_along_time, lags - least), (self.query_norm, self.key_norm)
            mixed = fuse(attention, query, key, value, norms, bias, as_kernel=True, along=-3, parts=-4)
        else:
            masked = jnp.where(self.causal & (lags[..., None] < 0), -jnp.inf, self._bias(lags))
            mixed = attend_briefly(self.query_norm(query.total()), self.key_norm(key.total()), value.total(), masked)
        x = x[:, :, first:]
        return x + conditioning.from_frame(first).gate[..., None, :] * self.output(mixed.reshape(x.shape))

    def _bias(self, lags: Int[np.ndarray, "*lag"]) -> Float[Array, "*lag head"]:
        return self.lag_bias[...][_lag_rows(lags, self.causal)]


class SpaceMixing(Tunable):
    def __init__(self, config: WalrusConfig, rngs: nnx.Rngs) -> None:
        self.heads, self.hidden = config.heads, config.hidden or 2 * config.width
        self.precision = "float32"
        self.norm_scale = nnx.Param(jnp.ones(config.width))
        self.expand = Linear(config.width, 2 * self.hidden + 3 * config.width, rngs)
        self.query_norm = LayerNorm(config.width // config.heads)
        self.key_norm = LayerNorm(config.width // config.heads)
        self.output = Linear(config.width, config.width, rngs, bias=False, **_QUIET)  # type: ignore[arg-type]
        self.contract = Linear(self.hidden, config.width, rngs, **_QUIET)  # type: ignore[arg-type]

    def __call__(self, x: Tokens, conditioning: Conditioning, rotation: Float[Array, "2 #batch token entry"]) -> Tokens:
        (x, y), width = conditioning.modulate(x, self.norm_scale[...], self.precision), x.shape[-1] // self.heads
        fused = partial(fuse, as_kernel=takes_kernels(self.precision))
        halves = self.expand.operand(y, 2, -1, columns=slice(2 * self.hidden), in_parts=True)
        hidden = fused(_gate, halves, along=-3, parts=-2, sums_rows=False)[..., 0, :]
        heads = self.expand.operand(y, 3, self.heads, -1, columns=slice(2 * self.hidden, None), in_parts=True)
        turn = tuple(rotation[:, :, None, None, :, None, None])
        heads = fused(_prepare_heads, heads, (self.query_norm, self.key_norm), turn, along=-4, parts=-3)
        query, key, value = (rearrange(part, "... t 1 h w -> (...) t h w") for part in heads)
        mixed = attend(query, key, value, self.precision, width)
        branch = self.output(mixed.reshape(x.shape)) + self.contract(hidden)
        return x + conditioning.gate[..., None, :] * branch


class Block(nnx.Module):
    def __init__(self, config: WalrusConfig, rngs: nnx.Rngs) -> None:
        self.time = TimeMixing(config, rngs)
        self.space = SpaceMixing(config, rngs)

    def __call__(
        self,
        x: Tokens,
        time: Conditioning,
        space: Conditioning,
        rotation: Float[Array, "2 #batch token entry"],
        first: int = 0,
    ) -> KeptTokens:
        return self.space(self.time(x, time, first), space.from_frame(first), rotation)


def _attend_along_time(
    rows: np.ndarray, queries: list[Array], keys: list[Array], values: list[Array], norms: Norms, bias: list[Array]
) -> Narrow:
    """`rows` has each pair of frames' entry in `bias`, or a negative number if the pair is masked."""

    def offset(step: int, source: int) -> Array | None:
        return bias[rows[step, source]] if rows[step, source] >= 0 else None

    return Narrow(attend_to_each(list(map(norms[0], queries)), list(map(norms[1], keys)), values, offset))


def _scale(x: Array, scale: Array, shift: Array) -> tuple[Array, Narrow]:
    return x, Narrow(x * scale + shift)


def _gate(halves: list[Array]) -> Narrow:
    return Narrow(halves[0] * jax.nn.silu(halves[1]))


def _prepare_heads(heads: list[Array], norms: Norms, rotation: tuple[Array, Array]) -> tuple[Narrow, ...]:
    query, key = (rotate(norm(part), *rotation, adjacent=True) for norm, part in zip(norms, heads, strict=False))
    return tuple(Narrow(part, HEAD_MULTIPLE) for part in (query, key, heads[2]))


def _lag_rows(lags: Int[np.ndarray, "*lag"], causal: bool) -> Int[np.ndarray, "*lag"]:
    """T5's buckets: a row for each short lag, then wider ones up to 32. Future frames, if seen, take the upper half."""
    rows = _LAG_ROWS if causal else _LAG_ROWS // 2
    distance, exact = np.abs(lags), rows // 2
    wide = exact + (np.log2(np.maximum(distance, exact) / exact) / np.log2(32 / exact) * exact).astype(int)
    return np.where(distance < exact, distance, np.minimum(wide, rows - 1)) + (0 if causal else rows * (lags < 0))
