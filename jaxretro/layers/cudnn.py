"""cuDNN's fused attention. It takes and gives bfloat16, and keeps the scores in float32."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float

from jaxretro.layers.precision import Precision, on_cpu, takes_kernels

#: It takes heads whose width is a multiple of this. Zeros change no score.
HEAD_MULTIPLE = 8
_WIDEST = 128


def applies(precision: Precision, tokens: int, width: int) -> bool:
    return takes_kernels(precision) and tokens > 1 and width <= _WIDEST and not on_cpu()


def attend(
    query: Float[Array, "batch token head width"],
    key: Float[Array, "batch source head width"],
    value: Float[Array, "batch source head width"],
    scale: float,
) -> Float[Array, "batch token head _"]:
    """The result keeps the padding."""
    return jax.nn.dot_product_attention(*map(_padded, (query, key, value)), scale=scale, implementation="cudnn")


def attend_with_bias(
    query: Float[Array, "batch token head width"],
    key: Float[Array, "batch token head width"],
    value: Float[Array, "batch token head width"],
    bias: Float[Array, "head token token"],
) -> Float[Array, "batch token head _"]:
    # The entries that matter then lie near 0, where bfloat16 is finest.
    bias = bias - jax.lax.stop_gradient(bias.max(axis=-1, keepdims=True))
    return _biased(*map(_padded, (query, key, value)), bias.swapaxes(0, 1)[None].astype(jnp.bfloat16))


def _padded(x: Array) -> Array:
    return jnp.pad(x.astype(jnp.bfloat16), [(0, 0)] * 3 + [(0, -x.shape[-1] % HEAD_MULTIPLE)])


def _mapped_as_heads(function: Callable[..., Any]) -> Callable[..., Any]:
    """For arrays with heads on axis 2. JAX's own `vmap` would sum the bias's gradient over the mapped axis."""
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


def _kernel(query: Array, key: Array, value: Array, bias: Array) -> Array:
    return jax.nn.dot_product_attention(query, key, value, bias.swapaxes(1, 2), scale=1.0, implementation="cudnn")


@_mapped_as_heads
def _forward(*arrays: Array) -> Array:
    return jax.vjp(_kernel, *arrays)[0]


@_mapped_as_heads
def _backward(cotangent: Array, *arrays: Array) -> tuple[Array, ...]:
    return jax.vjp(_kernel, *arrays)[1](cotangent)  # XLA merges this forward pass with the first


@jax.custom_vjp
def _biased(query: Array, key: Array, value: Array, bias: Array) -> Array:
    return _mapped_as_heads(_kernel)(query, key, value, bias)


_biased.defvjp(lambda *arrays: (_forward(*arrays), arrays), lambda arrays, cotangent: _backward(cotangent, *arrays))
