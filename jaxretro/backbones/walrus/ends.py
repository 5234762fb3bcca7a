"""The two strided convolutions from fields to tokens, and the two transposed ones back."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxretro.backbones.walrus.config import INSIDE_ROW, OPEN_ROW, RESERVED_ROWS, WALL_ROW, WalrusConfig
from jaxretro.backbones.walrus.geometry import KERNELS, Axis
from jaxretro.backbones.walrus.layout import Layout
from jaxretro.backbones.walrus.norm import normalise_over_space
from jaxretro.core.tuning import Precision
from jaxretro.layers.linear import multiply, uniform
from jaxretro.layers.patches import overlap_add, overlapping_patches

OUTER, INNER = range(2)
_OUTER_TAPS, _INNER_TAPS = ((size,) * 3 for size in KERNELS)


class Encoder(NamedTuple):
    """The weights for one layout, with its rows chosen and its missing axis summed away."""

    outer: Float[Array, "patch inner"]
    outer_scale: Float[Array, " inner"]
    inner: Float[Array, "inner_patch width"]
    inner_scale: Float[Array, " width"]

    def apply(
        self, x: Float[Array, "frame *padded channel"], axes: tuple[Axis, ...], precision: Precision
    ) -> Float[Array, "frame *tokens width"]:
        for level, kernel, scale in [(OUTER, self.outer, self.outer_scale), (INNER, self.inner, self.inner_scale)]:
            patches = overlapping_patches(x, KERNELS[level], tuple(axis.strides[level] for axis in axes))
            x = _activate(multiply(patches, kernel, precision, sensitive=level == OUTER), scale)
        return x


class Decoder(NamedTuple):
    """The weights for one layout, with only the rows that are forecast and its missing axis averaged away."""

    inner: Float[Array, "width inner_patch"]
    inner_scale: Float[Array, " inner"]
    outer: Float[Array, "inner patch"]
    bias: Float[Array, " channel"]

    def apply(
        self, x: Float[Array, "frame *tokens width"], axes: tuple[Axis, ...], precision: Precision
    ) -> Float[Array, "frame *padded channel"]:
        x = _activate(_spread(x, self.inner, INNER, axes, precision), self.inner_scale)
        x = _spread(x, self.outer, OUTER, axes, precision)
        return x + jnp.broadcast_to(self.bias, x.shape)


class EncoderDecoder(nnx.Module):
    """The encoder and decoder for data of one dimension. Kernels have three axes even so, and are trained with all."""

    def __init__(self, config: WalrusConfig, rngs: nnx.Rngs) -> None:
        rows, inner, width = config.rows, config.inner, config.width
        outer_taps, inner_taps = math.prod(_OUTER_TAPS), math.prod(_INNER_TAPS)
        self.embed_outer = nnx.Param(uniform((*_OUTER_TAPS, rows, inner), rows * outer_taps, rngs))
        self.embed_outer_scale = nnx.Param(jnp.ones(inner))
        self.embed_inner = nnx.Param(uniform((*_INNER_TAPS, inner, width), inner * inner_taps, rngs))
        self.embed_inner_scale = nnx.Param(jnp.ones(width))
        self.debed_inner = nnx.Param(uniform((width, *_INNER_TAPS, inner), inner * inner_taps, rngs))
        self.debed_inner_scale = nnx.Param(jnp.ones(inner))
        self.debed_outer = nnx.Param(uniform((inner, *_OUTER_TAPS, rows), rows * outer_taps, rngs))
        self.debed_bias = nnx.Param(uniform((rows,), rows * outer_taps, rngs))

    def encoder(self, layout: Layout, input_gain: Float[Array, " 1"]) -> Encoder:
        missing = layout.missing_slots
        # As upstream, the inside flag is scaled with the fields, and the other two are not.
        scale = math.sqrt((len(self.debed_bias) - RESERVED_ROWS) / (len(layout.rows) + layout.zero_channels))
        gains = jnp.concatenate([scale * jnp.repeat(input_gain, len(layout.rows)), jnp.array([scale, 1, 1])])
        outer = self.embed_outer[...][..., np.array([*layout.rows, INSIDE_ROW, WALL_ROW, OPEN_ROW]), :].sum(missing)
        return Encoder(
            rearrange(outer * jnp.broadcast_to(gains[:, None], outer.shape), "... inner -> (...) inner"),
            self.embed_outer_scale[...],
            rearrange(self.embed_inner[...].sum(missing), "... width -> (...) width"),
            self.embed_inner_scale[...],
        )

    def decoder(self, layout: Layout) -> Decoder:
        missing, rows = [slot + 1 for slot in layout.missing_slots], np.array(layout.rows[: layout.forecast_channels])
        return Decoder(
            rearrange(self.debed_inner[...].mean(missing), "width ... -> width (...)"),
            self.debed_inner_scale[...],
            rearrange(self.debed_outer[...][..., rows].mean(missing), "inner ... -> inner (...)"),
            self.debed_bias[...][rows],
        )

    def add_rows(self, count: int, rngs: nnx.Rngs) -> None:
        """Known fields keep their forecasts. New ones start with no predicted change."""
        *taps, rows, inner = self.embed_outer.shape
        # The encoder scales its input up with the number of rows, which this cancels.
        gains = np.full((1, 1, 1, rows, 1), math.sqrt(1 - count / (rows + count - RESERVED_ROWS)), np.float32)
        gains[..., [WALL_ROW, OPEN_ROW], :] = 1
        fresh = uniform((*taps, count, inner), (rows + count) * math.prod(taps), rngs)
        self.embed_outer = nnx.Param(jnp.concatenate([self.embed_outer[...] * gains, fresh], axis=-2))
        self.debed_outer = nnx.Param(jnp.pad(self.debed_outer[...], [(0, 0)] * 4 + [(0, count)]))
        self.debed_bias = nnx.Param(jnp.pad(self.debed_bias[...], (0, count)))


def _activate(x: Float[Array, "frame *space channel"], scale: Float[Array, " channel"]) -> Array:
    flat = normalise_over_space(x.astype(jnp.float32).reshape(len(x), -1, len(scale)))
    return jax.nn.silu(flat * scale[None, None]).reshape(x.shape)


def _spread(x: Array, kernel: Array, level: int, axes: tuple[Axis, ...], precision: Precision) -> Array:
    """A transposed convolution. On periodic axes it first wraps its input, overlap cells and all, as upstream does."""
    size, strides = KERNELS[level], tuple(axis.strides[level] for axis in axes)
    wraps = [(size - stride) // stride * axis.periodic for axis, stride in zip(axes, strides, strict=True)]
    patches = multiply(x, kernel, precision, sensitive=level == OUTER).astype(jnp.float32)
    x = overlap_add(jnp.pad(patches, [(0, 0), *((wrap, wrap) for wrap in wraps), (0, 0)], "wrap"), size, strides)
    # Upstream crops size - stride, which is too much where the stride does not divide the size.
    for index, (wrap, stride) in enumerate(zip(wraps, strides, strict=True), 1):
        x = lax.slice_in_dim(x, wrap * stride, x.shape[index] - wrap * stride, axis=index)
    return x
