"""The steps between products, each in one pass over memory.

XLA gives a GPU several kernels for a norm or a gate, and many for its gradient, with float32 arrays between them.
`fuse` takes the same function as one kernel, and its derivative as another.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from jaxretro.layers.rows import Tiles, on_whole_arrays


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Operand:
    """A product whose bias is yet to be added. If `in_parts`, `fuse` hands it on as a list of slices."""

    values: Any
    bias: Any = None
    in_parts: bool = dataclasses.field(default=False, metadata={"static": True})

    def total(self) -> Array:
        values = self.values.astype(jnp.float32) if self.values.dtype == jnp.bfloat16 else self.values
        return values if self.bias is None else values + jnp.broadcast_to(self.bias, values.shape)


class Narrow(NamedTuple):
    """A result that only products read. A kernel stores it in bfloat16, padded with zeros to a `multiple`'s width."""

    values: Array | list[Array]
    multiple: int = 1


def fuse(
    function: Callable[..., Any],
    *operands: PyTree,
    as_kernel: bool,
    along: int = -2,
    parts: int | None = None,
    sums_rows: bool = True,
) -> Any:
    """`function(*operands)` in float32, for a function that works entry by entry and with `row_sum`.

    Args:
        function: gives one result or a tuple, and closes over no array. A result that is a list is joined along
            `parts`. An operand that it gives back costs no copy, and its two gradients then meet inside the kernel.
        operands: arrays and `Operand`s, or trees of them. They broadcast against each other, and the first is whole.
        as_kernel: otherwise, or if the kernel fails its check on this device, XLA compiles the function with what is
            around it, and `Narrow` means nothing.
        along: a long axis along which the small operands are constant, counted from the end.
        parts: the axis of the operands that come `in_parts`, counted from the end. The others have length 1 there.
        sums_rows: whether the function uses `row_sum`, or pads a result.
    """
    wrapped = jax.tree.map(lambda x: x if _is_operand(x) else Operand(x), operands, is_leaf=_is_operand)
    arrays, tree = jax.tree.flatten(wrapped)
    rank = max(x.ndim for x in arrays)
    arrays = [jnp.array(x, copy=False, ndmin=rank) for x in arrays]
    multiples: list[int | None] = []

    def flat(tiles: Tiles) -> Tiles:
        results = function(*jax.tree.map(_argument, jax.tree.unflatten(tree, tiles), is_leaf=_is_operand))
        results = results if type(results) is tuple else (results,)
        multiples[:] = [each.multiple if isinstance(each, Narrow) else None for each in results]
        return [jax.tree.leaves(each.values if isinstance(each, Narrow) else each) for each in results]

    path = partial(on_whole_arrays, flat, parts)
    if as_kernel:
        from jaxretro.layers.accelerated import checks, kernels

        name = getattr(function, "func", function).__name__.strip("_<>")
        pieces = sum(x.shape[parts] for x in arrays) if parts else len(arrays)
        label = f"the kernel {name} for {pieces} arrays of width {arrays[0].shape[-1]}"
        kernel = partial(kernels.by_kernel, flat, multiples, along=along, parts=parts, sums_rows=sums_rows, name=name)
        path = kernel if checks.trusted(label, kernel, path, kernels.trial_shapes(arrays, parts)) else path
    results = path(*arrays)
    return tuple(results) if len(results) > 1 else results[0]


def _is_operand(node: object) -> bool:
    return isinstance(node, Operand)


def _argument(operand: Operand) -> Array | list[Array]:
    """Of an operand that holds lists of parts."""
    biases = operand.bias or [None]
    parts = [Operand(x, biases[index % len(biases)]).total() for index, x in enumerate(operand.values)]
    return parts if operand.in_parts else parts[0]
