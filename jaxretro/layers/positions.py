"""Position encodings."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxretro.layers.rows import in_kernel


def grid_coordinates(grid: tuple[int, ...]) -> Float[Array, "token axis"]:
    """The integer coordinates of every point, last axis fastest."""
    return jnp.indices(grid, dtype=jnp.float32).reshape(len(grid), -1).T


def sine_frequencies(width: int) -> Float[Array, " half"]:
    return 1000.0 ** -jnp.linspace(0, 1, width // 2, dtype=jnp.float32)


def sine_encoding(x: Float[Array, "*shape"], frequencies: Float[Array, " half"]) -> Float[Array, "*shape 2*half"]:
    angles = jnp.outer(x, frequencies).reshape(*x.shape, -1)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], axis=-1)


def rotation_table(angles: Float[Array, "*shape pair"], adjacent: bool = False) -> Float[Array, "2 *shape 2*pair"]:
    """The cosine and the signed sine for each entry. Entry i pairs with i + width/2, or with its neighbour."""
    cos, sin, axis = jnp.cos(angles), jnp.sin(angles), -1 if adjacent else -2
    return jnp.stack([jnp.stack([cos, cos], axis), jnp.stack([-sin, sin], axis)]).reshape(2, *angles.shape[:-1], -1)


def rotate(
    x: Float[Array, "*shape"], cos: Float[Array, "*#shape"], sin: Float[Array, "*#shape"], adjacent: bool = False
) -> Float[Array, "*shape"]:
    """Rotary positions, by a `rotation_table`."""
    axis = -1 if adjacent else -2
    pairs = x.reshape(*x.shape[:-1], *((-1, 2) if adjacent else (2, -1)))
    swapped = pairs.sum(axis, keepdims=True) - pairs if in_kernel() else jnp.flip(pairs, axis)  # Triton cannot flip
    return x * cos + swapped.reshape(x.shape) * sin
