"""cuDNN's fused attention. It takes and gives bfloat16, and keeps the scores in float32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from jaxretro.layers.accelerated.checks import trusted
from jaxretro.layers.rows import HEAD_MULTIPLE

_TRIAL_SCORES = 2**26


def attend(
    query: Float[Array, "batch token head width"],
    key: Float[Array, "batch source head width"],
    value: Float[Array, "batch source head width"],
    scale: float,
) -> Float[Array, "batch token head _"]:
    """The result keeps the padding."""
    tokens, sources = query.shape[1], key.shape[1]
    if tokens % 2 == sources % 2 == 0:
        return jax.nn.dot_product_attention(*map(_padded, (query, key, value)), scale=scale, implementation="cudnn")

    # It has gradients at even lengths only, so each odd one gets a token more, which no query attends to.
    def kernel(query: Array, key: Array, value: Array) -> Array:
        lengths = jnp.full(len(key), sources, jnp.int32)
        return jax.nn.dot_product_attention(
            query, key, value, scale=scale, key_value_seq_lengths=lengths, implementation="cudnn"
        )

    return _mappable(kernel)(*(_padded(x, tokens=x.shape[1] % 2) for x in (query, key, value)))[:, :tokens]


def attend_with_bias(
    query: Float[Array, "batch token head width"],
    key: Float[Array, "batch token head width"],
    value: Float[Array, "batch token head width"],
    bias: Float[Array, "head token token"],
) -> Float[Array, "batch token head _"]:
    # The entries that matter then lie near 0, where bfloat16 is finest.
    bias = bias - jax.lax.stop_gradient(bias.max(axis=-1, keepdims=True))
    return _biased(*map(_padded, (query, key, value)), bias.swapaxes(0, 1)[None].astype(jnp.bfloat16))


def _padded(x: Array, tokens: int = 0) -> Array:
    return jnp.pad(x.astype(jnp.bfloat16), [(0, 0), (0, tokens), (0, 0), (0, -x.shape[-1] % HEAD_MULTIPLE)])


def _mapped_as_heads(function: Callable[..., Any]) -> Callable[..., Any]:
    """For arrays with heads on axis 2.

    JAX's own rule would sum the bias's gradient over the mapped axis, and leave the lengths too few for the batch.
    """
    mapped = jax.custom_batching.custom_vmap(function)

    @mapped.def_vmap
    def fold(count: int, batched: list[bool], *arrays: Array) -> tuple[Any, Any]:
        whole = (
            x if is_batched else jnp.broadcast_to(x, (count, *x.shape))
            for x, is_batched in zip(arrays, batched, strict=True)
        )
        results = mapped(*(rearrange(x, "v b t h w -> b t (v h) w") for x in whole))
        unfold = partial(rearrange, pattern="b t (v h) w -> v b t h w", v=count)
        return jax.tree.map(unfold, results), jax.tree.map(lambda _: True, results)

    return mapped


def _mappable(kernel: Callable[..., Array]) -> Callable[..., Array]:
    """`kernel`, with `vmap` taking the mapped axis as further heads, in its gradient too."""

    @_mapped_as_heads
    def forward(*arrays: Array) -> Array:
        return jax.vjp(kernel, *arrays)[0]

    @_mapped_as_heads
    def backward(cotangent: Array, *arrays: Array) -> tuple[Array, ...]:
        return jax.vjp(kernel, *arrays)[1](cotangent)  # XLA merges this forward pass with the first

    @jax.custom_vjp
    def call(*arrays: Array) -> Array:
        return _mapped_as_heads(kernel)(*arrays)

    call.defvjp(lambda *arrays: (forward(*arrays), arrays), lambda arrays, cotangent: backward(cotangent, *arrays))
    return call


@_mappable
def _biased(query: Array, key: Array, value: Array, bias: Array) -> Array:
    return jax.nn.dot_product_attention(query, key, value, bias.swapaxes(1, 2), scale=1.0, implementation="cudnn")


def is_trusted(
    fused: Callable[..., Array], plain: Callable[..., Array], query: Array, key: Array, value: Array, *bias: Array
) -> bool:
    batch, tokens, heads, width = query.shape
    batch = min(max(_TRIAL_SCORES // (heads * tokens * key.shape[1]), 1), batch)
    shapes = [jax.ShapeDtypeStruct((batch, *x.shape[1:]), jnp.bfloat16) for x in (query, key, value)]
    shapes += [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in bias]

    def on_random_arrays(path: Callable[..., Array]) -> Callable[..., list[Array]]:
        # With a bias, scores are unscaled. Random ones would be so large that only one key had any weight.
        return lambda query, *others: [path(query / 8 if bias else query, *others)]

    name = f"cuDNN's attention {'with a bias ' * len(bias)}over {tokens} tokens of width {width}"
    return trusted(name, on_random_arrays(fused), on_random_arrays(plain), shapes)
