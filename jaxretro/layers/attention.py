"""Softmax attention, by a fused kernel where one applies."""

import math
from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
from einops import rearrange
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxretro._util.devices import on_cpu
from jaxretro.core.tuning import Precision
from jaxretro.layers.chunks import map_chunks
from jaxretro.layers.linear import MATMUL
from jaxretro.layers.precision import lax_precision, takes_kernels
from jaxretro.layers.rows import row_sum, row_width

# Scores held at once without the fused kernel. On a CPU they should stay in the cache.
_CPU_SCORES = 3 * 2**20
_GPU_SCORES = 2**28
_CPU_VALUES = 2**19
_WIDEST_FOR_CUDNN = 128


def attend(
    query: Float[Array, "batch token head padded"],
    key: Float[Array, "batch source head padded"],
    value: Float[Array, "batch source head padded"],
    precision: Precision,
    width: int | None = None,
) -> Float[Array, "batch token head _"]:
    """Heads may come with zeros past their `width`."""
    width = width or query.shape[-1]

    def plain(*arrays: Array) -> Array:
        heads = [rearrange(x.astype(jnp.float32), "b t h w -> (b h) t w") for x in arrays]
        most = (_CPU_SCORES if on_cpu() else _GPU_SCORES) // (query.shape[1] * key.shape[1])
        attention = partial(_attend_heads, precision=precision)
        mixed = map_chunks(attention, heads[0] / math.sqrt(width), *heads[1:], most=most)
        return checkpoint_name(rearrange(mixed[..., :width], "(b h) t w -> b t h w", b=len(arrays[0])), MATMUL)

    if not _takes_cudnn(precision, key.shape[1], width):
        return plain(query, key, value)
    from jaxretro.layers.accelerated import cudnn

    def fused(query: Array, key: Array, value: Array) -> Array:
        return cudnn.attend(query, key, value, 1 / math.sqrt(width))[..., :width]

    return (fused if cudnn.is_trusted(fused, plain, query, key, value) else plain)(query, key, value)


def attend_with_bias(
    query: Float[Array, "batch token head width"],
    key: Float[Array, "batch token head width"],
    value: Float[Array, "batch token head width"],
    bias: Float[Array, "head token token"],
    precision: Precision,
) -> Float[Array, "batch token head width"]:
    """With unscaled scores. These stay in float32 at any precision: at up to 100, bfloat16 would be off by tenths."""
    _, tokens, _, width = query.shape

    def plain(query: Array, key: Array, value: Array, bias: Array) -> Array:
        heads = [x.astype(jnp.float32).swapaxes(1, 2) for x in (query, key, value)]
        most = (_CPU_SCORES if on_cpu() else _GPU_SCORES) // bias.size
        mixed = map_chunks(partial(_attend_heads, precision=precision, bias=bias), *heads, most=most)
        return checkpoint_name(mixed, MATMUL).swapaxes(1, 2)

    if not _takes_cudnn(precision, tokens, width) or tokens % 2:  # it takes a bias at even lengths only
        return plain(query, key, value, bias)
    from jaxretro.layers.accelerated import cudnn

    def fused(*arrays: Array) -> Array:
        return cudnn.attend_with_bias(*arrays)[..., :width]

    return (fused if cudnn.is_trusted(fused, plain, query, key, value, bias) else plain)(query, key, value, bias)


def _takes_cudnn(precision: Precision, tokens: int, width: int) -> bool:
    return takes_kernels(precision) and tokens > 1 and width <= _WIDEST_FOR_CUDNN and not on_cpu()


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

    # A CPU is faster with small matrix products.
    def products(query: Array, key: Array, value: Array) -> Array:
        logits = jnp.einsum("nhtw,nhsw->nhts", query, key) + jnp.moveaxis(bias, -1, 0)[None]
        return jnp.einsum("nhts,nhsw->nhtw", jax.nn.softmax(logits), value)

    rows = [rearrange(x, "b step token h w -> (b token) h step w") for x in (query, key, value)]
    mixed = map_chunks(products, *rows, most=_CPU_VALUES // rows[1][0].size)
    return rearrange(mixed, "(b token) h step w -> b step token h w", b=len(query))


def attend_to_each(
    queries: list[Array], keys: list[Array], values: list[Array], bias: Callable[[int, int], Array | None]
) -> list[Array]:
    """`attend_briefly` for `fuse`, with an array for each step. A `bias(step, source)` of None masks that pair."""
    mixed = []
    for step, query in enumerate(queries):
        query = query * (1 / math.sqrt(row_width(query)))
        seen = {source: offset for source in range(len(keys)) if (offset := bias(step, source)) is not None}
        logits = [row_sum(query * keys[source]) + offset for source, offset in seen.items()]
        largest = jax.lax.stop_gradient(reduce(jnp.maximum, logits))
        powers = [jnp.exp(logit - largest) for logit in logits]
        share = 1 / reduce(jnp.add, powers)
        mixed.append(reduce(jnp.add, (power * share * values[at] for at, power in zip(seen, powers, strict=True))))
    return mixed
