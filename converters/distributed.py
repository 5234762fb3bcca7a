"""Reading a `torch.distributed.checkpoint` folder. PyTorch's own reader would run whatever its index pickles."""

import io
import math
import pickle
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxretro._util.errors import InputError, by
from jaxretro.converters.torch_file import StateDict, StoredTensor, load_tensors, require_floating, unwrapped

INDEX = ".metadata"

_INDEX_MODULES = ("torch.distributed.checkpoint.metadata", "torch.distributed.checkpoint.filesystem")
_OTHER_NAMES = {"_get_layout", "PosixPath", "WindowsPath", "float32", "float64", "float16", "bfloat16"}
_OTHER_NAMES |= {"bool", "uint8", "int8", "int16", "int32", "int64"}


class Chunk(NamedTuple):
    start: tuple[int, ...]
    shape: tuple[int, ...]
    file: Path
    offset: int
    length: int


def read_distributed(folder: Path, prefix: str) -> StateDict:
    """The tensors whose keys start with `prefix`."""
    try:
        with (folder / INDEX).open("rb") as file:
            index = _IndexReader(file).load()
        places = {(name.fqn, getattr(name, "offset", None)): place for name, place in index.storage_data.items()}
        tensors = {
            key: (tuple(map(int, entry.size)), _chunks(folder, key, entry, places))
            for key, entry in index.state_dict_metadata.items()
            if key.startswith(prefix)
        }
    except InputError:
        raise
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{folder / INDEX} is not a distributed checkpoint's index: {error}") from None
    state = {}
    for key, (shape, chunks) in tensors.items():
        _require_whole(key, shape, chunks, folder)
        state[key.removeprefix(prefix)] = StoredTensor(shape, partial(_read, key, shape, chunks))
    return unwrapped(state, folder)


class _Record:
    """Stands in for each class in the index: it keeps attributes, and does nothing."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _IndexReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("torch", "Size"):
            return tuple
        if module in _INDEX_MODULES or (module.partition(".")[0] in ("torch", "pathlib") and name in _OTHER_NAMES):
            return type(name, (_Record,), {})
        raise pickle.UnpicklingError(f"it names {module}.{name}, and loading that could run code")


def _chunks(folder: Path, key: str, entry: Any, places: dict[Any, Any]) -> list[Chunk]:
    chunks = []
    for chunk in (chunk for chunk in entry.chunks if math.prod(chunk.sizes)):
        place = places[key, chunk.offsets]
        if Path(place.relative_path).name != place.relative_path:
            raise InputError(f"{folder / INDEX} points outside its folder, to {place.relative_path}")
        start, shape = (tuple(map(int, values)) for values in (chunk.offsets, chunk.sizes))
        chunks.append(Chunk(start, shape, folder / place.relative_path, int(place.offset), int(place.length)))
    return chunks


def _require_whole(key: str, shape: tuple[int, ...], chunks: list[Chunk], folder: Path) -> None:
    for chunk in chunks:
        if not chunk.file.is_file():
            raise InputError(f"{chunk.file} is missing; copy the files of all ranks")
        if chunk.file.stat().st_size < chunk.offset + chunk.length:
            raise InputError(f"{chunk.file} is truncated; was its copy cut short?")
    if sum(math.prod(chunk.shape) for chunk in chunks) != math.prod(shape):
        raise InputError(f"{folder}: the shards of {key} do not add up to {by(shape)}")


def _read(key: str, shape: tuple[int, ...], chunks: list[Chunk]) -> np.ndarray:
    whole = np.full(shape, np.nan, np.float32)  # a gap between shards is then refused as non-finite
    for chunk in chunks:
        with chunk.file.open("rb") as file:
            file.seek(chunk.offset)
            tensor = load_tensors(io.BytesIO(file.read(chunk.length)), chunk.file)
        require_floating(tensor, f"{chunk.file}: {key}")
        part = whole[tuple(map(slice, chunk.start, np.add(chunk.start, chunk.shape)))]
        if part.shape != tuple(tensor.shape):
            raise InputError(f"{chunk.file}: a shard of {key} is {by(tensor.shape)}, which does not fit its place")
        part[...] = tensor.detach().float().numpy()
    return whole
