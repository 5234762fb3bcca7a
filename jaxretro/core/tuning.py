"""How a network computes, apart from what: its precision, and its trades of time for memory.

`float32` lets a GPU use TF32 where the family's PyTorch code does; `highest` never. `mixed` takes matmuls in bfloat16
and keeps float32 for weights, the residual stream, norms, rotary angles, the layers that touch fields, and losses.
"""

from typing import Literal, TypeVar, get_args

from flax import nnx
from pydantic import PositiveInt

from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import settings

Module = TypeVar("Module", bound=nnx.Module)
Precision = Literal["float32", "highest", "mixed"]
Remat = Literal["products", "blocks"]


@settings
class Limits:
    """None of these changes a result.

    Attributes:
        remat: what a backward pass keeps: the results of matrix `products`, or only the inputs of `blocks`.
        member_chunk: how many members a device runs at once; all by default.
        frame_chunk: how many frames an encoder or decoder takes at once; by default it follows from the grid.
        fsdp: whether kernels lie in shards, which each block gathers for itself. Only a training step sets it.
    """

    remat: Remat = "products"
    member_chunk: PositiveInt | None = None
    frame_chunk: PositiveInt | None = None
    fsdp: bool = False


class Tunable(nnx.Module):
    """A module that follows `set_precision` and `set_limits`. Flax's own layers have another `precision`."""

    precision: Precision
    limits = Limits()


def set_precision(module: Module, precision: Precision) -> Module:
    if precision not in get_args(Precision):
        raise InputError(f"unknown precision {precision!r}; the choices are {listing(get_args(Precision))}")
    return _with_attribute(module, "precision", precision)


def set_limits(module: Module, limits: Limits) -> Module:
    return _with_attribute(module, "limits", limits)


def _with_attribute(module: Module, name: str, value: object) -> Module:
    module = nnx.clone(module)
    for _, layer in nnx.iter_modules(module):
        if isinstance(layer, Tunable) and getattr(layer, name, None) != value:
            setattr(layer, name, value)
    return module
