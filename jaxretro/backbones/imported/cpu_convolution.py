"""Convolutions of stride one, in the forms that a CPU is fast at.

XLA's own take five times as long for a kernel's gradient as for the result, and twenty times too long if depthwise.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxretro.core.members import largest_divisor

Sizes = tuple[int, ...]

_MOST_TAPS = 7**3  # each is an operation to compile
_SLAB_POINTS = 256


def suits_dense(x: Array, kernel: Array) -> bool:
    """Under `vmap` each sample gets its own gradient of the kernel, which must be small beside the sample."""
    return math.prod(x.shape[:-1]) >= max(_SLAB_POINTS, *kernel.shape[:2]) and math.prod(kernel.shape[2:]) <= _MOST_TAPS


def suits_depthwise(x: Array, kernel: Array, groups: int) -> bool:
    return groups == x.shape[-1] == len(kernel) and math.prod(kernel.shape[2:]) <= _MOST_TAPS


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def dense(x: Array, kernel: Array, padding: Sizes, dilation: Sizes) -> Array:
    """`kernel` is `(*taps, inputs, outputs)`."""
    return _plain(x, kernel, padding, dilation)


def _plain(x: Array, kernel: Array, padding: Sizes, dilation: Sizes) -> Array:
    if math.prod(kernel.shape[:-2]) == 1 and not any(padding):
        return (x.reshape(-1, x.shape[-1]) @ kernel.reshape(kernel.shape[-2:])).reshape(*x.shape[:-1], -1)
    space, pairs = "XYZ"[: len(padding)], [(each, each) for each in padding]
    layout = (f"N{space}C", f"{space}IO", f"N{space}C")
    return lax.conv_general_dilated(x, kernel, (1,) * len(padding), pairs, None, dilation, layout)


def _dense_backward(padding: Sizes, dilation: Sizes, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, kernel = saved
    taps = kernel.shape[:-2]
    mirrored = jnp.flip(kernel, range(len(taps))).swapaxes(-1, -2)
    return _plain(g, mirrored, _opposite(taps, padding, dilation), dilation), _kernel_gradient(
        x, g, taps, padding, dilation
    )


@partial(jax.jit, static_argnums=(2, 3, 4))
def _kernel_gradient(x: Array, g: Array, taps: Sizes, padding: Sizes, dilation: Sizes) -> Array:
    """Shifting `x` along the first axis and `g` along the others gives every tap from one matmul.

    It goes slab by slab, so that those copies and the matmul's transpose stay in the cache.
    """
    others, halo = len(taps) - 1, dilation[0] * (taps[0] - 1)
    rows = largest_divisor(g.shape[1], max(_SLAB_POINTS // math.prod(g.shape[2:-1]), 1))
    rows = g.shape[1] if 8 * rows * math.prod(g.shape[2:-1]) < _SLAB_POINTS else rows
    x = _padded(x, (padding[0], *[0] * others))
    g = _padded(g, (0, *_opposite(taps, padding, dilation)[1:]))

    def add(slab: Array, total: Array) -> Array:
        left = _shifted(lax.dynamic_slice_in_dim(x, slab * rows, rows + halo, 1), (taps[0], *[1] * others), dilation)
        right = _shifted(lax.dynamic_slice_in_dim(g, slab * rows, rows, 1), (1, *taps[1:]), dilation)
        sides = jnp.concatenate(list(left), -1), jnp.concatenate(list(right)[::-1], -1)
        return total + jnp.einsum("...i,...o->io", *sides)

    zeros = jnp.zeros((taps[0] * x.shape[-1], math.prod(taps[1:]) * g.shape[-1]), x.dtype)
    total = lax.fori_loop(0, g.shape[1] // rows, add, zeros)
    return jnp.moveaxis(total.reshape(taps[0], x.shape[-1], *taps[1:], -1), 1, -2)


dense.defvjp(lambda x, kernel, *sizes: (_plain(x, kernel, *sizes), (x, kernel)), _dense_backward)


@partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def depthwise(x: Array, kernel: Array, padding: Sizes, dilation: Sizes) -> Array:
    """`kernel` is `(*taps, channel)`."""
    return _sum_of_taps(x, kernel, padding, dilation)


@partial(jax.jit, static_argnums=(2, 3))
def _sum_of_taps(x: Array, kernel: Array, padding: Sizes, dilation: Sizes) -> Array:
    def total(x: Array) -> Array:
        weights = jnp.unstack(kernel.reshape(-1, *[1] * (x.ndim - 1), x.shape[-1]))
        return reduce(jnp.add, map(jnp.multiply, _shifted(x, kernel.shape[:-1], dilation), weights))

    return _unfused(total, _padded(x, padding))


def _depthwise_backward(padding: Sizes, dilation: Sizes, saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    x, kernel = saved
    taps, space = kernel.shape[:-1], tuple(range(1, x.ndim - 1))

    def correlation(x: Array, g: Array) -> Array:
        """At the kernel's lags, all of which FFTs give at once."""
        lengths = x.shape[1:-1]
        spectrum = jnp.fft.rfftn(x, lengths, space) * jnp.fft.rfftn(g, lengths, space).conj()
        lags = jnp.fft.irfftn(spectrum.sum(0, keepdims=True), lengths, space)[0]
        return lags[*(slice(0, size * step, step) for size, step in zip(taps, dilation, strict=True))]

    dx = _sum_of_taps(g, jnp.flip(kernel, range(len(taps))), _opposite(taps, padding, dilation), dilation)
    return dx, _unfused(correlation, _padded(x, padding), g)


depthwise.defvjp(lambda x, kernel, *sizes: (_sum_of_taps(x, kernel, *sizes), (x, kernel)), _depthwise_backward)


def _unfused(function: Callable[..., Array], *arrays: Array) -> Any:
    """XLA would compute the arguments again for each tap, and the result for each use. Only a branch stops that."""
    like = jax.eval_shape(function, *arrays)
    return lax.cond(lax.optimization_barrier(True), function, lambda *_: jnp.zeros_like(like), *arrays)


def _opposite(taps: Sizes, padding: Sizes, dilation: Sizes) -> Sizes:
    """The padding that leads from the output's grid back to the input's."""
    return tuple(step * (size - 1) - pad for size, pad, step in zip(taps, padding, dilation, strict=True))


def _padded(x: Array, padding: Sizes) -> Array:
    return lax.pad(x, jnp.zeros((), x.dtype), [(pad, pad, 0) for pad in (0, *padding, 0)])


def _shifted(x: Array, taps: Sizes, dilation: Sizes) -> Iterator[Array]:
    """What each tap sees."""
    reaches = [step * (size - 1) for size, step in zip(taps, dilation, strict=True)]
    for starts in itertools.product(*(range(0, end + 1, step) for end, step in zip(reaches, dilation, strict=True))):
        stops = [size - reach + start for size, reach, start in zip(x.shape[1:-1], reaches, starts, strict=True)]
        yield lax.slice(x, (0, *starts, 0), (len(x), *stops, x.shape[-1]))
