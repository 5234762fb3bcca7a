"""Sums along the last axis that are also right inside a kernel, whose tiles pad that axis to a power of two."""

from collections.abc import Callable
from contextvars import ContextVar

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

#: cuDNN takes heads whose width is a multiple of this. Zeros change no score.
HEAD_MULTIPLE = 8

#: For each array, a `(row, lane)` tile of each of its parts.
Tiles = list[list[Array]]

#: Set while a kernel is traced.
TRUE_WIDTH: ContextVar[int | None] = ContextVar("true_width", default=None)


def in_kernel() -> bool:
    return TRUE_WIDTH.get() is not None


def row_width(x: Float[Array, "*row width"]) -> int:
    return TRUE_WIDTH.get() or x.shape[-1]


def row_sum(x: Float[Array, "*row width"]) -> Float[Array, "*row 1"]:
    return cleared_past(row_width(x), x).sum(axis=-1, keepdims=True)


def cleared_past(width: int, x: Float[Array, "*row lane"]) -> Float[Array, "*row lane"]:
    return x if width >= x.shape[-1] else jnp.where(lax.broadcasted_iota(jnp.int32, x.shape, x.ndim - 1) < width, x, 0)


def on_whole_arrays(flat: Callable[[Tiles], Tiles], parts: int | None, *arrays: Array) -> list[Array]:
    tiles = [[x] if parts is None or x.shape[parts] == 1 else jnp.split(x, x.shape[parts], parts) for x in arrays]
    return [each[0] if len(each) == 1 else jnp.concatenate(each, parts) for each in flat(tiles)]
