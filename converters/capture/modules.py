"""A copy of a user's module that can be run, hooked and exported while theirs stays as it is."""

import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from jaxretro._util.errors import InputError
from jaxretro.converters.ensemble import deep_copy

_HALVES = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
_DOUBLES = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def plain_copy(module: nn.Module) -> nn.Module:
    """On the CPU, in float32 and `eval()`, without the wrappers of `torch.compile` and `DataParallel` at any depth."""
    if not isinstance(module, nn.Module):
        hint = "; build the module, and load these weights into it" if isinstance(module, dict) else ""
        raise InputError(f"expected a torch.nn.Module, and got a {type(module).__name__}{hint}")
    # What `deepcopy` finds here it takes as copied, so nothing is duplicated on a GPU, and tied weights stay tied.
    copies: dict[int, Any] = {}
    # In a float32 module, whatever is in float64 was put there on purpose.
    has_float32 = any(each.dtype == torch.float32 for each in module.parameters())
    dtypes = _HALVES if has_float32 else _HALVES | _DOUBLES
    by_memory: dict[Any, torch.Tensor] = {}
    for path, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise InputError(f"{path or 'the module'} is TorchScript, which takes no hooks; give the Python module")
        for value in tree_leaves(vars(layer)):
            if isinstance(value, torch.Tensor) and id(value) not in copies:
                copies[id(value)] = _on_cpu(value, dtypes.get(value.dtype), path or "the module")
                if isinstance(value, nn.Parameter) and value.layout == torch.strided and value.numel():
                    # `a.weight.data = b.weight.data` ties them too.
                    memory = value.device, value.data_ptr(), value.dtype, value.shape, value.stride()
                    copies[id(value)] = by_memory.setdefault(memory, copies[id(value)])
            elif isinstance(value, torch.dtype):
                copies[id(value)] = dtypes.get(value, value)
            elif isinstance(value, torch.device):
                copies[id(value)] = torch.device("cpu")
    try:
        plain = deep_copy(module, copies)
    except Exception as error:  # from whatever the module holds
        raise InputError(f"the module cannot be copied with copy.deepcopy: {error}") from error
    plain.eval()
    return plain


def twin(module: nn.Module) -> nn.Module:
    """A copy that shares its tensors."""
    held = tree_leaves([vars(layer) for layer in module.modules()])
    return deep_copy(module, {id(each): each for each in held if isinstance(each, torch.Tensor)})


@contextmanager
def caches_unsaved(module: nn.Module) -> Iterator[None]:
    """Buffers that a first call makes or resizes are no part of the state dict, since a new module lacks them."""
    before = {name: tensor.shape for name, tensor in module.named_buffers(remove_duplicate=False)}
    yield
    for name, tensor in list(module.named_buffers(remove_duplicate=False)):
        if before.get(name) != tensor.shape:
            path, _, own = name.rpartition(".")
            module.get_submodule(path).register_buffer(own, tensor, persistent=False)


class KeptApart(TorchFunctionMode):
    """Stops a copy that reaches the original's weights. They would not train, and the original could be changed."""

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.names = {id(tensor): name for name, tensor in original.named_parameters()}
        self.buffers = {id(tensor): name for name, tensor in original.named_buffers()}

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        reached = [self.names.get(id(each)) for each in tree_leaves((arguments, keywords))]
        if arguments and function.__name__.endswith("_") and not function.__name__.endswith("__"):  # in place
            reached.append(self.buffers.get(id(arguments[0])))
        if name := next(filter(None, reached), None):
            raise InputError(
                f"a copy of the module still uses the original's {name}, as through a global variable. "
                "Reach its layers through `self` in forward"
            )
        return function(*arguments, **keywords or {})


def _on_cpu(tensor: torch.Tensor, dtype: torch.dtype | None, owner: str) -> torch.Tensor:
    if nn.parameter.is_lazy(tensor) or tensor.is_meta:
        raise InputError(
            f"{owner} has weights without values, as on the meta device or in a lazy layer; load them first"
        )
    values = tensor.detach().to("cpu", dtype, copy=True)
    values = values.contiguous() if values.layout == torch.strided else values
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


@contextmanager
def undisturbed() -> Iterator[None]:
    """With PyTorch's defaults, whatever the caller has set. Random generators are put back as they were."""
    states, dtype = (random.getstate(), np.random.get_state()), torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.autocast("cpu", enabled=False),
            nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu"),
        ):
            yield
    finally:
        torch.set_default_dtype(dtype)
        random.setstate(states[0])
        np.random.set_state(states[1])


def run(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Any:
    """On copies, since a module may write to its input. Functions under `torch.compile` run as they are."""
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        return module(*(each.clone() for each in inputs))
