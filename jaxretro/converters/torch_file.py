"""Reading a PyTorch state dict without running code from it."""

import pickle
import re
from pathlib import Path

import numpy as np

from jaxretro.errors import InputError

_WRAPPER_PREFIXES = re.compile(r"^(module\.|_orig_mod\.)+")  # from DDP and torch.compile


def read_state_dict(path: Path, nested_under: str) -> dict[str, np.ndarray]:
    """The file's tensors, memory-mapped. A training checkpoint keeps them under the key `nested_under`."""
    try:
        import torch
    except ModuleNotFoundError:
        raise InputError(
            "converting needs PyTorch: install jaxretro's `convert` extra, or `pip install torch`"
        ) from None
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError:
        raise InputError(f"{path} holds Python objects besides tensors; loading them could run code") from None
    except (RuntimeError, OSError, EOFError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise InputError(f"{path} is not a whole PyTorch zip file; was its download cut short? ({reason})") from None
    state = contents.get(nested_under, contents) if isinstance(contents, dict) else None
    if not isinstance(state, dict):
        raise InputError(f"{path} does not hold a state dict")
    arrays = {}
    for key, tensor in state.items():
        name = _WRAPPER_PREFIXES.sub("", str(key))
        if not isinstance(tensor, torch.Tensor) or not tensor.is_floating_point():
            raise InputError(f"{path}: {key} is not a floating-point tensor")
        if name in arrays:
            raise InputError(f"{path}: {name} occurs twice, with different prefixes")
        arrays[name] = tensor.detach().float().numpy()
    return arrays
