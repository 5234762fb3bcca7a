"""What a traced program shows of its cost before it is compiled."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

# Products of scores' size in cuDNN's fused attention: two forward, and five backward, where it redoes the first.
_ATTENTION_PRODUCTS = {"dot_product_attention_fwd_wrapper": 2, "dot_product_attention_bwd_wrapper": 5}
_PRODUCTS = {"dot_general", "conv_general_dilated", *_ATTENTION_PRODUCTS}
_CALLS = {"jit", "closed_call", "remat2", "checkpoint", "custom_jvp_call", "custom_vjp_call", "shard_map"}
# These copy nothing where their result is as large as their operand.
_VIEWS = {"reshape", "squeeze", "slice", "broadcast_in_dim", "pad", "transpose", "name", "reduce_precision"}


def count_flops(jaxpr: Jaxpr) -> float:
    """Of matrix products, over all devices. XLA's own count takes the body of a loop only once."""
    total = 0.0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        repeats = params["length"] if name == "scan" else params["mesh"].size if name == "shard_map" else 1
        inner = list(map(count_flops, jaxprs_in_params(params)))
        total += _product_flops(equation) + repeats * (max(inner) if name == "cond" else sum(inner))
    return total


def _product_flops(equation: JaxprEqn) -> float:
    name, params = equation.primitive.name, equation.params
    if name not in _PRODUCTS:
        return 0
    left, right, result = (var.aval.shape for var in (*equation.invars[:2], equation.outvars[0]))  # type: ignore[attr-defined]
    if name == "dot_general":
        return 2 * math.prod(result) * math.prod(left[axis] for axis in params["dimension_numbers"][0][0])
    if name == "conv_general_dilated":
        return 2 * math.prod(result) * math.prod(right) / right[params["dimension_numbers"].rhs_spec[0]]
    return 2 * _ATTENTION_PRODUCTS[name] * math.prod(left) * right[1]


@dataclass
class _Buffer:
    size: int
    written: int
    last_read: int = -1


def least_working_bytes(jaxpr: Jaxpr) -> int:
    """The most that one device holds at once of what no compiler fuses away: results of products, kernels and loops.

    That is enough to rule out a program that is far too large, which may take minutes to compile.
    """
    buffers: list[_Buffer] = []
    clock = itertools.count()

    def stored(size: int, now: int) -> _Buffer:
        buffers.append(_Buffer(size, now))
        return buffers[-1]

    def walk(jaxpr: Jaxpr, arguments: list[_Buffer | None]) -> list[_Buffer | None]:
        known: dict[Any, _Buffer | None] = dict(zip(jaxpr.invars, arguments, strict=False))

        def read(variables: Any) -> list[_Buffer | None]:
            return [known.get(var) if isinstance(var, Var) else None for var in variables]

        for equation in jaxpr.eqns:
            name, inputs, now = equation.primitive.name, read(equation.invars), next(clock)
            inner, outputs = list(jaxprs_in_params(equation.params)), equation.outvars
            if name in _CALLS or (name in _VIEWS and _bytes(outputs[0]) == _bytes(equation.invars[0])):
                known.update(zip(outputs, walk(inner[0], inputs) if inner else inputs, strict=False))
                continue
            for buffer in filter(None, inputs):
                buffer.last_read = now
            if name == "scan":
                stored(least_working_bytes(inner[0]), now).last_read = now
                # Only what it stacks: its carry is updated in place.
                outputs = [var for var, each in zip(outputs, inner[0].outvars, strict=True) if _rank(var) > _rank(each)]
            if name in ("scan", "pallas_call", *_PRODUCTS):
                known.update({var: stored(_bytes(var), now) for var in outputs})
        return read(jaxpr.outvars)

    walk(jaxpr, [])
    changes = np.zeros(next(clock) + 1, np.int64)
    for buffer in buffers:
        if buffer.last_read >= 0:
            changes[buffer.written] += buffer.size
            changes[buffer.last_read + 1] -= buffer.size
    return int(changes.cumsum().max())


def _rank(var: Any) -> int:
    return var.aval.ndim


def _bytes(var: Any) -> int:
    return var.aval.size * var.aval.dtype.itemsize
