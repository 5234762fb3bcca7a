"""Dropout with one key per row, so that a mask does not depend on what shares its batch or device."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key, UInt32


def dropout(
    x: Float[Array, "batch *rest"], rate: float, keys: Key[Array, " batch"] | None
) -> Float[Array, "batch *rest"]:
    """Without keys, nothing is dropped."""
    if keys is None or rate == 0:
        return x
    # A keyed hash of the position, not `jax.random`: at a few operations per entry it fuses with its neighbours,
    # and is cheaper to recompute in the backward pass than to store.
    words = jax.random.key_data(keys)
    positions = jnp.arange(math.prod(x.shape[1:]), dtype=jnp.uint32)[None]
    bits = _mix(_mix(positions + words[:, :1]) ^ words[:, -1:]).reshape(x.shape)
    return jnp.where(bits >= np.uint32(rate * 2**32), x / (1 - rate), 0)


def _mix(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
