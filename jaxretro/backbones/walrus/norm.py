"""Walrus's norm."""

from jax import lax
from jaxtyping import Array, Float

# Upstream's RMSGroupNorm prints 1e-6, but never passes it on: this is PyTorch's default for float32.
_EPSILON = 2.0**-23


def normalise_over_space(x: Float[Array, "*batch point channel"]) -> Float[Array, "*batch point channel"]:
    """Divides each channel of each frame by its own root mean square. Despite upstream's name, there are no groups."""
    return x * inverse_norm(x)


def inverse_norm(x: Float[Array, "*batch point channel"]) -> Float[Array, "*batch 1 channel"]:
    return lax.rsqrt((x**2).mean(axis=-2, keepdims=True) + _EPSILON)
