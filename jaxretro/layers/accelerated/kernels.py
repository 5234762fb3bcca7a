"""A function of tiles as one kernel, and its derivative as another."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array

from jaxretro.layers.accelerated.tiles import Tiling
from jaxretro.layers.rows import Tiles, on_whole_arrays

_TRIAL_VALUES = 2**24


def by_kernel(
    flat: Callable[[Tiles], Tiles],
    multiples: list[int | None],
    *whole: Array,
    along: int,
    parts: int | None,
    sums_rows: bool,
    name: str,
) -> list[Array]:
    """Tracing `flat` fills `multiples`, with an entry for each result that is `Narrow`. The rest is as in `fuse`."""
    # A leading axis of one stands in for `parts` where there is none.
    arrays, axis = [x[None] for x in whole], parts or -whole[0].ndim - 1
    program = jax.make_jaxpr(partial(on_whole_arrays, flat, axis))(*arrays).jaxpr
    outputs = [_output(var, program.invars, each) for var, each in zip(program.outvars, multiples, strict=True)]
    shape = _one_part(arrays[0].shape, axis)
    widest = max(each.shape[-1] for each in outputs if not isinstance(each, int))
    # A kernel would not fail on either, but go out of bounds.
    assert np.broadcast_shapes(shape, *(_one_part(x.shape, axis) for x in arrays)) == shape
    assert sums_rows or widest == shape[-1]
    tiling = Tiling.of(shape, axis, along, widest if sums_rows else None, sum(x.shape[axis] for x in arrays))
    return [x[0] for x in _kernel(flat, outputs, tiling, name)(arrays)]


def trial_shapes(arrays: Sequence[Array], parts: int | None) -> list[jax.ShapeDtypeStruct]:
    """With leading axes cut short, so that trying a kernel takes little memory."""
    most = list(arrays[0].shape)
    for axis in range(-len(most), -1):
        if axis != parts:
            most[axis] = min(max(_TRIAL_VALUES * most[axis] // math.prod(most), 1), most[axis])
    if parts:
        most[parts] = max(x.shape[parts] for x in arrays)
    return [jax.ShapeDtypeStruct(tuple(map(min, x.shape, most)), x.dtype) for x in arrays]


def _one_part(shape: tuple[int, ...], parts: int) -> tuple[int, ...]:
    return (*shape[:parts], 1, *shape[parts + 1 :])


def _output(result: Any, inputs: list[Any], multiple: int | None) -> jax.ShapeDtypeStruct | int:
    """How a kernel stores a result, or the number of the input that it is."""
    *leading, width = result.aval.shape
    if multiple is not None:
        return jax.ShapeDtypeStruct((*leading, width + -width % multiple), jnp.bfloat16)
    return inputs.index(result) if result in inputs else jax.ShapeDtypeStruct(result.aval.shape, result.aval.dtype)


def _kernel(
    flat: Callable[[Tiles], Tiles], outputs: list[jax.ShapeDtypeStruct | int], tiling: Tiling, name: str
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
