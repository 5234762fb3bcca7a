"""Calling a network from inside a function that JAX traces."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, NoReturn

import jax
from flax import nnx

from jaxretro.errors import InputError, listing
from jaxretro.weights import copied, named_variables

if TYPE_CHECKING:
    from jaxretro.simulator import Simulator

# Flax's transforms write the first two back even if they are unchanged, and nothing reads the third.
_UNWATCHED = (nnx.Param, nnx.BatchStat, nnx.Intermediate)


def purely(module: "Simulator", method: str) -> Callable[..., Any]:
    """The method, called on a fresh copy: `nnx.scan` and its kin take only a module made in the trace at hand.

    What it writes to that copy would be lost, so it is refused. Where the simulator takes no TF32, no layer in it does.
    """

    def call(*arguments: Any) -> Any:
        copy = copied(module)
        for _, layer in nnx.iter_modules(copy):
            if isinstance(layer, nnx.BatchNorm):
                layer.momentum = _REFUSING_MOMENTUM  # type: ignore[assignment]
        before = _watched(copy)
        with jax.default_matmul_precision("highest") if _is_exact(module) else nullcontext():
            result = getattr(copy, method)(*arguments)
        if changed := [name for name, array in _watched(copy).items() if array is not before.get(name)]:
            raise InputError(
                f"{method} writes to {listing(changed, 3)}, which no later call would see. Carry such values in "
                "`state`, and turn off layers that draw random numbers with network.eval(rngs=None)"
            )
        return result

    return call


def _is_exact(sim: "Simulator") -> bool:
    return sim.precision == "highest" or (sim.precision == "float32" and not sim.allows_tf32)


def _watched(module: nnx.Module) -> dict[str, Any]:
    variables = named_variables(module).items()
    return {name: jax.tree.leaves(each)[0] for name, each in variables if not isinstance(each, _UNWATCHED)}


class _RefusingMomentum:
    """Stands in for a BatchNorm's momentum, which only training mode computes with."""

    def __mul__(self, other: object) -> NoReturn:
        raise InputError(
            "a BatchNorm in training mode would tie an ensemble's members together; "
            "call network.eval(), or call the layer with use_running_average=True"
        )

    __rmul__ = __rsub__ = __mul__


_REFUSING_MOMENTUM = _RefusingMomentum()
