"""A module's arrays by name: the form in which they are converted, trained and stored."""

import dataclasses
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from enum import Enum
from functools import partial
from typing import Any, Literal, TypeVar

import jax
import numpy as np
from flax import nnx

from jaxretro._util.errors import InputError

Module = TypeVar("Module", bound=nnx.Module)
Arrays = dict[str, Any]
Group = Literal["backbone", "new", "frozen"]


def named_arrays(module: nnx.Module) -> Arrays:
    """Every array of the module under a dotted name, such as `transformer.blocks.qkv.kernel`."""
    return {name: _as_array(jax.tree.leaves(variable)[0]) for name, variable in named_variables(module).items()}


def named_variables(module: nnx.Module) -> dict[str, Any]:
    variables = jax.tree.leaves_with_path(module, is_leaf=lambda node: isinstance(node, nnx.Variable))
    return {jax.tree_util.keystr(path, simple=True, separator="."): variable for path, variable in variables}


def _as_array(value: Any) -> Any:
    """`nnx.Param(0.5)` holds a Python number."""
    return np.asarray(value, jax.dtypes.result_type(value)) if isinstance(value, int | float | complex) else value


def require_plain(module: nnx.Module) -> None:
    """Refuses what a flat table of arrays would silently change."""
    variables = named_variables(module)
    if len(set(map(id, variables.values()))) < len(variables):
        raise InputError("the simulator holds one weight under two names; keep a shared layer in one attribute")
    if random := [name for name, variable in variables.items() if isinstance(variable, nnx.RngState)]:
        raise InputError(
            f"the simulator holds random state in {random[0]}. Call network.eval(rngs=None), or for a Linen module set "
            "its to_nnx__rngs to None; `predict` has keys to draw from"
        )


def with_arrays(module: Module, arrays: Mapping[str, Any]) -> Module:
    """A copy of the module in which the named arrays are replaced."""
    leaves = [arrays.get(name, array) for name, array in named_arrays(module).items()]
    return jax.tree.unflatten(jax.tree.structure(module), leaves)


def copied(module: Module) -> Module:
    """A copy on the same arrays, whose attributes may be set, also under `jit`."""
    return with_arrays(module, {})


def shapes_of(module: Module) -> Module:
    """The module without its values, to close over or to fill."""
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), copied(module))


class _OneKey(nnx.RngStream):
    """Flax counts draws at a cost that, under a trace, grows with their square."""

    def __call__(self) -> jax.Array:
        return self.key[...]


def shapes_built_by(build: Callable[[nnx.Rngs], Module]) -> Module:
    """`shapes_of` a new module, with no weight drawn."""

    def traced() -> Module:
        rngs: Any = nnx.Rngs(0)
        rngs.params = _OneKey(0, tag="params")
        return build(rngs)

    return jax.eval_shape(traced)


def plain_attributes(module: nnx.Module) -> dict[str, str]:
    """The numbers, names and flags that the module and its layers hold, as text under dotted names."""

    def spelled(name: str, value: Any, with_functions: bool) -> Iterator[tuple[str, str]]:
        if isinstance(value, float | np.floating):
            yield name, f"{value:.7g}"
        elif isinstance(value, int | str | np.generic | Enum | slice | range | None):
            yield name, str(value)
        elif isinstance(value, tuple | list):
            yield f"len({name})", str(len(value))
            for index, item in enumerate(value):
                yield from spelled(f"{name}[{index}]", item, with_functions)
        elif isinstance(value, nnx.Module | nnx.Variable):
            return
        elif isinstance(value, dict) or (dataclasses.is_dataclass(value) and hasattr(value, "__dict__")):
            for key, item in (value if isinstance(value, dict) else vars(value)).items():
                yield from spelled(f"{name}.{key}", item, with_functions)
        elif with_functions and isinstance(value, partial):
            yield from spelled(name, {"func": value.func, "args": value.args, **value.keywords}, with_functions)
        elif with_functions and hasattr(value, "__name__"):
            yield name, value.__name__

    attributes: dict[str, str] = {}
    for path, layer in nnx.iter_modules(module):
        # A library's next release may rename its functions and private attributes.
        is_users = type(layer).__module__.partition(".")[0] not in ("flax", "jaxretro")
        for key, value in vars(layer).items():
            if not key.startswith(("_pytree__", "_object__") if is_users else "_"):
                attributes.update(spelled(".".join(map(str, (*path, key))), value, is_users))
    return attributes


def checksum(arrays: Iterable[Any]) -> str:
    total = 0
    for array in arrays:
        total = zlib.crc32(np.ascontiguousarray(array).view(np.uint8).data, total)
    return f"{total:08x}"


def parameter_groups(module: nnx.Module) -> dict[str, Group]:
    """The group of each parameter: `backbone`, unless a module around it sets `parameter_group`."""
    groups: dict[str, Group] = {}

    def visit(node: Any, prefix: str, group: Group) -> None:
        if isinstance(node, nnx.Param):
            groups[prefix.removesuffix(".")] = group
        elif not isinstance(node, nnx.Variable) and not jax.tree_util.all_leaves([node]):
            children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
            for path, child in children:
                name = jax.tree_util.keystr(path, simple=True)
                visit(child, f"{prefix}{name}.", getattr(node, "parameter_group", group))

    visit(module, "", "backbone")
    return groups


def count_parameters(module: nnx.Module) -> dict[Group, int]:
    arrays = named_arrays(module)
    counts: dict[Group, int] = {"backbone": 0, "new": 0, "frozen": 0}
    for name, group in parameter_groups(module).items():
        counts[group] += arrays[name].size
    return counts


def describe_parameters(module: nnx.Module) -> str:
    return "{backbone:,} in the backbone, {new:,} in the noise branch, {frozen:,} frozen".format(
        **count_parameters(module)
    )
