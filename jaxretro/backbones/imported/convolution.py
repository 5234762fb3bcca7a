"""Convolutions of `(batch, *space, channel)` with kernels in PyTorch's layout."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxretro._util.devices import on_cpu
from jaxretro.backbones.imported import cpu_convolution
from jaxretro.backbones.imported.products import linear
from jaxretro.core.tuning import Precision
from jaxretro.layers.precision import lax_precision

Sizes = tuple[int, ...]


def convolve(
    x: Array,
    kernel: Array,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    *,
    precision: Precision = "float32",
) -> Array:
    """`kernel` is `(outputs, inputs / groups, *taps)`."""
    taps = kernel.shape[2:]
    if groups == 1 and taps == stride and not any(padding) and set(dilation) == {1}:
        return linear(_patches(x, taps), jnp.moveaxis(kernel, 1, -1).reshape(len(kernel), -1), precision=precision)
    if on_cpu() and x.dtype == jnp.float32 and set(stride) == {1}:
        if groups == 1 and cpu_convolution.suits_dense(x, kernel):
            return cpu_convolution.dense(x, jnp.moveaxis(kernel, (0, 1), (-1, -2)), padding, dilation)
        if cpu_convolution.suits_depthwise(x, kernel, groups):
            return cpu_convolution.depthwise(x, jnp.moveaxis(kernel[:, 0], 0, -1), padding, dilation)
    return _general(x, kernel, stride, [(each, each) for each in padding], None, dilation, groups, precision)


def convolve_transposed(
    x: Array,
    kernel: Array,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    extra: Sizes,
    *,
    precision: Precision = "float32",
) -> Array:
    """`kernel` is `(inputs, outputs / groups, *taps)`, and `extra` is PyTorch's `output_padding`."""
    taps = kernel.shape[2:]
    if groups == 1 and taps == stride and not any(padding + extra) and set(dilation) == {1}:
        weight = jnp.moveaxis(kernel, 1, -1).reshape(len(kernel), -1).T
        return _from_patches(linear(x, weight, precision=precision), taps)
    grouped = kernel.reshape(groups, -1, *kernel.shape[1:]).swapaxes(1, 2)
    kernel = jnp.flip(grouped.reshape(-1, *grouped.shape[2:]), range(2, kernel.ndim))
    margins = [step * (size - 1) - cut for step, size, cut in zip(dilation, taps, padding, strict=True)]
    pairs = [(margin, margin + more) for margin, more in zip(margins, extra, strict=True)]
    return _general(x, kernel, (1,) * len(taps), pairs, stride, dilation, groups, precision)


def _patches(x: Array, taps: Sizes) -> Array:
    """Each patch's points among the channels. What is left over at the far edges is dropped."""
    counts = [size // tap for size, tap in zip(x.shape[1:-1], taps, strict=True)]
    x = x[:, *(slice(count * tap) for count, tap in zip(counts, taps, strict=True))]
    x = x.reshape(len(x), *(size for pair in zip(counts, taps, strict=True) for size in pair), -1)
    return x.transpose(0, *range(1, x.ndim - 1, 2), *range(2, x.ndim - 1, 2), -1).reshape(len(x), *counts, -1)


def _from_patches(x: Array, taps: Sizes) -> Array:
    counts, axes = x.shape[1:-1], len(taps)
    x = x.reshape(len(x), *counts, *taps, -1)
    x = x.transpose(0, *(at for axis in range(1, axes + 1) for at in (axis, axis + axes)), -1)
    return x.reshape(len(x), *(count * tap for count, tap in zip(counts, taps, strict=True)), -1)


def _general(
    x: Array,
    kernel: Array,
    stride: Sizes,
    padding: list[tuple[int, int]],
    spacing: Sizes | None,
    dilation: Sizes,
    groups: int,
    precision: Precision,
) -> Array:
    # A CPU's convolutions gain nothing from bfloat16.
    dtype = jnp.bfloat16 if precision == "mixed" and not on_cpu() and x.dtype == jnp.float32 else x.dtype
    space = "XYZ"[: len(stride)]
    return lax.conv_general_dilated(
        x.astype(dtype),
        kernel.transpose(*range(2, kernel.ndim), 1, 0).astype(dtype),
        stride,
        padding,
        spacing,
        dilation,
        (f"N{space}C", f"{space}IO", f"N{space}C"),
        groups,
        precision=lax_precision(precision),
    ).astype(x.dtype)
