"""A network as lines of text, such as `v7: float32[1, 8, 16] = add(v5, w2)`. They are parsed, and never executed."""

import ast
import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import jax

from jaxretro.backbones.imported.ops import OPS

DType = Literal["float32", "complex64", "int32", "bool"]

_MOST_ENTRIES = 2**33  # of one value for one sample: 32 GB
_MOST_AXES = 16
_LONGEST_LINE = 100_000
_NUMBERS = {"inf": math.inf, "nan": math.nan}


class Type(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{', '.join(map(str, self.shape)) or '()'}]"


@dataclass(frozen=True)
class Ref:
    """Stands for an input, a weight or an earlier result."""

    name: str


class Node(NamedTuple):
    name: str
    type: Type
    op: str
    arguments: tuple[Any, ...]

    @property
    def reads(self) -> list[str]:
        return [each.name for each in leaves(self.arguments) if isinstance(each, Ref)]

    def __str__(self) -> str:
        return f"{self.name}: {self.type} = {self.op}({', '.join(map(_written, self.arguments))})"


#: The last node gives the result.
Graph = tuple[Node, ...]


def leaves(argument: Any) -> Iterator[Any]:
    if type(argument) in (tuple, list):
        for each in argument:
            yield from leaves(each)
    else:
        yield argument


def map_leaves(function: Any, argument: Any) -> Any:
    if type(argument) in (tuple, list):
        return tuple(map_leaves(function, each) for each in argument)
    return function(argument)


def substituted(arguments: tuple[Any, ...], values: Mapping[str, Any]) -> tuple[Any, ...]:
    return map_leaves(lambda each: values[each.name] if isinstance(each, Ref) else each, arguments)


def result_type(op: str, arguments: tuple[Any, ...]) -> Type:
    """For arguments with a `Type` in place of each array. Nothing is computed."""
    return _result_type(op, arguments, repr(arguments))  # 1, 1.0 and True are equal as keys


@functools.lru_cache(4096)
def _result_type(op: str, arguments: tuple[Any, ...], spelled: str) -> Type:
    def apply(*arrays: Any) -> Any:
        rest = iter(arrays)
        return OPS[op].function(*map_leaves(lambda each: next(rest) if isinstance(each, Type) else each, arguments))

    types = [each for each in leaves(arguments) if isinstance(each, Type)]
    with jax.enable_x64(False):
        result = jax.eval_shape(apply, *(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in types))
    return Type(result.dtype.name, result.shape)


@functools.lru_cache(16)
def parse_graph(lines: tuple[str, ...], given: tuple[tuple[str, Type], ...]) -> Graph:
    """Raises `ValueError` unless each line applies one of our operations to known values, and gives what it states."""
    types, nodes = dict(given), []
    for name, each in given:
        _require_bounded(name, each)
    for number, line in enumerate(lines, 1):
        try:
            node = _parse_node(line)
            _check_node(node, types)
        except Exception as error:  # JAX refuses arguments with many types
            reason = str(error).partition("\n")[0][:200]
            raise ValueError(f"line {number} of the graph, {line[:120]!r}, is not valid: {reason}") from None
        types[node.name] = node.type
        nodes.append(node)
    if not nodes:
        raise ValueError("the graph is empty")
    return tuple(nodes)


def _check_node(node: Node, types: Mapping[str, Type]) -> None:
    if node.op not in OPS:
        raise ValueError(f"this release has no operation {node.op}")
    if node.name in types:
        raise ValueError(f"{node.name} is defined twice")
    if unknown := [name for name in node.reads if name not in types]:
        raise ValueError(f"{unknown[0]} is not defined before it")
    _require_bounded(node.name, node.type)
    if OPS[node.op].kind in ("pointwise", "along") and not node.reads:
        raise ValueError("it reads no array")
    if OPS[node.op].kind == "along" and not all(map(_is_count, leaves(node.arguments[1]))):
        raise ValueError("axes are counted from 0")
    if (found := result_type(node.op, substituted(node.arguments, types))) != node.type:
        raise ValueError(f"it gives {found}")


def _require_bounded(name: str, of: Type) -> None:
    has_shape = len(of.shape) <= _MOST_AXES and all(map(_is_count, of.shape))
    if of.dtype not in get_args(DType) or not has_shape or of.size > _MOST_ENTRIES:
        raise ValueError(f"{name} cannot be {of}")


def _is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def _parse_node(line: str) -> Node:
    match ast.parse(line).body if len(line) <= _LONGEST_LINE else None:
        case [
            ast.AnnAssign(
                target=ast.Name(id=name),
                annotation=ast.Subscript(value=ast.Name(id=dtype), slice=sizes),
                value=ast.Call(func=ast.Name(id=op), args=arguments, keywords=[]),
            )
        ]:
            return Node(name, Type(dtype, tuple(leaves(_read(sizes)))), op, tuple(map(_read, arguments)))
    raise ValueError("expected `name: type[shape] = operation(arguments)`")


def _read(tree: ast.expr) -> Any:
    match tree:
        case ast.Name(id=name):
            return _NUMBERS.get(name, Ref(name))
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return tuple(map(_read, items))
        case ast.UnaryOp(op=ast.USub(), operand=ast.Name(id="inf")):
            return -math.inf
    return ast.literal_eval(tree)


def _written(argument: Any) -> str:
    if isinstance(argument, tuple):
        return f"[{', '.join(map(_written, argument))}]"
    return argument.name if isinstance(argument, Ref) else repr(argument)
