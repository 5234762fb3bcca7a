"""Convolutions of stride one, in the forms that a CPU is fast at. XLA's own takes up to five times as long for a
kernel's gradient, and twenty times for a depthwise convolution.
"""

import itertools
import math
from collections.abc import Iterator
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

Sizes = tuple[int, ...]

#: Each tap is an operation to compile.
MOST_TAPS = 7**3


def dense(x: Array, kernel: Array, padding: Sizes, dilation: Sizes) -> Array:
    """`kernel` is `(outputs, inputs, *taps)`."""
    # In the layout of its gradient's matmul, so that under `vmap` XLA merges the sum over samples into that.
    matrix = kernel.transpose(kernel.ndim - 1, 1, *range(2, kernel.ndim - 1), 0)
    return _dense(x, matrix.reshape(kernel.shape[-1] * kernel.shape[1], -1), kernel.shape[2:], padding, dilation)


def _plain(x: Array, matrix: Array, taps: Sizes, padding: Sizes, dilation: Sizes) -> Array:
    kernel = jnp.moveaxis(matrix.reshape(taps[-1], x.shape[-1], *taps[:-1], -1), (0, 1), (-3, -2))
    space, pairs = "XYZ"[: len(taps)], [(each, each) for each in padding]
    layout = (f"N{space}C", f"{space}IO", f"N{space}C")
    return lax.conv_general_dilated(x, kernel, (1,) * len(taps), pairs, None, dilation, layout)


def _dense_backward(taps: Sizes, padding: Sizes, dilation: Sizes, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    """Shifting `x` along the last axis and `g` along the others gives every tap from few copies, in one matmul."""
    (x, matrix), others = saved, len(taps) - 1
    (dx,) = jax.vjp(lambda x: _plain(x, matrix, taps, padding, dilation), x)[1](g)
    left = list(_shifted(x, (1,) * others + taps[-1:], (0,) * others + padding[-1:], dilation))
    right = list(_shifted(g, (*taps[:-1], 1), (*_opposite(taps, padding, dilation)[:-1], 0), dilation))[::-1]
    points = tuple(range(x.ndim - 1))
    return dx, lax.dot_general(jnp.concatenate(left, -1), jnp.concatenate(right, -1), ((points, points), ((), ())))


_dense = jax.custom_vjp(_plain, nondiff_argnums=(2, 3, 4))
_dense.defvjp(lambda x, matrix, *sizes: (_plain(x, matrix, *sizes), (x, matrix)), _dense_backward)


@partial(jax.jit, static_argnums=(2, 3))
def _sum_of_taps(x: Array, kernel: Array, padding: Sizes, dilation: Sizes) -> Array:
    """`kernel` is `(*taps, channel)`."""
    weights = jnp.unstack(kernel.reshape(-1, *[1] * (x.ndim - 1), x.shape[-1]))
    return reduce(jnp.add, map(jnp.multiply, _shifted(x, kernel.shape[:-1], padding, dilation), weights))


def _depthwise_backward(padding: Sizes, dilation: Sizes, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    """The kernel's gradient is the correlation of `x` and `g` at a few lags, which FFTs give at once."""
    x, kernel = saved
    taps, space, x = kernel.shape[:-1], tuple(range(1, x.ndim - 1)), _padded(x, padding)
    dx = _sum_of_taps(g, jnp.flip(kernel, range(len(taps))), _opposite(taps, padding, dilation), dilation)
    lengths = x.shape[1:-1]
    spectrum = jnp.fft.rfftn(x, lengths, space) * jnp.fft.rfftn(g, lengths, space).conj()
    lags = jnp.fft.irfftn(spectrum.sum(0, keepdims=True), lengths, space)[0]
    return dx, lags[*(slice(0, size * step, step) for size, step in zip(taps, dilation, strict=True))]


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def depthwise(x: Array, kernel: Array, padding: Sizes, dilation: Sizes) -> Array:
    return _sum_of_taps(x, kernel, padding, dilation)


depthwise.defvjp(lambda x, kernel, *sizes: (_sum_of_taps(x, kernel, *sizes), (x, kernel)), _depthwise_backward)


def _opposite(taps: Sizes, padding: Sizes, dilation: Sizes) -> Sizes:
    """The padding that leads from the output's grid back to the input's."""
    return tuple(step * (size - 1) - pad for size, pad, step in zip(taps, padding, dilation, strict=True))


def _padded(x: Array, padding: Sizes) -> Array:
    return lax.pad(x, jnp.zeros((), x.dtype), [(pad, pad, 0) for pad in (0, *padding, 0)])


def _shifted(x: Array, taps: Sizes, padding: Sizes, dilation: Sizes) -> Iterator[Array]:
    """What each tap sees."""
    x = _padded(x, padding)
    if math.prod(taps) > 3:
        x = lax.optimization_barrier(x)  # or all that made it would be computed again for each tap
    reaches = [step * (size - 1) for size, step in zip(taps, dilation, strict=True)]
    for starts in itertools.product(*(range(0, end + 1, step) for end, step in zip(reaches, dilation, strict=True))):
        stops = [size - reach + start for size, reach, start in zip(x.shape[1:-1], reaches, starts, strict=True)]
        yield lax.slice(x, (0, *starts, 0), (len(x), *stops, x.shape[-1]))
