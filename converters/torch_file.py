"""PyTorch's weight files, read one tensor at a time and without running code from them, and written."""

import pickle
import re
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from jaxretro._util.errors import InputError
from jaxretro._util.extras import import_extra

# From DDP, torch.compile, FSDP and activation checkpointing.
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# Pages of a mapped file count as the process's memory until it is closed, so it is reopened after this many bytes.
_MAPPED_BYTES = 2**28


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    #: Gives the values, real ones as float32, which may share the file's memory.
    read: Callable[[], np.ndarray]


StateDict = dict[str, StoredTensor]
Value = TypeVar("Value")


def read_state_dict(path: Path, nested_under: tuple[str, ...] = ()) -> StateDict:
    """From a PyTorch or safetensors file. A training checkpoint keeps its tensors under the keys `nested_under`."""
    if not path.is_file():
        raise InputError(f"{path} does not exist")
    file = _MappedFile(path, nested_under)
    for key, tensor in file.state.items():
        require_floating(tensor, f"{path}: {key}")
    return unwrapped(
        {key: StoredTensor(tuple(tensor.shape), partial(file.read, key)) for key, tensor in file.state.items()}, path
    )


def load_tensors(file: Path | IO[bytes], source: object) -> Any:
    torch = import_extra("torch")
    try:
        return torch.load(file, map_location="cpu", weights_only=True, mmap=isinstance(file, Path))
    except pickle.UnpicklingError:
        raise InputError(f"{source} holds Python objects besides tensors; loading them could run code") from None
    except (RuntimeError, OSError, EOFError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise InputError(f"{source} is not a whole PyTorch zip file; was its download cut short? ({reason})") from None


def load_safetensors(path: Path) -> dict[str, Any]:
    import_extra("torch")
    try:
        return import_extra("safetensors.torch").load_file(path)
    except import_extra("safetensors").SafetensorError as error:
        raise InputError(f"{path} is not a whole safetensors file; was its download cut short? ({error})") from None


def require_floating(tensor: Any, name: str) -> None:
    if not isinstance(tensor, import_extra("torch").Tensor) or not tensor.is_floating_point():
        raise InputError(f"{name} is not a floating-point tensor")


def plain_key(key: object) -> str:
    """Without what wrapper modules add."""
    return _WRAPPERS.sub("", str(key))


def unwrapped(state: Mapping[Any, Value], source: object) -> dict[str, Value]:
    tensors = {}
    for key, tensor in state.items():
        name = plain_key(key)
        if name in tensors:
            raise InputError(f"{source}: {name} occurs twice, with different prefixes")
        tensors[name] = tensor
    return tensors


def without_prefix(state: StateDict, prefix: str) -> StateDict:
    """If all keys have it."""
    if not all(key.startswith(prefix) for key in state):
        return state
    return {key.removeprefix(prefix): tensor for key, tensor in state.items()}


def on_disk(state: StateDict, folder: Path) -> dict[str, np.ndarray]:
    """The values, mapped from a scratch file. The writers need all at once, which would double a model's memory."""
    places = {}
    with tempfile.TemporaryFile(dir=folder) as file:
        for key, tensor in state.items():
            array = tensor.read()
            places[key] = {"shape": array.shape, "dtype": array.dtype, "offset": file.tell()}
            file.writelines([array.data, bytes(-array.nbytes % 8)])
        file.flush()
        values = np.memmap(file, mode="c") if places else None
    return {key: np.ndarray(buffer=values, **place) for key, place in places.items()}  # type: ignore[arg-type]


def write_state_dict(path: Path, arrays: dict[str, np.ndarray], nested_under: tuple[str, ...] = ()) -> None:
    """The inverse of `read_state_dict`. A write that fails raises an `OSError`, which neither library does."""
    if path.suffix == ".safetensors":
        path.touch()
        mode = path.stat().st_mode  # safetensors would leave the file to its owner alone
        try:
            import_extra("safetensors.numpy").save_file(arrays, path, {"format": "pt"})  # `transformers` asks for that
        except import_extra("safetensors").SafetensorError as error:
            raise OSError(f"{path.name} could not be written: {error}") from None
        path.chmod(mode)
        return
    torch = import_extra("torch")
    contents: Any = {key: torch.from_numpy(array) for key, array in arrays.items()}
    for key in reversed(nested_under):
        contents = {key: contents}
    with path.open("wb") as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:  # from closing the archive after the file's own error
            raise error.__context__ or error from None


class _MappedFile:
    def __init__(self, path: Path, nested_under: tuple[str, ...]) -> None:
        self.path, self.nested_under = path, nested_under
        self._open()

    def _open(self) -> None:
        state = (
            load_safetensors(self.path) if self.path.suffix == ".safetensors" else load_tensors(self.path, self.path)
        )
        for key in self.nested_under:
            state = state.get(key, state) if isinstance(state, dict) else state
        if not isinstance(state, dict):
            raise InputError(f"{self.path} does not hold a state dict")
        self.state, self.touched = state, 0

    def read(self, key: str) -> np.ndarray:
        if self.touched > _MAPPED_BYTES:
            self._open()
        self.touched += self.state[key].nbytes
        return self.state[key].detach().float().numpy()
