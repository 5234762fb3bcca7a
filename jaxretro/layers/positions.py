"""Position encodings."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def grid_coordinates(grid: tuple[int, ...]) -> Float[Array, "token axis"]:
    """The integer coordinates of every point, last axis fastest."""
    return jnp.indices(grid, dtype=jnp.float32).reshape(len(grid), -1).T


def sine_frequencies(width: int) -> Float[Array, " half"]:
    return 1000.0 ** -jnp.linspace(0, 1, width // 2, dtype=jnp.float32)


def sine_encoding(x: Float[Array, "*shape"], frequencies: Float[Array, " half"]) -> Float[Array, "*shape 2*half"]:
    angles = jnp.outer(x, frequencies).reshape(*x.shape, -1)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def rotate(
    x: Float[Array, "*shape width"],
    cos: Float[Array, "*#shape width//2"],
    sin: Float[Array, "*#shape width//2"],
    adjacent: bool = False,
) -> Float[Array, "*shape width"]:
    """Rotary positions. Entry i pairs with entry i + width/2, or with its neighbour if `adjacent`."""
    axis = -1 if adjacent else -2
    pairs = x.reshape(*x.shape[:-1], *((-1, 2) if adjacent else (2, -1)))
    cos, sin = jnp.stack([cos, cos], axis=axis), jnp.stack([-sin, sin], axis=axis)
    return (pairs * cos + jnp.flip(pairs, axis) * sin).reshape(x.shape)
