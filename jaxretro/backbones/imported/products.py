"""Matmuls and attention. Under `mixed`, dense layers and attention take bfloat16; the others may be transforms."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxretro._util.devices import on_cpu
from jaxretro.backbones.imported import cpu_convolution
from jaxretro.core.tuning import Precision
from jaxretro.layers.attention import attend
from jaxretro.layers.precision import lax_precision, takes_kernels


def linear(x: Array, weight: Array, *, precision: Precision = "float32") -> Array:
    """`weight` is `(outputs, inputs)`."""
    if x.dtype != jnp.float32:
        return matmul(x, weight.T, precision=precision)
    rows = x.reshape(1, -1, x.shape[-1])
    if on_cpu() and cpu_convolution.suits_dense(rows, weight):
        y = cpu_convolution.dense(rows, weight.T[None], (0,), (1,))
    elif precision == "mixed":
        # On a CPU only a float32 result reaches the fast kernel. On a GPU that would take the gradient in float32.
        narrow = rows[0].astype(jnp.bfloat16), weight.T.astype(jnp.bfloat16)
        y = jnp.matmul(*narrow, preferred_element_type=jnp.float32 if on_cpu() else None)
    else:
        y = matmul(rows[0], weight.T, precision=precision)
    return y.reshape(*x.shape[:-1], -1).astype(jnp.float32)


def matmul(left: Array, right: Array, *, precision: Precision = "float32") -> Array:
    with jax.numpy_rank_promotion("allow"):
        return jnp.matmul(left, right, precision=lax_precision(precision))


def einsum(equation: str, operands: tuple[Array, ...], *, precision: Precision = "float32") -> Array:
    with jax.numpy_rank_promotion("allow"):
        return jnp.einsum(equation, *operands, precision=lax_precision(precision))


def attention(
    query: Float[Array, "batch head token width"],
    key: Float[Array, "batch head source width"],
    value: Float[Array, "batch head source values"],
    bias: Float[Array, "#batch #head #token #source"] | None,
    scale: float,
    *,
    precision: Precision = "float32",
) -> Float[Array, "batch head token values"]:
    width = query.shape[-1]
    if bias is None and value.shape[-1] == width:
        dtype = jnp.bfloat16 if takes_kernels(precision) else jnp.float32
        heads = [x.swapaxes(1, 2).astype(dtype) for x in (query * (scale * math.sqrt(width)), key, value)]
        return attend(heads[0], heads[1], heads[2], precision).swapaxes(1, 2).astype(jnp.float32)
    logits = einsum("bhtw,bhsw->bhts", (query * scale, key), precision=precision) + (0 if bias is None else bias)
    # A token that may see nothing gives zeros, as in PyTorch.
    largest = lax.stop_gradient(logits.max(axis=-1, keepdims=True))
    blind = jnp.isneginf(largest)
    powers = jnp.exp(logits - jnp.where(blind, 0, largest))
    mixed = einsum("bhts,bhsw->bhtw", (powers, value), precision=precision)
    return mixed / jnp.where(blind, 1, powers.sum(axis=-1, keepdims=True))
