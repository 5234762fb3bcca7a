"""Dropout with one key per row, so that a mask does not depend on what shares its batch or device."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key, UInt32


class Mask(NamedTuple):
    """A keyed hash of the position. Unlike `jax.random`, it fuses, and is cheaper to redo than to store."""

    rows: Array
    columns: Array
    salt: Array

    @classmethod
    def of(cls, shape: tuple[int, ...], rate: float, keys: Key[Array, " batch"] | None) -> "Mask | None":
        if keys is None or rate == 0:
            return None
        words = jnp.expand_dims(jax.random.key_data(keys).T, range(2, len(shape) + 1))
        rows = shape[-1] * jnp.arange(math.prod(shape[1:-1]), dtype=jnp.uint32).reshape(1, *shape[1:-1], 1)
        columns = jnp.expand_dims(jnp.arange(shape[-1], dtype=jnp.uint32), range(len(shape) - 1))
        return cls(rows + words[0], columns, words[-1])

    def apply(self, x: Float[Array, "*shape"], rate: float) -> Float[Array, "*shape"]:
        bits = _mix(_mix(self.rows + self.columns) ^ self.salt)
        return x * ((bits >= np.uint32(rate * 2**32)).astype(x.dtype) * (1 / (1 - rate)))


def dropout(
    x: Float[Array, "batch *rest"], rate: float, keys: Key[Array, " batch"] | None
) -> Float[Array, "batch *rest"]:
    """Without keys, nothing is dropped."""
    mask = Mask.of(x.shape, rate, keys)
    return x if mask is None else mask.apply(x, rate)


def _mix(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
