"""Exporting a module with `torch.export`, and refusing by name what a graph cannot stand for."""

import logging
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind

from jaxretro._util.errors import InputError, listing

# Operations that draw nothing when this argument is false or zero.
_SWITCHES = ("train", "training", "dropout_p", "dropout")


def export(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> ExportedProgram:
    with _explaining():
        program = torch.export.export(module, tuple(each.clone() for each in inputs), strict=False)
    if problems := dict.fromkeys(_traps(program)):
        raise InputError(f"the module cannot be imported: {'; '.join(problems)}")
    _detach_where_gradients_are_off(program.graph_module)
    return program


def decomposed(program: ExportedProgram, table: Any) -> ExportedProgram:
    """Without operations in place, and with those in `table` replaced."""
    with _explaining():
        program = program.run_decompositions(table)
    kept = OutputKind.USER_OUTPUT, OutputKind.USER_INPUT_MUTATION
    if written := [spec.target for spec in program.graph_signature.output_specs if spec.kind not in kept]:
        raise InputError(
            f"the module writes to its buffers or weights ({listing(written)}) even in eval(), and no later step would "
            "see that. Guard the write with `if self.training`"
        )
    return program


def owner(node: fx.Node) -> str:
    """The innermost module that the operation ran in."""
    path, cls = next(reversed((node.meta.get("nn_module_stack") or {"": ("", "")}).values()))
    return f"{path.partition('@')[0]} ({str(cls).rpartition('.')[2]})" if path else "the module's own forward"


def named_arguments(node: Any) -> dict[str, Any]:
    """All of an operation's arguments in order, with their defaults."""
    return {
        each.name: node.args[index] if index < len(node.args) else node.kwargs.get(each.name, each.default_value)
        for index, each in enumerate(node.target._schema.arguments)
    }


def _operations(program: ExportedProgram) -> Iterable[Any]:
    graphs = (each.graph for each in program.graph_module.modules() if isinstance(each, fx.GraphModule))
    return (node for graph in graphs for node in graph.nodes if isinstance(node.target, torch._ops.OpOverload))


def _detach_where_gradients_are_off(root: fx.GraphModule) -> None:
    """Decomposing would forget that a part ran under `torch.no_grad()`."""
    for node in root.graph.nodes:
        if getattr(node.target, "__name__", "") == "wrap_with_set_grad_enabled" and not node.args[0]:
            part: Any = root.get_submodule(node.args[1].target)
            output = part.graph.output_node()
            for result in output.all_input_nodes:
                if isinstance(result.meta.get("val"), torch.Tensor):
                    with part.graph.inserting_before(output):
                        detached = part.graph.call_function(torch.ops.aten.detach.default, (result,))
                    detached.meta = dict(result.meta)
                    output.replace_input_with(result, detached)
            part.recompile()


def _traps(program: ExportedProgram) -> Iterator[str]:
    for node in _operations(program):
        name, arguments = node.target.overloadpacket.__name__, named_arguments(node)
        is_on = all(arguments[switch] for switch in _SWITCHES if switch in arguments)
        if "batch_norm" in name and arguments.get("training"):
            yield (
                f"{owner(node)} is a BatchNorm without running statistics, or one that ignores eval(), and so would "
                "tie an ensemble's members together. Give it statistics, or use GroupNorm"
            )
        elif ("dropout" in name and is_on and arguments.get("p")) or (arguments.get("dropout_p") and is_on):
            yield f"{owner(node)} applies dropout even in eval(), as F.dropout does without training=self.training"
        elif torch.Tag.nondeterministic_seeded in node.target.tags and is_on and "dropout" not in name:
            yield f"{owner(node)} draws random numbers ({name}) even in eval()"


@contextmanager
def _explaining() -> Iterator[None]:
    """PyTorch reports a failure with pages of logs and a partial graph. This gives the cause, and the user's line."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    except Exception as error:  # the module's own code runs in there
        text = str(error).strip().partition("\n")[0]
        if "DataDependent" in type(error).__name__ or "data-dependent" in text:
            text = "it branches on its data, or takes a shape from it. Use torch.where in place of `if` or of a mask"
        elif "numpy" in text.lower():
            text = "it calls NumPy on activations. Use torch's functions there"
        raise InputError(f"torch.export cannot capture the module{_users_line(error)}: {text}") from error
    finally:
        logging.disable(disabled)


def _users_line(error: Exception) -> str:
    others = (Path(torch.__file__).parent, Path(__file__).parent, Path(traceback.__file__).with_name("contextlib.py"))
    frames = traceback.extract_tb(error.__traceback__)
    frames = [each for each in frames if not any(map(Path(each.filename).is_relative_to, others))]  # type: ignore[assignment]
    return f" at {Path(frames[-1].filename).name}:{frames[-1].lineno}, `{frames[-1].line}`" if frames else ""
