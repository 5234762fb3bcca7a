"""Operations along given axes of an array, which leave its other axes as they are."""

import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Inexact

from jaxretro._util.devices import on_cpu
from jaxretro.backbones.imported.channelwise import add, from_the_left, multiply, total

Axes = tuple[int, ...]

_WIDEST_MAX_POOL = 1024  # each tap is an operation to trace
_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _on_axis(x: Array, axis: int, value: Any, others: Any) -> list[Any]:
    items = [others] * x.ndim
    items[axis] = value
    return items


def _split(x: Array, axis: int, inner: int) -> Array:
    return x.reshape(*x.shape[:axis], -1, inner, *x.shape[axis + 1 :])


def modulate(x: Array, axis: int, scale: Float[Array, " channel"], shift: Float[Array, " channel"]) -> Array:
    shape = _on_axis(x, axis, x.shape[axis], 1)
    return add(multiply(x, 1 + scale.reshape(shape)), shift.reshape(shape))


def standardise(x: Array, axes: Axes, eps: float) -> Array:
    count = math.prod(x.shape[axis] for axis in axes)
    centred = add(x, total(x, axes) / -count)
    return multiply(centred, lax.rsqrt(total(centred * centred, axes) / count + eps))


def pad(x: Array, axis: int, low: int, high: int, mode: str, value: Any = 0) -> Array:
    """A negative amount crops."""
    if mode == "constant":
        return lax.pad(x, jnp.asarray(value, x.dtype), _on_axis(x, axis, (low, high, 0), (0, 0, 0)))
    if mode != "replicate" and max(low, high) > x.shape[axis]:
        raise ValueError("the padding is wider than the array")
    x = jnp.pad(x, _on_axis(x, axis, (max(low, 0), max(high, 0)), (0, 0)), _PAD_MODES[mode])
    return pad(x, axis, min(low, 0), min(high, 0), "constant") if min(low, high) < 0 else x


def write(x: Array, axis: int, values: Array, start: int, step: int) -> Array:
    """`x[start::step] = values`, as far as they reach."""
    after = x.shape[axis] - start - (values.shape[axis] - 1) * step - 1
    spread = _on_axis(x, axis, (start, after, step - 1), (0, 0, 0))
    # Unlike an update in place, a selection fuses with its neighbours, and stays simple under `vmap`.
    written = lax.pad(jnp.ones(_on_axis(x, axis, values.shape[axis], 1), bool), False, spread)
    return jnp.where(written, lax.pad(values, jnp.zeros((), values.dtype), spread), x)


def repeat(x: Array, axis: int, times: int) -> Array:
    return jnp.repeat(x, times, axis)


def resample(x: Array, axis: int, matrix: Inexact[Array, "new old"]) -> Array:
    inner = math.prod(x.shape[axis + 1 :])
    if on_cpu() and 2 * inner >= min(matrix.shape):  # the copies of the matrix then take little memory
        y = from_the_left(matrix, x.reshape(-1, x.shape[axis], inner))
        return y.reshape(*x.shape[:axis], -1, *x.shape[axis + 1 :])
    return jnp.moveaxis(jnp.tensordot(x, matrix, (axis, 1), precision=lax.Precision.HIGHEST), -1, axis)


def average_pool(x: Array, axis: int, size: int, stride: int) -> Array:
    if size == stride and x.shape[axis] % size == 0:
        return _split(x, axis, size).mean(axis + 1)
    window, strides = _on_axis(x, axis, size, 1), _on_axis(x, axis, stride, 1)
    return lax.reduce_window(x, 0.0, lax.add, window, strides, "VALID") / size


def max_pool(x: Array, axis: int, size: int, stride: int, dilation: int) -> Array:
    """Of equal values, the first takes the gradient."""
    if size > _WIDEST_MAX_POOL:
        raise ValueError(f"a window of {size} is too wide")
    if size == stride and dilation == 1 and x.shape[axis] % size == 0:
        largest, *taps = jnp.unstack(_split(x, axis, size), axis=axis + 1)
    else:
        reach = x.shape[axis] - (size - 1) * dilation
        largest, *taps = (lax.slice_in_dim(x, at * dilation, at * dilation + reach, stride, axis) for at in range(size))
    for tap in taps:
        largest = jnp.where((tap > largest) | jnp.isnan(tap), tap, largest)
    return largest


# No transform divides by its length.


def fft(x: Array, axes: Axes, forward: bool) -> Array:
    return jnp.fft.fftn(x, axes=axes) if forward else jnp.fft.ifftn(x, axes=axes, norm="forward")


def rfft(x: Array, axes: Axes) -> Array:
    return jnp.fft.rfftn(x, axes=axes)


def irfft(x: Array, axes: Axes, last: int) -> Array:
    return jnp.fft.irfftn(x, [*(x.shape[axis] for axis in axes[:-1]), last], axes, norm="forward")
