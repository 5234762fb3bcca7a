"""PyTorch's operations that move, select or write entries, in terms of ours."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from jaxretro.converters.capture.builder import Unsupported, Value, cast, emit, expand, lifted, permute, reshape
from jaxretro.converters.capture.rules import axes_of, scaled, sliced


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


def as_strided(like: torch.Tensor, x: Value, shape: Sequence[int], strides: Sequence[int], offset: int | None) -> Value:
    """`like` tells how PyTorch would have laid `x` out in memory."""
    entries, start = torch.arange(x.type.size), int(like.storage_offset())
    memory = torch.full((like.untyped_storage().size() // like.element_size(),), -1)
    memory[torch.arange(len(memory)).as_strided(x.shape, like.stride(), start).flatten()] = entries
    places = memory.as_strided(shape, strides, start if offset is None else offset).flatten()
    if (places < 0).any():
        raise Unsupported("beyond its tensor")
    return x if torch.equal(places, entries) else emit("take", reshape(x, [len(entries)]), 0, places)


def _arg_extreme(sign: int, x: Value, dim: int | None, keepdim: bool = False) -> Value:
    x = reshape(x, [x.type.size]) if dim is None else x
    return emit("argmax", scaled(x, sign), (dim or 0) % x.ndim)


def _extreme(sign: int, x: Value, dim: int, keepdim: bool) -> list[Value]:
    index = _arg_extreme(sign, x, dim)
    return [_gather(x, dim, index), index]


def _top(x: Value, count: int | None, dim: int, descending: bool, ordered: bool = True) -> list[Value]:
    index = sliced(emit("argsort", x, dim % x.ndim, descending), dim, 0, count)
    return [_gather(x, dim, index), index]


INDEX_RULES: dict[str, Callable[..., Any]] = {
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
    "as_strided": as_strided,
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
    "max.dim": partial(_extreme, 1),
    "min.dim": partial(_extreme, -1),
    "argmax": partial(_arg_extreme, 1),
    "argmin": partial(_arg_extreme, -1),
    "sort.default": lambda x, dim, descending: _top(x, None, dim, descending),
    "topk": _top,
}
