"""Transposes that are put off until an operation needs them.

A module's tensors have their channels first, and fast convolutions want them last. Most of what lies between two
convolutions works in either order, so the transposes around it cancel.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxretro.backbones.imported.graph import leaves, map_leaves
from jaxretro.backbones.imported.ops import OPS

Axes = tuple[int, ...]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Held:
    """A value of the graph, held as `value.transpose(order)`."""

    array: Any
    order: Axes = field(metadata={"static": True})

    @classmethod
    def plainly(cls, array: Any) -> "Held":
        return cls(jnp.asarray(array), tuple(range(array.ndim)))

    @property
    def shape(self) -> Axes:
        return tuple(self.array.shape[self.order.index(axis)] for axis in range(len(self.order)))

    def in_order(self, order: Axes) -> jax.Array:
        """With leading axes of one added, if `order` has more."""
        added = len(order) - len(self.order)
        own = (*range(added), *(axis + added for axis in self.order))
        return lax.transpose(lax.broadcast_to_rank(self.array, len(order)), [own.index(axis) for axis in order])

    def value(self) -> jax.Array:
        return self.in_order(tuple(range(len(self.order))))


def apply(op: str, arguments: tuple[Any, ...], **options: Any) -> Held:
    """The operation, on arguments with a `Held` for each array."""
    function, kind = OPS[op]
    if op == "permute":
        return Held(arguments[0].array, tuple(arguments[1].index(axis) for axis in arguments[0].order))
    if op == "reshape" and (reshaped := _reshaped(*arguments)):
        return reshaped
    if kind not in ("pointwise", "along"):
        plain = map_leaves(lambda each: each.value() if isinstance(each, Held) else each, arguments)
        return Held.plainly(function(*plain, **options))

    held = [each for each in leaves(arguments if kind == "pointwise" else arguments[0]) if isinstance(each, Held)]
    rank = max(len(each.order) for each in held)
    # Of equals, one that is transposed already has come from a convolution, and is likely to go to another.
    order = max(held, key=lambda x: (len(x.order), x.array.size, x.order != tuple(range(rank)))).order

    if op == "resample" and order[-1] == arguments[1] > 1 and arguments[2].shape[0] > arguments[2].shape[1]:
        order = (0, *range(2, rank), 1)  # channels last, while the array is still small

    def arranged(each: Any) -> Any:
        if not isinstance(each, Held):
            return each
        return each.in_order(order) if kind == "pointwise" or len(each.order) == rank else each.value()

    if op in ("resample", "take"):  # their last argument is a table, and no part of the array
        arguments = (*arguments[:2], arguments[2].value())
    arguments = map_leaves(arranged, arguments)
    if kind == "along":
        arguments = (arguments[0], map_leaves(order.index, arguments[1]), *arguments[2:])
    return Held(function(*arguments), order)


def _reshaped(x: Held, shape: Axes) -> Held | None:
    """Without a transpose, if the axes that are merged lie side by side."""
    if not x.array.size:
        return None
    held = [axis for axis in x.order if x.shape[axis] > 1]
    groups = sorted(_groups(x.shape, shape), key=lambda group: held.index(group[0][0]))
    if [axis for old, _ in groups for axis in old] != held:
        return None
    order = [axis for _, new in groups for axis in new]
    for axis in range(len(shape)):
        if shape[axis] == 1:
            order.insert(axis, axis)
    return Held(x.array.reshape([shape[axis] for axis in order]), tuple(order))


def _groups(old: Axes, new: Axes) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of old and new axes that hold the same entries. Axes of one are left out."""
    left, right = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (old, new))
    groups = []
    while left:
        ours, theirs = [left.pop(0)], [right.pop(0)]
        while excess := math.prod(old[axis] for axis in ours) - math.prod(new[axis] for axis in theirs):
            if excess > 0:
                theirs.append(right.pop(0))
            else:
                ours.append(left.pop(0))
        groups.append((ours, theirs))
    return groups
