"""Collects our operations, with their types, and writes those that the result needs as a graph."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from jaxretro.backbones.imported import Weight
from jaxretro.backbones.imported.graph import Node, Ref, Type, leaves, map_leaves, result_type

_ORDER = itertools.count()


class Unsupported(Exception):
    """An operation of PyTorch's that has a rule, but not for these arguments."""


@dataclass(eq=False)
class Value:
    """An operation's result; or with no `op`, what the graph is given: by `name`, or as an `array` to store."""

    type: Type
    op: str = ""
    arguments: tuple[Any, ...] = ()
    name: str = ""
    array: np.ndarray | None = None
    learned: bool = False
    order: int = field(default_factory=_ORDER.__next__)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)


def dtype_of(tensor: torch.Tensor) -> str:
    if tensor.dtype == torch.bool:
        return "bool"
    return "complex64" if tensor.is_complex() else "float32" if tensor.is_floating_point() else "int32"


def stored(tensor: torch.Tensor) -> Value:
    dtype = dtype_of(tensor)
    array = tensor.detach().to(getattr(torch, dtype)).numpy(force=True).copy()
    return Value(Type(dtype, array.shape), array=array)


def lifted(argument: Any) -> Any:
    """A tensor that is known at capture, as a value. It is stored without the axes along which it only repeats."""
    if not isinstance(argument, torch.Tensor):
        return argument
    if argument.layout != torch.strided:
        raise Unsupported("on sparse tensors")
    shape, tensor = tuple(argument.shape), argument
    if not tensor.numel():
        return emit("full", shape, 0, dtype_of(tensor))
    for axis in range(tensor.ndim):
        if (tensor == tensor.narrow(axis, 0, 1)).all():
            tensor = tensor.narrow(axis, 0, 1)
    if tensor.numel() == 1:
        return emit("full", shape, tensor.item(), dtype_of(tensor))
    return stored(tensor) if tensor.shape == shape else emit("expand", stored(tensor), shape)


def emit(op: str, *arguments: Any) -> Value:
    arguments = map_leaves(lifted, arguments)
    types = map_leaves(lambda each: each.type if isinstance(each, Value) else each, arguments)
    return Value(result_type(op, types), op, arguments)


def reshape(x: Any, shape: Sequence[int]) -> Value:
    x = lifted(x)
    source = x.arguments[0] if x.op == "reshape" else x
    return source if source.shape == tuple(shape) else emit("reshape", source, tuple(shape))


def permute(x: Any, order: Sequence[int]) -> Value:
    order = [axis % x.ndim for axis in order]
    return lifted(x) if order == sorted(order) else emit("permute", x, order)


def expand(x: Any, shape: Sequence[int]) -> Value:
    return lifted(x) if tuple(x.shape) == tuple(shape) else emit("expand", x, tuple(shape))


def cast(x: Any, dtype: str) -> Value:
    x = lifted(x)
    return x if x.type.dtype == dtype else emit("cast", x, dtype)


def needed_by(result: Value) -> list[Value]:
    """In the order in which they were made."""
    found, pending = {result}, [result]
    while pending:
        new = {each for each in leaves(pending.pop().arguments) if isinstance(each, Value)} - found
        found |= new
        pending += new
    return sorted(found, key=lambda value: value.order)


def written(
    result: Value, keys: Mapping[Value, tuple[str, ...]]
) -> tuple[tuple[str, ...], tuple[Weight, ...], list[np.ndarray]]:
    """The graph's lines, its weights and their arrays. All that has `keys` is kept, for a whole `state_dict`."""
    values = needed_by(emit("reshape", result, result.shape) if not result.op else result)
    arrays: dict[Value, Any] = {each: each.array for each in (*keys, *values) if each.array is not None}
    nodes, used = [value for value in values if value.op], set(values)
    names = {value: f"w{index}" for index, value in enumerate(arrays)}
    names |= {value: f"v{index}" for index, value in enumerate(nodes)}

    def referred(each: Any) -> Any:
        return Ref(each.name or names[each]) if isinstance(each, Value) else each

    lines = (str(Node(names[each], each.type, each.op, map_leaves(referred, each.arguments))) for each in nodes)
    weights = (
        Weight(keys=keys.get(each, ()), shape=each.shape, dtype=each.type.dtype, trained=each.learned and each in used)  # type: ignore[arg-type]
        for each in arrays
    )
    return tuple(lines), tuple(weights), list(arrays.values())
