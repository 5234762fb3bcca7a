"""Sums over space, and the scales and shifts whose gradients are such sums.

A CPU adds up rows six times faster as a matmul with ones than as a reduction.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxretro._util.devices import on_cpu

_FEWEST_ROWS = 64


def total(x: Array, axes: tuple[int, ...]) -> Array:
    """Keeps the axes."""
    leading = _leading(x.shape, axes)
    if (
        on_cpu()
        and x.dtype == jnp.float32
        and (rows := math.prod(x.shape[:leading])) >= _FEWEST_ROWS
        and leading < x.ndim
    ):
        x = from_the_left(jnp.ones((1, rows), x.dtype), x.reshape(1, rows, -1)).reshape(
            *[1] * leading, *x.shape[leading:]
        )
    return jnp.sum(x, axes, keepdims=True)


def from_the_left(matrix: Array, x: Array) -> Array:
    """`matrix @ x[i]` for each `i`. With a copy of the matrix for each, also under `vmap`, no transpose is needed."""
    either = jnp.broadcast_to(x[:, :1, :1].real > 0, (len(x), *matrix.shape))
    return jnp.matmul(jnp.where(either, matrix[None], matrix[None]), x)


def add(x: Any, y: Any) -> Array:
    return _add(x, y) if _is_per_channel(x, y) or _is_per_channel(y, x) else jnp.add(x, y)


def multiply(x: Any, y: Any) -> Array:
    return _multiply(x, y) if _is_per_channel(x, y) or _is_per_channel(y, x) else jnp.multiply(x, y)


def _leading(shape: tuple[int, ...], axes: tuple[int, ...]) -> int:
    return next((axis for axis, size in enumerate(shape) if size > 1 and axis not in axes), len(shape))


def _single(x: Array) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(x.shape) if size == 1)


def _is_per_channel(x: Any, vector: Any) -> bool:
    if not on_cpu() or not all(isinstance(each, jax.Array) and each.dtype == jnp.float32 for each in (x, vector)):
        return False
    return math.prod(x.shape[: _leading(x.shape, _single(vector))]) >= _FEWEST_ROWS


def _summed_to(cotangent: Array, operand: Array) -> Array:
    return cotangent if cotangent.shape == operand.shape else total(cotangent, _single(operand))


@jax.custom_vjp
def _add(x: Array, y: Array) -> Array:
    return x + y


@jax.custom_vjp
def _multiply(x: Array, y: Array) -> Array:
    return x * y


_add.defvjp(lambda x, y: (x + y, (x, y)), lambda saved, g: (_summed_to(g, saved[0]), _summed_to(g, saved[1])))
_multiply.defvjp(
    lambda x, y: (x * y, (x, y)),
    lambda saved, g: (_summed_to(g * saved[1], saved[0]), _summed_to(g * saved[0], saved[1])),
)
