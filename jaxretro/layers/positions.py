"""Position encodings."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def grid_coordinates(grid: tuple[int, ...]) -> Float[Array, "token axis"]:
    """The integer coordinates of every point, last axis fastest."""
    return jnp.indices(grid, dtype=jnp.float32).reshape(len(grid), -1).T


def sine_encoding(x: Float[Array, "*shape"], frequencies: Float[Array, " half"]) -> Float[Array, "*shape 2*half"]:
    angles = jnp.outer(x, frequencies).reshape(*x.shape, -1)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def rotate(
    x: Float[Array, "batch token head width"],
    cos: Float[Array, "token head width//2"],
    sin: Float[Array, "token head width//2"],
) -> Float[Array, "batch token head width"]:
    """Rotary positions. Entry i pairs with entry i + width/2, which keeps memory access contiguous."""
    first, second = jnp.split(x, 2, axis=-1)
    cos, sin = cos[None], sin[None]
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)
