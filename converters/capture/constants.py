"""Values that a module reads into Python from its constants, as in `if self.ready` or `self.dt.item()`.

The export has no values to give. So they are noted in a real forward pass, and given back in the same order.
"""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from jaxretro.converters.capture.modules import run

_READS = {"item", "tolist", "numpy", "equal", "allclose", "__array__", "__bool__", "__float__", "__index__", "__int__"}

#: Each read's name, and its result.
Reads = list[tuple[str, Any]]


def constant_reads(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> Reads:
    """Up to the first that depends on an input or a parameter. A module that draws random numbers has none."""
    held = tree_leaves([vars(layer) for layer in module.modules()])
    noting, generator = _Noting([each for each in held if not isinstance(each, nn.Parameter)]), torch.get_rng_state()
    with noting:
        run(module, inputs)
    reads = list(takewhile(lambda read: read[1] is not None, noting.reads))
    return reads if torch.equal(generator, torch.get_rng_state()) else []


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
    def __init__(self, constants: list[Any]) -> None:
        super().__init__()
        self.reads: Reads = []
        # By storage, so that a write through a view counts. They are held, so that no address is used twice.
        self.constant = _storages(constants)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        varies = not _storages((arguments, keywords)).keys() <= self.constant.keys()
        result = function(*arguments, **keywords or {})
        if function.__name__ in _READS:
            self.reads.append((function.__name__, None if varies else copy.deepcopy(result)))
        elif varies:
            for address in _storages(arguments[0] if function.__name__ == "__setitem__" else result):
                self.constant.pop(address, None)
        else:
            self.constant |= _storages(result)
        return result


class _Answering(TorchFunctionMode):
    def __init__(self, reads: Reads) -> None:
        super().__init__()
        self.reads = iter(reads)

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function.__name__ in _READS:
            name, result = next(self.reads, ("", None))
            if name == function.__name__:
                return result
        return function(*arguments, **keywords or {})


def _storages(tree: Any) -> dict[int, Any]:
    tensors = (each for each in tree_leaves(tree) if isinstance(each, torch.Tensor) and each.layout == torch.strided)
    return {storage.data_ptr(): storage for each in tensors if len(storage := each.untyped_storage())}
