"""Calling a network from inside a function that JAX traces."""

import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import nullcontext
from functools import cached_property
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import chex
import jax
import numpy as np
from flax import nnx
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxretro._util.errors import InputError, listing
from jaxretro.core.weights import copied

if TYPE_CHECKING:
    from jaxretro.core.simulator import Simulator

# All that Flax's transforms do to an array that only passes through them.
_MOVES = {"transpose", "copy", "pvary", "convert_element_type"}
_LIBRARIES = {*sys.stdlib_module_names, "jax", "jaxlib", "jaxretro", "flax", "numpy"}
_ABSENT = object()


def purely(module: "Simulator", method: str) -> Callable[..., Any]:
    """The method, called on a fresh copy: `nnx.scan` and its kin take only a module made in the trace at hand.

    What it writes to that copy would be lost, so it is refused. Where the simulator takes no TF32, no layer in it does.
    """

    def watched(module: "Simulator", arguments: tuple[Any, ...]) -> tuple[Any, dict[str, tuple[Any, Any]]]:
        copy = copied(module)
        before = dict(_contents(copy))
        with jax.default_matmul_precision("highest") if _is_exact(module) else nullcontext():
            result = getattr(copy, method)(*arguments)
        after = dict(_contents(copy))
        pairs = {name: (before.get(name, _ABSENT), after.get(name, _ABSENT)) for name in before | after}
        return result, {name: pair for name, pair in pairs.items() if not _is_same(*pair)}

    def call(*arguments: Any) -> Any:
        result, replaced = watched(module, arguments)
        written = [name for name, pair in replaced.items() if not all(isinstance(x, jax.Array) for x in pair)]
        if replaced and not written:
            # Flax's transforms put back every array that they take. Only the program shows which of those have changed.
            written = _changed(jax.jit(lambda module: watched(module, arguments)[1]).trace(module))
        if written and not _running_means(module).isdisjoint(written):
            raise InputError(
                "a BatchNorm in training mode would tie an ensemble's members together; "
                "call network.eval(), or call the layer with use_running_average=True"
            )
        if written:
            raise InputError(
                f"{method} writes to {listing(written, 3)}, which no later call would see. Carry such values in "
                "`state`, and turn off layers that draw random numbers with network.eval(rngs=None)"
            )
        return result

    return call


def require_shape(array: Any, shape: tuple[Any, ...], message: str) -> None:
    """For what a simulator's method gives. Swapped axes would otherwise broadcast without complaint."""
    chex.assert_shape(
        array,
        shape,
        custom_message=f"{message}: expected {shape}, got {np.shape(array)}".replace("Ellipsis", "..."),
        include_default_message=False,
        exception_type=InputError,
    )


def _running_means(module: nnx.Module) -> set[str]:
    paths = (path for path, layer in nnx.iter_modules(module) if isinstance(layer, nnx.BatchNorm))
    return {".".join(map(str, (*path, "mean"))) for path in paths}


def _is_exact(sim: "Simulator") -> bool:
    return sim.precision == "highest" or (sim.precision == "float32" and not sim.allows_tf32)


def _contents(node: Any, path: str = "", around: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Every array and plain value that a module holds, by its dotted name."""
    if any(node is outer for outer in around):
        return
    if isinstance(node, nnx.Variable):
        # These two normalise their layer's weights in place, afresh at each call.
        if not (isinstance(node, nnx.Param) and any(isinstance(x, nnx.WeightNorm | nnx.SpectralNorm) for x in around)):
            yield from _contents(node.get_raw_value(), path, around)
    elif (children := _children(node)) is None:
        yield path, node
    else:
        for name, child in children.items():
            yield from _contents(child, f"{path}.{name}" if path else str(name), (*around, node))


def _children(node: Any) -> Mapping[Any, Any] | None:
    is_record = isinstance(node, nnx.Pytree | SimpleNamespace) or dataclasses.is_dataclass(type(node))
    # A user's own helper too, but not a library's, whose caches are no loss.
    is_helper = not callable(node) and type(node).__module__.partition(".")[0] not in _LIBRARIES
    if (is_record or is_helper) and hasattr(node, "__dict__"):
        return {name: child for name, child in vars(node).items() if not _is_bookkeeping(type(node), str(name))}
    if isinstance(node, list | tuple | set | deque):
        return dict(enumerate(node))
    return node if isinstance(node, dict) else None


def _is_bookkeeping(cls: type, name: str) -> bool:
    return name.startswith("_pytree__") or isinstance(getattr(cls, name, None), cached_property)


def _is_same(old: Any, new: Any) -> bool:
    """A compiled transform puts back the equal values of whichever module it first saw."""
    return old is new or (not any(isinstance(x, jax.Array | np.ndarray) for x in (old, new)) and old == new)


def _changed(traced: jax.stages.Traced) -> list[str]:
    """Of a program that gives the old and the new array under each name."""
    program = traced.jaxpr.jaxpr
    pairs = jax.tree.unflatten(jax.tree.structure(traced.out_info), program.outvars)
    return [name for name, (old, new) in pairs.items() if _source(program, new) is not old]


def _source(program: Jaxpr, value: Any) -> Any:
    """The argument of the program that `value` merely repeats, if there is one."""
    for step in reversed(program.eqns):
        if not any(value is result for result in step.outvars):
            continue
        if step.primitive.name in _MOVES:
            value = step.invars[0]
            continue
        # A call, a loop's body or a branch takes its step's last arguments, and gives all its results.
        bodies = jaxprs_in_params({name: each for name, each in step.params.items() if name != "cond_jaxpr"})
        sources = [
            dict(zip(map(id, body.invars[::-1]), step.invars[::-1], strict=False)).get(
                id(_source(body, body.outvars[step.outvars.index(value)]))
            )
            for body in bodies
        ]
        value = sources[0] if len(set(map(id, sources))) == 1 else None
    return value
