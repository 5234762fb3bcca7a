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
    halves = x.reshape(*x.shape[:-1], 2, -1)
    cos, sin = jnp.stack([cos, cos], axis=-2)[None], jnp.stack([-sin, sin], axis=-2)[None]
    return (halves * cos + halves[..., ::-1, :] * sin).reshape(x.shape)
