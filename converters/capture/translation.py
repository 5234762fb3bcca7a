"""From an exported program to our operations. What depends on no input and no parameter is computed now."""

import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch._decomp import get_decompositions
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.utils._pytree import tree_leaves

from jaxretro._util.errors import InputError, listing
from jaxretro.backbones.imported.graph import Type
from jaxretro.converters.capture.builder import Unsupported, Value, cast, dtype_of, lifted, reshape, stored
from jaxretro.converters.capture.layer_rules import LAYER_RULES
from jaxretro.converters.capture.program import decomposed, named_arguments, owner
from jaxretro.converters.capture.rules import RULES

_TYPE_AND_PLACE = ("dtype", "layout", "device", "pin_memory", "memory_format")
# Only their argument's shape matters, which is known.
_SHAPED_LIKE = ("empty_like", "full_like", "zeros_like", "ones_like", "new_empty", "new_full", "new_zeros", "new_ones")
# PyTorch's decompositions of these are slow, or differ in their gradient.
_KEPT_WHOLE = (
    "roll.default",
    "select_scatter.default",
    "unfold.default",
    "std.correction",
    "detach.default",
    "linalg_vector_norm.default",
)
_ROUNDS = 3


class Translation(NamedTuple):
    """The module's result, and the `state_dict` keys of stored values."""

    result: Value
    keys: dict[Value, tuple[str, ...]]


class _Missing(NamedTuple):
    target: Any
    name: str
    owner: str


def translate(program: ExportedProgram, module: nn.Module, extra: Mapping[str, Callable[..., Any]]) -> Translation:
    """Where no rule applies, PyTorch's own decompositions are tried. `extra` has further rules."""
    table = torch.export.default_decompositions()
    for name in (*LAYER_RULES, *_KEPT_WHOLE):
        if (op := operator.attrgetter(name)(torch.ops.aten)) in table:
            table.pop(op)
    rules = RULES | LAYER_RULES | dict(extra)
    for _ in range(_ROUNDS):
        translation, missing = _translate(decomposed(program, table), module, rules)
        if not missing:
            return translation
        more = get_decompositions([each.target for each in missing if isinstance(each.target, torch._ops.OpOverload)])
        if not (more := {op: function for op, function in more.items() if op not in table}):
            break
        table.update(more)
    users = defaultdict[str, dict[str, None]](dict)
    for each in missing:
        users[each.name][each.owner] = None
    lines = "".join(f"\n  {name}, in {listing(owners, 4)}" for name, owners in users.items())
    raise InputError(f"the module uses operations that jaxretro cannot import:{lines}")


def _translate(
    program: ExportedProgram, module: nn.Module, rules: Mapping[str, Any]
) -> tuple[Translation, list[_Missing]]:
    values, keys = _given(program, module)
    missing: list[_Missing] = []
    *nodes, output = program.graph.nodes
    for node in nodes:
        if node.op != "call_function" or not node.users:  # the latter are assertions
            continue
        try:
            values[node] = _apply(node, values, rules)
        except Unsupported as error:
            source = node.meta.get("original_aten") if "prims" in str(node.target) else None
            name = getattr(source or node.target, "__name__", "").partition(".")[0]
            if str(error) != "after another":
                missing.append(_Missing(node.target, f"{name} {error}".strip(), owner(node)))
            values[node] = _like(node.meta.get("val"))
    specs = zip(program.graph_signature.output_specs, output.args[0], strict=True)
    result = next(values[node] for spec, node in specs if spec.kind == OutputKind.USER_OUTPUT)
    return Translation(result if missing else cast(result, "float32"), keys), missing


def _given(program: ExportedProgram, module: nn.Module) -> tuple[dict[fx.Node, Any], dict[Value, tuple[str, ...]]]:
    names = defaultdict[torch.Tensor, tuple[str, ...]](tuple)
    tensors = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))
    saved = module.state_dict(keep_vars=True)
    for key, tensor in tensors.items():
        if tensor.numel() and tensor.layout == torch.strided and (key in saved or isinstance(tensor, nn.Parameter)):
            names[tensor] += (key,)
    weights = {tensor: stored(tensor) for tensor in names}
    # A module in which nothing takes a gradient was frozen only to run it.
    learned = [each for each in module.parameters() if each in weights and dtype_of(each) in ("float32", "complex64")]
    for each in [each for each in learned if each.requires_grad] or learned:
        weights[each].learned = True
    parameters = {each: weights[each] for each in learned}

    values, inputs = {}, iter(("x", "scalars"))
    placeholders = program.graph.find_nodes(op="placeholder")
    for node, spec in zip(placeholders, program.graph_signature.input_specs, strict=True):
        if spec.kind == InputKind.USER_INPUT:
            values[node] = Value(Type("float32", tuple(node.meta["val"].shape)), name=next(inputs))
        else:
            tensor: Any = tensors[spec.target] if spec.target in tensors else program.constants[str(spec.target)]
            values[node] = parameters.get(tensor, tensor)
    return values, {weights[tensor]: keys for tensor, keys in names.items()}


def _apply(node: Any, values: Mapping[fx.Node, Any], rules: Mapping[str, Any]) -> Any:
    if not isinstance(node.target, torch._ops.OpOverload) and any(
        each.op == "get_attr" for each in node.all_input_nodes
    ):
        raise Unsupported("(control flow)")
    given = [values[each] for each in node.all_input_nodes]
    if node.target is operator.getitem and given[0] is not None:
        if node.args[1] >= len(given[0]):
            raise Unsupported(f"of the indices from {node.args[0].target.overloadpacket.__name__}")
        return given[0][node.args[1]]
    if any(each is None for each in given):
        raise Unsupported("after another")
    name = node.target.__name__
    if name.partition(".")[0] in _SHAPED_LIKE:
        like = node.args[0].meta["val"]
        values = {node.args[0]: torch.zeros((), dtype=like.dtype).expand(like.shape)}
    elif any(isinstance(each, Value) for each in tree_leaves(given)):
        return _by_rule(node, values, rules.get(name) or rules.get(name.partition(".")[0]))
    with torch.no_grad():
        result = node.target(*fx.map_arg(node.args, values.get), **fx.map_arg(node.kwargs, values.get))  # type: ignore[attr-defined]
    return torch.zeros_like(result) if "empty" in name else result


def _by_rule(node: fx.Node, values: Mapping[fx.Node, Any], rule: Callable[..., Any] | None) -> Any:
    expected = node.meta["val"]
    if rule is None:
        raise Unsupported
    if _like(expected) is None:
        raise Unsupported("with a shape that depends on values")
    arguments = [each for name, each in named_arguments(node).items() if name not in _TYPE_AND_PLACE]
    result = rule(*_plain(fx.map_arg(arguments, values.get)))
    if isinstance(result, list):
        return [_conformed(*pair) for pair in zip(result, expected, strict=False)]
    return _conformed(result, expected)


def _plain(argument: Any) -> Any:
    return tuple(map(_plain, argument)) if isinstance(argument, list | tuple) else argument


def _conformed(value: Any, expected: torch.Tensor) -> Value:
    return cast(reshape(lifted(value), expected.shape), dtype_of(expected))


def _like(expected: Any) -> Any:
    """Stands in for the result of an unsupported operation, so that the others are found too."""
    if isinstance(expected, list | tuple):
        return [_like(each) for each in expected]
    if not isinstance(expected, torch.Tensor) or not all(isinstance(size, int) for size in expected.shape):
        return None
    return Value(Type(dtype_of(expected), tuple(expected.shape)))
