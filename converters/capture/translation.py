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
from jaxretro.converters.capture.builder import Unsupported, Value, cast, dtype_of, reshape, stored
from jaxretro.converters.capture.index_rules import INDEX_RULES, as_strided
from jaxretro.converters.capture.layer_rules import LAYER_RULES
from jaxretro.converters.capture.program import decomposed, named_arguments, owner
from jaxretro.converters.capture.rules import RULES

_TYPE_AND_PLACE = ("dtype", "layout", "device", "pin_memory", "memory_format")
_ONLY_THE_SHAPE = ("empty_like", "full_like", "sym_size", "sym_numel")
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
    rules = RULES | INDEX_RULES | LAYER_RULES | dict(extra)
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
    walk, missing = _Walk(values, rules), []
    *nodes, output = program.graph.nodes
    for node in nodes:
        if node.op != "call_function" or not node.users:  # the latter are assertions
            continue
        try:
            values[node] = walk.result(node)
        except Unsupported as error:
            source = node.meta.get("original_aten") if "prims" in str(node.target) else None
            source = node.args[0].target if node.target is operator.getitem else source or node.target
            name = source.__name__.partition(".")[0].replace("_local_scalar_dense", "item")
            missing.append(_Missing(node.target, f"{name} {error}".strip(), owner(node)))
        if values.get(node) is None:
            values[node] = walk.stand_in(node.meta.get("val"))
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
            given: Any = tensors[spec.target] if spec.target in tensors else program.constants[str(spec.target)]
            values[node] = parameters.get(given, given)
    return values, {weights[tensor]: keys for tensor, keys in names.items()}


class _Walk:
    """`values` holds a tensor for what is known now, a `Value` for what is not, and None after a failure."""

    def __init__(self, values: Mapping[fx.Node, Any], rules: Mapping[str, Any]) -> None:
        self.values, self.rules = values, rules
        #: Sizes that the export left open, such as the number of places in a constant mask.
        self.sizes: dict[Any, int] = {}

    def result(self, node: Any) -> Any:
        if any(each.op == "get_attr" for each in node.all_input_nodes):
            raise Unsupported("(control flow)")
        given, name = [self.values[each] for each in node.all_input_nodes], node.target.__name__
        if any(each is None for each in given):
            return None
        if node.target is operator.getitem and node.args[1] >= len(given[0]):
            raise Unsupported("for its indices")
        arguments, keywords = fx.map_arg((node.args, node.kwargs), self.values.__getitem__)
        if name.partition(".")[0] in _ONLY_THE_SHAPE:
            like = torch.zeros((), dtype=node.args[0].meta["val"].dtype).expand(given[0].shape)
            arguments = (like, *arguments[1:])
        elif node.target is not operator.getitem and any(isinstance(each, Value) for each in tree_leaves(given)):
            return self._by_rule(node, self.rules.get(name) or self.rules.get(name.partition(".")[0]))
        with torch.no_grad():
            result = node.target(*arguments, **keywords)
        self._learn_sizes(node, result)
        return torch.zeros_like(result) if "empty" in name else result

    def stand_in(self, expected: Any) -> Any:
        """For the result of an unsupported operation, so that the others are found too."""
        if isinstance(expected, list | tuple):
            return [self.stand_in(each) for each in expected]
        if not isinstance(expected, torch.Tensor):
            return None
        shape = [n if isinstance(n, int) else n.node.expr.subs(self.sizes) for n in expected.shape]
        if any(getattr(size, "free_symbols", None) for size in shape):
            return None
        return Value(Type(dtype_of(expected), tuple(map(int, shape))))

    def _by_rule(self, node: fx.Node, rule: Callable[..., Any] | None) -> Any:
        if rule is None:
            raise Unsupported
        arguments = [each for name, each in named_arguments(node).items() if name not in _TYPE_AND_PLACE]
        if rule is as_strided:
            arguments.insert(0, node.all_input_nodes[0].meta["val"])
        try:
            result = rule(*_plain(fx.map_arg(arguments, self.values.__getitem__)))
            self._learn_sizes(node, result)
            return _conformed(result, self.stand_in(node.meta["val"]))
        except (TypeError, ValueError, IndexError, NotImplementedError) as error:
            raise Unsupported(f"with these arguments ({str(error).splitlines()[0][:100]})") from error

    def _learn_sizes(self, node: fx.Node, result: Any) -> None:
        if isinstance(node.meta.get("val"), torch.Tensor) and node.meta.get("unbacked_bindings"):
            pairs = zip(node.meta["val"].shape, result.shape, strict=False)
            self.sizes |= {size.node.expr: known for size, known in pairs if not isinstance(size, int)}


def _plain(argument: Any) -> Any:
    return tuple(map(_plain, argument)) if isinstance(argument, list | tuple) else argument


def _conformed(result: Any, expected: Any) -> Any:
    if isinstance(result, list):
        return list(map(_conformed, result, expected))
    return cast(reshape(result, expected.shape), expected.type.dtype)
