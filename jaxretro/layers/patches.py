"""Moving cells of a grid into channels and back."""

from functools import reduce

import jax.numpy as jnp
from einops import rearrange
from jax import lax
from jaxtyping import Array, Float


def fold(x: Float[Array, "batch ... channel"], patch: tuple[int, ...]) -> Float[Array, "batch ... folded"]:
    """Within a patch the old channel is slowest."""
    fine, coarse, sizes = _layouts(patch)
    return rearrange(x, f"{fine} -> {coarse}", **sizes)


def unfold(x: Float[Array, "batch ... folded"], patch: tuple[int, ...]) -> Float[Array, "batch ... channel"]:
    fine, coarse, sizes = _layouts(patch)
    return rearrange(x, f"{coarse} -> {fine}", **sizes)


def _layouts(patch: tuple[int, ...]) -> tuple[str, str, dict[str, int]]:
    sizes = {f"d{axis}": size for axis, size in enumerate(patch)}
    cells = [f"n{axis}" for axis in range(len(patch))]
    fine = " ".join(f"({cell} {offset})" for cell, offset in zip(cells, sizes, strict=True))
    return f"batch {fine} channel", f"batch {' '.join(cells)} (channel {' '.join(sizes)})", sizes


def overlapping_patches(
    x: Float[Array, "batch ... channel"], size: int, strides: tuple[int, ...]
) -> Float[Array, "batch ... patch"]:
    """The windows of an unpadded strided convolution, flattened as a `(*taps, channel)` kernel is."""
    for axis, stride in reversed(list(enumerate(strides, 1))):
        count, reach = (x.shape[axis] - size) // stride + 1, -(-size // stride)
        x = _pad(x, axis, 0, (count + reach - 1) * stride - x.shape[axis])
        cells = x.reshape(*x.shape[:axis], -1, stride, *x.shape[axis + 1 :])
        x = jnp.concatenate([lax.slice_in_dim(cells, i, i + count, axis=axis) for i in range(reach)], axis + 1)
        x = jnp.moveaxis(_pad(x, axis + 1, 0, size - reach * stride), axis + 1, -2)
        x = x.reshape(*x.shape[:-2], -1)
    return x


def overlap_add(
    x: Float[Array, "batch ... patch"], size: int, strides: tuple[int, ...]
) -> Float[Array, "batch ... channel"]:
    """The transpose of `overlapping_patches`: each patch is added into the cells that it covers."""
    for axis, stride in enumerate(strides, 1):
        reach = -(-size // stride)
        x = jnp.moveaxis(x.reshape(*x.shape[:-1], size, -1), -2, axis + 1)
        parts = jnp.split(_pad(x, axis + 1, 0, reach * stride - size), reach, axis + 1)
        x = reduce(jnp.add, (_pad(part, axis, i, reach - 1 - i) for i, part in enumerate(parts)))
        x = _pad(x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :]), axis, 0, size - reach * stride)
    return x


def _pad(x: Array, axis: int, low: int, high: int) -> Array:
    """With zeros; a negative width crops."""
    return lax.pad(x, jnp.zeros((), x.dtype), [(low, high, 0) if i == axis else (0, 0, 0) for i in range(x.ndim)])
