"""The steps between products, each in one pass over memory.

XLA gives a GPU several kernels for a norm or a gate, and many for its gradient, with float32 arrays between them.
`fuse` takes the same function as one kernel, and its derivative as another.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, PyTree

from jaxretro.layers.accelerated.checks import trusted
from jaxretro.layers.rows import Tiles

if TYPE_CHECKING:
    from jaxretro.layers.accelerated.tiles import Tiling

_TRIAL_VALUES = 2**24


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

    def by_kernel(*whole: Array) -> list[Array]:
        from jaxretro.layers.accelerated.tiles import Tiling  # it imports Pallas, which a CPU does without

        # A leading axis of one stands in for `parts` where there is none.
        arrays, axis = [x[None] for x in whole], parts or -rank - 1
        program = jax.make_jaxpr(partial(_whole, flat, axis))(arrays).jaxpr
        outputs = [_output(var, program.invars, each) for var, each in zip(program.outvars, multiples, strict=True)]
        shape = _one_part(arrays[0].shape, axis)
        widest = max(each.shape[-1] for each in outputs if not isinstance(each, int))
        # A kernel would not fail on either, but go out of bounds.
        assert np.broadcast_shapes(shape, *(_one_part(x.shape, axis) for x in arrays)) == shape
        assert sums_rows or widest == shape[-1]
        tiling = Tiling.of(shape, axis, along, widest if sums_rows else None, sum(x.shape[axis] for x in arrays))
        return [x[0] for x in _kernel(flat, outputs, tiling, name)(arrays)]

    def plain(*arrays: Array) -> list[Array]:
        return _whole(flat, parts, arrays)

    if as_kernel:
        name = getattr(function, "func", function).__name__.strip("_<>")
        pieces = sum(x.shape[parts] for x in arrays) if parts else len(arrays)
        label = f"the kernel {name} for {pieces} arrays of width {arrays[0].shape[-1]}"
        as_kernel = trusted(label, by_kernel, plain, _trial_shapes(arrays, parts))
    results = (by_kernel if as_kernel else plain)(*arrays)
    return tuple(results) if len(results) > 1 else results[0]


def _trial_shapes(arrays: Sequence[Array], parts: int | None) -> list[jax.ShapeDtypeStruct]:
    """With leading axes cut short, so that trying a kernel takes little memory."""
    most = list(arrays[0].shape)
    for axis in range(-len(most), -1):
        if axis != parts:
            most[axis] = min(max(_TRIAL_VALUES * most[axis] // math.prod(most), 1), most[axis])
    if parts:
        most[parts] = max(x.shape[parts] for x in arrays)
    return [jax.ShapeDtypeStruct(tuple(map(min, x.shape, most)), x.dtype) for x in arrays]


def _is_operand(node: object) -> bool:
    return isinstance(node, Operand)


def _argument(operand: Operand) -> Array | list[Array]:
    """Of an operand that holds lists of parts."""
    biases = operand.bias or [None]
    parts = [Operand(x, biases[index % len(biases)]).total() for index, x in enumerate(operand.values)]
    return parts if operand.in_parts else parts[0]


def _whole(flat: Callable[[Tiles], Tiles], parts: int | None, arrays: Sequence[Array]) -> list[Array]:
    tiles = [[x] if parts is None or x.shape[parts] == 1 else jnp.split(x, x.shape[parts], parts) for x in arrays]
    return [each[0] if len(each) == 1 else jnp.concatenate(each, parts) for each in flat(tiles)]


def _one_part(shape: tuple[int, ...], parts: int) -> tuple[int, ...]:
    return (*shape[:parts], 1, *shape[parts + 1 :])


def _output(result: Any, inputs: list[Any], multiple: int | None) -> jax.ShapeDtypeStruct | int:
    """How a kernel stores a result, or the number of the input that it is."""
    *leading, width = result.aval.shape
    if multiple is not None:
        return jax.ShapeDtypeStruct((*leading, width + -width % multiple), jnp.bfloat16)
    return inputs.index(result) if result in inputs else jax.ShapeDtypeStruct(result.aval.shape, result.aval.dtype)


def _kernel(
    flat: Callable[[Tiles], Tiles], outputs: list[jax.ShapeDtypeStruct | int], tiling: "Tiling", name: str
) -> Callable[[list[Array]], list[Array]]:
    """It saves only its inputs. Its gradient's kernel redoes the function in registers."""
    stored = {index: each for index, each in enumerate(outputs) if not isinstance(each, int)}

    def chosen(indices: Sequence[int], tiles: Tiles) -> Tiles:
        results = flat(tiles)
        return [results[index] for index in indices]

    def compute(arrays: list[Array]) -> list[Array]:
        computed = iter(tiling.run(partial(chosen, list(stored)), arrays, list(stored.values()), name))
        return [arrays[each] if isinstance(each, int) else next(computed) for each in outputs]

    def forward(primals: list[Any]) -> tuple[list[Array], Any]:
        arrays = [x.value for x in primals]
        return compute(arrays), (arrays, {index: x.value for index, x in enumerate(primals) if x.perturbed})

    def backward(saved: Any, cotangents: list[Any]) -> tuple[list[Array | None]]:
        (arrays, wanted), live = saved, {at: x for at, x in enumerate(cotangents) if not isinstance(x, SymbolicZero)}

        def pull_back(tiles: Tiles) -> Tiles:
            def of_wanted(*varied: list[Array]) -> Tiles:
                inputs = dict(enumerate(tiles[: len(arrays)])) | dict(zip(wanted, varied, strict=True))
                return chosen(list(live), list(inputs.values()))

            return list(jax.vjp(of_wanted, *(tiles[index] for index in wanted))[1](tiles[len(arrays) :]))

        pulled = tiling.run(pull_back, [*arrays, *live.values()], list(wanted.values()), f"{name}_gradient")
        return (list(map(dict(zip(wanted, pulled, strict=True)).get, range(len(arrays)))),)

    kernel = jax.custom_vjp(compute)
    kernel.defvjp(forward, backward, symbolic_zeros=True)
    return kernel
