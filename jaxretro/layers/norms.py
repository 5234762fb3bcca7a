"""Normalisations over the last axis, with PyTorch's epsilon."""

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float


def standardise(
    x: Float[Array, "*shape"], eps: float | Float[Array, ""] = 1e-5, ddof: int = 0
) -> Float[Array, "*shape"]:
    rows = x.reshape(-1, x.shape[-1])  # on a CPU, half the time of the same on many axes
    centred = rows - _sum(rows) / x.shape[-1]
    return (centred * lax.rsqrt(_sum(centred**2) / (x.shape[-1] - ddof) + eps)).reshape(x.shape)


def rms_normalise(x: Float[Array, "*shape"], eps: float = 1e-5) -> Float[Array, "*shape"]:
    return x * lax.rsqrt(_sum(x**2) / x.shape[-1] + eps)


def _sum(x: Array) -> Array:
    return x.sum(axis=-1, keepdims=True)


class LayerNorm(nnx.Module):
    def __init__(self, width: int) -> None:
        self.scale = nnx.Param(jnp.ones(width, jnp.float32))
        self.bias = nnx.Param(jnp.zeros(width, jnp.float32))

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        rows = standardise(x.reshape(-1, x.shape[-1]))
        return (rows * self.scale[...][None] + self.bias[...][None]).reshape(x.shape)
