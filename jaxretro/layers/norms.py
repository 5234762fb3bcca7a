"""Normalisations over the last axis, with PyTorch's epsilon."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxretro.layers.rows import row_sum, row_width


def standardise(
    x: Float[Array, "*shape"], eps: float | Float[Array, ""] = 1e-5, ddof: int = 0
) -> Float[Array, "*shape"]:
    rows = x.reshape(-1, x.shape[-1])  # on a CPU, half the time of the same on many axes
    centred = rows - row_sum(rows) / row_width(x)
    return (centred * lax.rsqrt(row_sum(centred**2) / (row_width(x) - ddof) + eps)).reshape(x.shape)


def rms_normalise(x: Float[Array, "*shape"], eps: float = 1e-5) -> Float[Array, "*shape"]:
    return x * lax.rsqrt(row_sum(x**2) / row_width(x) + eps)


class LayerNorm(nnx.Module):
    def __init__(self, width: int) -> None:
        self.scale = nnx.Param(jnp.ones(width, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32))

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        rows, scale, bias = (each.reshape(-1, x.shape[-1]) for each in (x, self.scale[...], self.bias[...]))
        return (standardise(rows) * scale + bias).reshape(x.shape)
