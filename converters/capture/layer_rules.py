"""PyTorch's layers in terms of our operations: products, norms, padding, pooling, resampling and FFTs."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from jaxretro.converters.capture.builder import Value, emit, expand, lifted, permute, reshape
from jaxretro.converters.capture.rules import axes_of, mean, scaled, sliced

Sizes = Sequence[int]


def _each(sizes: Sizes, axes: int) -> tuple[int, ...]:
    return tuple(sizes) * axes if len(sizes) == 1 else tuple(sizes)


def _affine(x: Value, weight: Any, bias: Any, trailing: int = 0) -> Value:
    """`trailing` axes of `x` follow those of the weights."""
    for op, operand in (("multiply", weight), ("add", bias)):
        x = x if operand is None else emit(op, x, reshape(operand, [*operand.shape, *[1] * trailing]))
    return x


def _linear(x: Any, weight: Any, bias: Any) -> Value:
    return _affine(emit("linear" if weight.ndim == 2 else "matmul", x, weight), None, bias)


def _convolution(
    x: Any,
    kernel: Any,
    bias: Any,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
) -> Value:
    axes = x.ndim - 2
    arguments = (permute(x, [0, *range(2, x.ndim), 1]), kernel, *(_each(s, axes) for s in (stride, padding, dilation)))
    if transposed:
        y = emit("transposed_convolution", *arguments, groups, _each(extra, axes))
    else:
        y = emit("convolution", *arguments, groups)
    return permute(_affine(y, None, bias), [0, -1, *range(1, axes + 1)])


def _attention(
    query: Any, key: Any, value: Any, mask: Any, dropout: float, causal: bool, scale: Any, grouped: bool
) -> Value:
    if grouped:
        key, value = (emit("repeat", x, x.ndim - 3, query.shape[-3] // x.shape[-3]) for x in (key, value))
    if causal:
        mask = torch.ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril()
    if mask is not None and (mask := lifted(mask)).type.dtype == "bool":
        mask = emit("where", mask, 0.0, -math.inf)
    *batch, heads = torch.broadcast_shapes((1, 1), *(x.shape[:-2] for x in (query, key, value)))

    def in_four_axes(x: Any) -> Value:
        return reshape(expand(x, [*batch, heads, *x.shape[-2:]]), [math.prod(batch), heads, *x.shape[-2:]])

    bias = None if mask is None else in_four_axes(reshape(mask, [1, *mask.shape]) if mask.ndim == 1 else mask)
    scale = query.shape[-1] ** -0.5 if scale is None else float(scale)
    return emit("attention", *map(in_four_axes, (query, key, value)), bias, scale)


def _layer_norm(x: Any, shape: Sizes, weight: Any, bias: Any, eps: float, cudnn: bool) -> Value:
    return _affine(emit("standardise", x, axes_of(x, range(-len(shape), 0)), float(eps)), weight, bias)


def _group_norm(x: Any, groups: int, weight: Any, bias: Any, eps: float, cudnn: bool = False) -> Value:
    grouped = reshape(x, [x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]])
    standard = emit("standardise", grouped, tuple(range(2, grouped.ndim)), float(eps))
    return _affine(reshape(standard, x.shape), weight, bias, x.ndim - 2)


def _instance_norm(x: Any, weight: Any, bias: Any, training: bool, momentum: float, eps: float) -> list[Value]:
    """PyTorch takes it as a batch norm of one sample."""
    return [_affine(emit("standardise", x, (0, *range(2, x.ndim)), float(eps)), weight, bias, x.ndim - 2)]


def _batch_norm(
    x: Any, weight: Any, bias: Any, average: Any, variance: Any, momentum: float, eps: float
) -> list[Value]:
    centred = _affine(x, None, emit("negative", average), x.ndim - 2)
    return [_affine(centred, _affine(emit("rsqrt", emit("add", variance, eps)), weight, None), bias, x.ndim - 2)]


def _pad(x: Any, amounts: Sizes, mode: str, value: Any) -> Value:
    for index, (low, high) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        if mode == "circular" and min(low, high) < 0:  # this mode alone crops first
            x = emit("pad", x, x.ndim - 1 - index, min(low, 0), min(high, 0), "constant", 0)
            low, high = max(low, 0), max(high, 0)
        x = emit("pad", x, x.ndim - 1 - index, low, high, mode, value or 0) if low or high else x
    return x


def _overhang(length: int, reach: int, stride: int, padding: int, ceil: bool) -> int:
    """How far past the array the last window ends."""
    steps = (length + 2 * padding - reach + (stride - 1) * ceil) // stride
    steps -= ceil and steps * stride >= length + padding
    return steps * stride + reach - padding - length


def _max_pool(axes: int, x: Value, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil: bool) -> Value:
    settings = zip(
        range(x.ndim - axes, x.ndim), *(_each(s, axes) for s in (size, stride or size, padding, dilation)), strict=True
    )
    for axis, taps, step, low, spacing in reversed(list(settings)):  # so that ties go to the first in memory
        high = _overhang(x.shape[axis], (taps - 1) * spacing + 1, step, low, ceil)
        x = emit("pad", x, axis, low, high, "constant", -math.inf) if low or high else x
        x = emit("max_pool", x, axis, taps, step, spacing)
    return x


def _average_pool(
    axes: int, x: Value, size: Sizes, stride: Sizes, padding: Sizes, ceil: bool, counts_padding: bool, divisor: Any
) -> Value:
    size = _each(size, axes)
    for axis, taps, step, low in zip(
        range(x.ndim - axes, x.ndim), size, _each(stride or size, axes), _each(padding, axes), strict=True
    ):
        length = x.shape[axis]
        high = _overhang(length, taps, step, low, ceil)
        x = emit("average_pool", emit("pad", x, axis, low, high, "constant", 0) if low or high else x, axis, taps, step)
        starts, margin = torch.arange(x.shape[axis]) * step - low, low * counts_padding
        counts = (starts + taps).clamp(max=length + margin) - starts.clamp(min=-margin)
        if divisor is None and (counts != taps).any():
            x = _affine(x, taps / counts, None, x.ndim - 1 - axis)
    return x if divisor is None else scaled(x, math.prod(size) / divisor)


def _adaptive_average_pool(x: Value, sizes: Sizes) -> Value:
    for axis, size in enumerate(sizes, x.ndim - len(sizes)):
        length = x.shape[axis]
        if length % size:
            x = emit("resample", x, axis, functional.adaptive_avg_pool1d(torch.eye(length), size).T)
        elif length > size:
            x = mean(x, axis) if size == 1 else emit("average_pool", x, axis, length // size, length // size)
    return x


def _adaptive_max_pool(x: Value, sizes: Sizes) -> list[Value]:
    for axis, size in reversed(list(enumerate(sizes, x.ndim - len(sizes)))):
        length = x.shape[axis]
        if size > 1 and length % size == 0:
            x = emit("max_pool", x, axis, length // size, length // size, 1)
        else:
            windows = [sliced(x, axis, at * length // size, -(-(at + 1) * length // size)) for at in range(size)]
            x = emit("concatenate", [emit("max", window, (axis,)) for window in windows], axis)
    return [x]


def _interpolate(name: str, x: Value, sizes: Sizes | None, *options: Any) -> Value:
    """Interpolation is linear, and acts on each axis alone. So PyTorch's own, of an identity, gives its matrix."""
    *corners, factors = options
    grid = x.shape[2:]

    def only(index: int, values: Any, others: int) -> Any:
        return values and [value if axis == index else others for axis, value in enumerate(values)]

    for index, length in enumerate(grid):
        # Two points on the other axes, since with one PyTorch's antialiasing goes wrong.
        identity = torch.eye(length).reshape(length, 1, *only(index, grid, 1)).expand(-1, 1, *only(index, grid, 2))
        result = getattr(torch.ops.aten, name).vec(identity, only(index, sizes, 2), *corners, only(index, factors, 1))
        matrix = result.movedim(index + 2, 0).flatten(2)[..., 0]
        times = len(matrix) // length
        if times and torch.equal(matrix, torch.eye(length).repeat_interleave(times, 0)):
            x = emit("repeat", x, index + 2, times) if times > 1 else x
        else:
            x = emit("resample", x, index + 2, matrix)
    return x


def _normalised(x: Value, lengths: Sizes, normalisation: int) -> Value:
    """ATen's codes are 0 for none, 1 for the root of the length, and 2 for the length."""
    return scaled(x, math.prod(lengths) ** (-normalisation / 2))


def _fft(x: Value, dims: Sizes, normalisation: int, forward: bool) -> Value:
    if len(dims) > 3:
        return _fft(_fft(x, dims[:3], normalisation, forward), dims[3:], normalisation, forward)
    return _normalised(emit("fft", x, axes_of(x, dims), forward), [x.shape[dim] for dim in dims], normalisation)


def _rfft(x: Value, dims: Sizes, normalisation: int, onesided: bool) -> Value:
    if not onesided:
        return _fft(x, dims, normalisation, True)
    y = _normalised(emit("rfft", x, axes_of(x, dims[-3:])), [x.shape[dim] for dim in dims[-3:]], normalisation)
    return _fft(y, dims[:-3], normalisation, True) if dims[:-3] else y


def _irfft(x: Value, dims: Sizes, normalisation: int, last: int) -> Value:
    x, dims = _fft(x, dims[:-3], normalisation, False) if dims[:-3] else x, dims[-3:]
    lengths = [*(x.shape[dim] for dim in dims[:-1]), last]
    return _normalised(emit("irfft", x, axes_of(x, dims), last), lengths, normalisation)


def _pool_with_indices(axes: int, *arguments: Any) -> list[Value]:
    return [_max_pool(axes, *arguments)]


# One axis may be too long for a matrix, so there PyTorch's decompositions serve.
_INTERPOLATIONS = """upsample_nearest2d upsample_nearest3d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa"""

#: A rule for several results may give only the first few.
LAYER_RULES: dict[str, Callable[..., Any]] = {
    "linear.default": _linear,
    **dict.fromkeys(("matmul.default", "mm.default", "bmm.default"), partial(emit, "matmul")),
    "addmm.default": lambda x, a, b, beta, alpha: emit("add", scaled(emit("matmul", a, b), alpha), scaled(x, beta)),
    "einsum.default": lambda equation, operands, path: emit("einsum", equation.replace(" ", ""), operands),
    "convolution.default": _convolution,
    "scaled_dot_product_attention.default": _attention,
    "layer_norm.default": _layer_norm,
    "group_norm.default": _group_norm,
    "_native_batch_norm_legit.no_stats": _instance_norm,
    "_native_batch_norm_legit_no_training.default": _batch_norm,
    "pad.default": _pad,
    "constant_pad_nd.default": lambda x, amounts, value: _pad(x, amounts, "constant", value),
    **{f"max_pool{axes}d_with_indices.default": partial(_pool_with_indices, axes) for axes in (2, 3)},
    **{f"avg_pool{axes}d.default": partial(_average_pool, axes) for axes in (2, 3)},
    **{f"_adaptive_avg_pool{axes}d.default": _adaptive_average_pool for axes in (2, 3)},
    **{f"adaptive_max_pool{axes}d.default": _adaptive_max_pool for axes in (2, 3)},
    **{f"{name}.vec": partial(_interpolate, name) for name in _INTERPOLATIONS.split()},
    "_fft_c2c.default": _fft,
    "_fft_r2c.default": _rfft,
    "_fft_c2r.default": _irfft,
}
