"""A copy of a user's module that can be run, hooked and exported while theirs stays as it is."""

import copy
import random
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from jaxretro._util.errors import InputError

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
    for path, layer in module.named_modules():
        if isinstance(layer, torch.jit.ScriptModule):
            raise InputError(f"{path or 'the module'} is TorchScript, which takes no hooks; give the Python module")
        for value in tree_leaves(vars(layer)):
            if isinstance(value, torch.Tensor) and id(value) not in copies:
                copies[id(value)] = _on_cpu(value, dtypes.get(value.dtype), path or "the module")
            elif isinstance(value, torch.dtype):
                copies[id(value)] = dtypes.get(value, value)
            elif isinstance(value, torch.device):
                copies[id(value)] = torch.device("cpu")
    try:
        for layer in reversed(list(module.modules())):
            if (inner := _unwrapped(layer)) is not layer:
                copies[id(layer)] = copy.deepcopy(inner, copies)
        plain = copy.deepcopy(module, copies)
    except Exception as error:  # from whatever the module holds
        raise InputError(f"the module cannot be copied with copy.deepcopy: {error}") from error
    plain.eval()
    return plain


def _unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    return _unwrapped(module._modules["_orig_mod"]) if "_orig_mod" in module._modules else module  # type: ignore[arg-type]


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
    """On copies, since a module may write to its input."""
    with torch.no_grad():
        return module(*(each.clone() for each in inputs))
