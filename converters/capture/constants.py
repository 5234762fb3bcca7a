"""Values that a module reads into Python from its constants, as in `if self.ready` or `self.dt.item()`.

The export has no values to give. So they are noted in a real forward pass, and given back in the same order.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from jaxretro.converters.capture.modules import run

_READS = {"item", "tolist", "numpy", "equal", "allclose", "__array__", "__bool__", "__float__", "__index__", "__int__"}

#: Each read's name, and its result; or None where that depends on an input or a parameter.
Reads = list[tuple[str, Any]]


def constant_reads(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Reads:
    noting = _Noting([*inputs, *module.parameters()])
    with noting:
        run(module, inputs)
    return noting.reads


@contextmanager
def answered(module: nn.Module, reads: Reads) -> Iterator[None]:
    """Only within the module's own call, since the export reads tensors too."""
    with ExitStack() as hooks, ExitStack() as call:

        def enter(*_: Any) -> None:
            call.enter_context(_Answering(reads))

        hooks.enter_context(module.register_forward_pre_hook(enter, prepend=True))
        hooks.enter_context(module.register_forward_hook(lambda *_: call.close(), always_call=True))
        yield


class _Noting(TorchFunctionMode):
    def __init__(self, varying: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.reads: Reads = []
        # By storage, so that a write through a view counts. They are held, so that no address is used twice.
        self.varying = _storages(list(varying))

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        varies = not self.varying.keys().isdisjoint(_storages((arguments, keywords)))
        result = function(*arguments, **keywords or {})
        if function.__name__ in _READS:
            self.reads.append((function.__name__, None if varies else copy.deepcopy(result)))
        elif varies:
            self.varying |= _storages(arguments[0] if function.__name__ == "__setitem__" else result)
        return result


class _Answering(TorchFunctionMode):
    def __init__(self, reads: Reads) -> None:
        super().__init__()
        self.reads = iter(reads)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function.__name__ in _READS:
            name, result = next(self.reads, ("", None))
            if name == function.__name__ and result is not None:
                return result
        return function(*arguments, **keywords or {})


def _storages(tree: Any) -> dict[int, Any]:
    tensors = (each for each in tree_leaves(tree) if isinstance(each, torch.Tensor) and each.layout == torch.strided)
    return {storage.data_ptr(): storage for each in tensors if len(storage := each.untyped_storage())}
