"""Softmax attention, by cuDNN's fused kernel where that applies."""

import math
from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxretro.layers.chunks import map_chunks
from jaxretro.layers.linear import PRODUCT
from jaxretro.layers.precision import Precision, lax_precision, on_cpu

# Scores held at once without the fused kernel. On a CPU they should stay in the cache.
_CPU_SCORES = 3 * 2**20
_GPU_SCORES = 2**28
_CPU_VALUES = 2**19


def attend(
    query: Float[Array, "batch token head width"],
    key: Float[Array, "batch source head width"],
    value: Float[Array, "batch source head width"],
    precision: Precision,
) -> Float[Array, "batch token head width"]:
    width = query.shape[-1]
    if precision == "mixed" and width <= 128 and has_cudnn_attention():
        # The kernel takes widths that are multiples of 8. Zeros change no score.
        padding = [(0, 0)] * 3 + [(0, -width % 8)]
        padded = (jnp.pad(x.astype(jnp.bfloat16), padding) for x in (query, key, value))
        mixed = jax.nn.dot_product_attention(*padded, scale=1 / math.sqrt(width), implementation="cudnn")[..., :width]
    else:
        heads = [rearrange(x, "b t h w -> (b h) t w") for x in (query / math.sqrt(width), key, value)]
        most = (_CPU_SCORES if on_cpu() else _GPU_SCORES) // (query.shape[1] * key.shape[1])
        mixed = map_chunks(partial(_attend_heads, precision=precision), *heads, most=most)
        mixed = rearrange(mixed, "(b h) t w -> b t h w", b=len(query))
    return checkpoint_name(mixed, PRODUCT).astype(jnp.float32)


def attend_with_bias(
    query: Float[Array, "batch *head token width"],
    key: Float[Array, "batch *head token width"],
    value: Float[Array, "batch *head token width"],
    bias: Float[Array, "*head token token"],
    precision: Precision,
) -> Float[Array, "batch *head token width"]:
    """With unscaled scores, in float32 at any precision: at up to 100, bfloat16 would be off by tenths."""
    most = (_CPU_SCORES if on_cpu() else _GPU_SCORES) // bias.size
    mixed = map_chunks(partial(_attend_heads, precision=precision, bias=bias), query, key, value, most=most)
    return checkpoint_name(mixed, PRODUCT)


def _attend_heads(query: Array, key: Array, value: Array, precision: Precision, bias: Array | None = None) -> Array:
    logits = jnp.einsum("...tw,...sw->...ts", query, key, precision=lax_precision(precision))
    logits = logits if bias is None else logits + bias[None]
    powers = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=-1, keepdims=True)))
    # The softmax's division comes last, on the smaller array.
    mixed = jnp.einsum("...ts,...sw->...tw", powers, value, precision=lax_precision(precision))
    return mixed / powers.sum(axis=-1, keepdims=True)


def attend_briefly(
    query: Float[Array, "batch step token head width"],
    key: Float[Array, "batch source token head width"],
    value: Float[Array, "batch source token head width"],
    bias: Float[Array, "step source head"],
) -> Float[Array, "batch step token head width"]:
    """Attention along an axis of a few steps, at each token. It is too small for a GPU's matrix units."""
    query = query / math.sqrt(query.shape[-1])
    if not on_cpu():
        logits = (query[:, :, None] * key[:, None]).sum(axis=-1) + bias[None, :, :, None]
        return (jax.nn.softmax(logits, axis=2)[..., None] * value[:, None]).sum(axis=2)

    # jaxlib 0.10.2 compiles the sums above to wrong results on a CPU, once the arrays are large.
    def products(query: Array, key: Array, value: Array) -> Array:
        logits = jnp.einsum("nhtw,nhsw->nhts", query, key) + jnp.moveaxis(bias, -1, 0)[None]
        return jnp.einsum("nhts,nhsw->nhtw", jax.nn.softmax(logits), value)

    rows = [rearrange(x, "b step token h w -> (b token) h step w") for x in (query, key, value)]
    mixed = map_chunks(products, *rows, most=_CPU_VALUES // rows[1][0].size)
    return rearrange(mixed, "(b token) h step w -> b step token h w", b=len(query))


def has_cudnn_attention() -> bool:
    """The kernel needs an NVIDIA GPU of the Ampere generation or later."""
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8
