"""PyTorch's operations on entries, axes and indices, in terms of ours.

A rule takes all of an ATen operation's arguments but those for types and devices. Its result is then cast and reshaped
to what PyTorch's has, so no rule need drop an axis of one.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from jaxretro.converters.capture.builder import Unsupported, Value, cast, emit, expand, lifted, permute, reshape


def axes_of(x: Any, dims: int | Sequence[int] | None) -> tuple[int, ...]:
    """None or no `dims` mean all."""
    dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return tuple(dim % x.ndim for dim in dims) if x.ndim else ()


def scaled(x: Any, factor: Any) -> Any:
    return x if factor == 1 else x * factor if isinstance(x, int | float | complex) else emit("multiply", x, factor)


def sliced(x: Any, dim: int = 0, start: int | None = None, stop: int | None = None, step: int = 1) -> Value:
    kept = range(x.shape[dim])[start:stop:step]
    if len(kept) == x.shape[dim]:
        return lifted(x)
    return emit("slice", x, dim % x.ndim, kept.start, max(kept.stop, kept.start), step)


def mean(x: Any, dims: Any = None, keepdim: bool = False) -> Value:
    axes = axes_of(x, dims)
    return scaled(emit("sum", x, axes), 1 / math.prod(x.shape[axis] for axis in axes))


def _reduction(op: str) -> Callable[..., Value]:
    return lambda x, dims=None, keepdim=False: emit(op, x, axes_of(x, dims))


def _squares(x: Value) -> Value:
    return emit("power", emit("abs", x) if x.type.dtype == "complex64" else x, 2)


def _variance(x: Value, dims: Any, correction: float | None, keepdim: bool) -> Value:
    axes = axes_of(x, dims)
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    return emit("divide", emit("sum", _squares(emit("subtract", x, mean(x, axes))), axes), count)


def _norm(x: Value, order: float, dims: Any, keepdim: bool) -> Value:
    axes = axes_of(x, dims)
    if order == 2:
        return emit("root", emit("sum", _squares(x), axes))
    if math.isinf(order):
        return emit("max" if order > 0 else "min", emit("abs", x), axes)
    if order == 0:
        return emit("sum", emit("not_equal", x, 0), axes)
    return _power(emit("sum", _power(emit("abs", x), order), axes), 1 / order)


def _power(x: Any, exponent: Any) -> Value:
    return emit("power", x, int(exponent) if isinstance(exponent, float) and exponent.is_integer() else exponent)


def _divide(x: Any, y: Any, rounding: str | None = None) -> Value:
    quotient = emit("floor_divide" if rounding == "floor" else "divide", x, y)
    return emit("trunc", quotient) if rounding == "trunc" else quotient


def _clamp(x: Any, low: Any = None, high: Any = None, beyond: tuple[str, str] = ("less", "greater")) -> Value:
    """A value on a limit keeps its whole gradient."""
    for limit, test in zip((low, high), beyond, strict=True):
        x = x if limit is None else emit("where", emit(test, x, limit), limit, x)
    return x


def _logical(op: str) -> Callable[..., Value]:
    def rule(*operands: Any) -> Value:
        if any(isinstance(each, Value) and each.type.dtype != "bool" for each in operands):
            raise Unsupported("on integers")
        return emit(op, *operands)

    return rule


def _write(x: Any, values: Any, dim: int, start: int | None, stop: int | None, step: int) -> Value:
    kept, x = range(x.shape[dim])[start:stop:step], lifted(x)
    if len(kept) in (0, x.shape[dim]):
        return lifted(values) if kept else x
    return emit("write", x, dim % x.ndim, cast(values, x.type.dtype), kept.start, step)


def _write_one(x: Any, values: Any, dim: int, index: int) -> Value:
    shape = [1 if axis == dim % x.ndim else size for axis, size in enumerate(x.shape)]
    return _write(x, reshape(values, shape), dim, index, index + 1 or None, 1)


def _concatenate(parts: Sequence[Any], dim: int) -> Value:
    parts = [part for part in parts if math.prod(part.shape)]
    return emit("concatenate", parts, dim % parts[0].ndim)


def _split(x: Value, sizes: Sequence[int], dim: int) -> list[Value]:
    return [sliced(x, dim, sum(sizes[:index]), sum(sizes[: index + 1])) for index in range(len(sizes))]


def _roll(x: Value, shifts: Sequence[int], dims: Sequence[int]) -> Value:
    x = x if dims else reshape(x, [x.type.size])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        x = emit("roll", x, dim % x.ndim, shift)
    return x


def _tile(x: Value, times: Sequence[int]) -> Value:
    shape = (1,) * (len(times) - x.ndim) + x.shape
    x = reshape(x, [each for size in shape for each in (1, size)])
    return expand(x, [each for pair in zip(times, shape, strict=True) for each in pair])


def _is_mask(index: Any) -> bool:
    return index is not None and lifted(index).type.dtype == "bool"


def _without_masks(indices: Sequence[Any]) -> list[Any]:
    """A mask that is known at capture selects the same places every time."""
    if any(isinstance(index, Value) and _is_mask(index) for index in indices):
        raise Unsupported("under a mask that depends on the data")
    return [each for index in indices for each in (index.nonzero().unbind(1) if _is_mask(index) else [index])]


def _masked_select(x: Any, mask: Any) -> Value:
    shape = torch.broadcast_shapes(x.shape, mask.shape)
    _without_masks([mask])
    return _index(reshape(expand(x, shape), [shape.numel()]), [mask.expand(shape).flatten()])


def _index(x: Any, indices: Sequence[Any]) -> Value:
    indices = _without_masks(indices)
    given = [axis for axis, index in enumerate(indices) if index is not None]
    return emit("take", x, given[0], indices[given[0]]) if len(given) == 1 else emit("index", x, indices)


def _put(x: Any, indices: Sequence[Any], values: Any, accumulate: bool) -> Value:
    *before, mask = indices
    if not _is_mask(mask) or any(each is not None for each in before) or math.prod(values.shape) > 1:
        return emit("put", x, _without_masks(indices), values, accumulate)
    mask, value = reshape(mask, [*mask.shape, *[1] * (x.ndim - len(before) - mask.ndim)]), reshape(values, [])
    return emit("where", mask, emit("add", x, value) if accumulate else value, x)


def _places(dim: int, index: Any) -> list[Any]:
    """The indices on every axis that `gather` and `scatter` imply."""
    places = [torch.arange(n).reshape(-1, *[1] * (index.ndim - 1 - axis)) for axis, n in enumerate(index.shape)]
    places[dim] = index
    return places


def _gather(x: Any, dim: int, index: Any, sparse_grad: bool = False) -> Value:
    return emit("index", x, _places(dim, index))


def _scatter(x: Any, dim: int, index: Any, values: Any, accumulate: bool = False) -> Value:
    values = values if hasattr(values, "shape") else emit("full", tuple(index.shape), values, lifted(x).type.dtype)
    for axis, size in enumerate(index.shape):
        values = sliced(values, axis, 0, size)
    return emit("put", x, _places(dim, index), values, accumulate)


def _unfold(x: Value, dim: int, size: int, step: int) -> Value:
    dim %= x.ndim
    windows = torch.arange(x.shape[dim]).unfold(0, size, step)
    x = reshape(emit("take", x, dim, windows), [*x.shape[:dim], *windows.shape, *x.shape[dim + 1 :]])
    return permute(x, [*range(dim + 1), *range(dim + 2, x.ndim), dim + 1])


def _diagonal(x: Value, *arguments: int) -> Value:
    return emit("take", reshape(x, [x.type.size]), 0, torch.arange(x.type.size).view(x.shape).diagonal(*arguments))


def _arg_extreme(sign: int, x: Value, dim: int | None, keepdim: bool = False) -> Value:
    x = reshape(x, [x.type.size]) if dim is None else x
    return emit("argmax", scaled(x, sign), (dim or 0) % x.ndim)


def _extreme(sign: int, x: Value, dim: int, keepdim: bool) -> list[Value]:
    index = _arg_extreme(sign, x, dim)
    return [_gather(x, dim, index), index]


def _top(x: Value, count: int | None, dim: int, descending: bool, ordered: bool = True) -> list[Value]:
    index = sliced(emit("argsort", x, dim % x.ndim, descending), dim, 0, count)
    return [_gather(x, dim, index), index]


def _as_pairs(x: Value) -> Value:
    return emit("concatenate", [reshape(emit(part, x), [*x.shape, 1]) for part in ("real", "imag")], x.ndim)


_SAME_NAME = """abs acos acosh angle asin asinh atan atan2 atanh ceil complex cos cosh erf erfc exp expm1 floor
    floor_divide fmod isinf isnan log log10 log1p log2 logical_and logical_not logical_or logical_xor maximum minimum
    relu remainder rsqrt sigmoid sign sin sinh sqrt tan tanh trunc where"""
_RENAMED = {
    "_conj": "conj",
    "_conj_physical": "conj",
    "_neg_view": "negative",
    "conj_physical": "conj",
    "detach": "stop_gradient",
    "eq": "equal",
    "ge": "greater_equal",
    "gt": "greater",
    "le": "less_equal",
    "lt": "less",
    "mul": "multiply",
    "ne": "not_equal",
    "neg": "negative",
    "round.default": "round",
}
_ONLY_TYPE = "_to_copy _unsafe_view alias clone convert_element_type squeeze unsqueeze view.default"

#: By an operation's name, or by that and its overload.
RULES: dict[str, Callable[..., Any]] = {
    **{name: partial(emit, name) for name in _SAME_NAME.split()},
    **{name: partial(emit, ours) for name, ours in _RENAMED.items()},
    **{name: lambda x, *_: x for name in _ONLY_TYPE.split()},
    **{f"bitwise_{name}": _logical(f"logical_{name}") for name in ("and", "not", "or", "xor")},
    "add": lambda x, y, alpha: emit("add", x, scaled(y, alpha)),
    "sub": lambda x, y, alpha: emit("subtract", x, scaled(y, alpha)),
    "div": _divide,
    "pow": _power,
    "reciprocal": lambda x: emit("divide", 1.0, x),
    "clamp": _clamp,
    "hardtanh": partial(_clamp, beyond=("less_equal", "greater_equal")),
    "gelu": lambda x, approximate: emit("gelu_tanh" if approximate == "tanh" else "gelu", x),
    "polar": lambda size, angle: emit("complex", *(emit("multiply", size, emit(f, angle)) for f in ("cos", "sin"))),
    "view_as_real": _as_pairs,
    "view_as_complex": lambda x: emit("complex", sliced(x, -1, 0, 1), sliced(x, -1, 1, 2)),
    # Reductions
    "sum": _reduction("sum"),
    "prod": _reduction("prod"),
    "amax": _reduction("max"),
    "amin": _reduction("min"),
    "max.default": _reduction("max"),
    "min.default": _reduction("min"),
    "max.dim": partial(_extreme, 1),
    "min.dim": partial(_extreme, -1),
    "argmax": partial(_arg_extreme, 1),
    "argmin": partial(_arg_extreme, -1),
    "any": lambda x, dims=None, keepdim=False: emit("max", cast(x, "bool"), axes_of(x, dims)),
    "mean": mean,
    "var.correction": _variance,
    "var_mean.correction": lambda x, dims, *rest: [_variance(x, dims, *rest), mean(x, dims)],
    "std.correction": lambda *arguments: emit("root", _variance(*arguments)),
    "linalg_vector_norm": _norm,
    "cumsum": lambda x, dim: emit("cumsum", x, dim % x.ndim),
    "cumprod": lambda x, dim: emit("cumprod", x, dim % x.ndim),
    "_softmax": lambda x, dim, _: emit("softmax", x, dim % x.ndim),
    "_log_softmax": lambda x, dim, _: emit("log_softmax", x, dim % x.ndim),
    "sort.default": lambda x, dim, descending: _top(x, None, dim, descending),
    "topk": _top,
    # Moving entries
    "permute": permute,
    "expand": lambda x, shape, _: expand(x, [x.shape[at - len(shape)] if n < 0 else n for at, n in enumerate(shape)]),
    "copy": lambda x, values, _: expand(values, x.shape),
    "repeat": _tile,
    "cat": _concatenate,
    "split_with_sizes": _split,
    "flip": lambda x, dims: emit("flip", x, axes_of(x, dims)) if dims else x,
    "roll": _roll,
    "slice": sliced,
    "select": lambda x, dim, index: sliced(x, dim, index, index + 1 or None),
    "slice_scatter": _write,
    "select_scatter": _write_one,
    "unfold": _unfold,
    "diagonal": _diagonal,
    "index": _index,
    "masked_select": _masked_select,
    "_unsafe_index": _index,
    "index_select": lambda x, dim, index: emit("take", x, dim % x.ndim, index),
    "embedding": lambda table, index, *_: emit("take", table, 0, index),
    "index_put": _put,
    "_unsafe_index_put": _put,
    "gather": _gather,
    "scatter.src": _scatter,
    "scatter.value": _scatter,
    "scatter_add": partial(_scatter, accumulate=True),
}
