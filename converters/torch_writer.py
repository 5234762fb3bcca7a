"""Writing a state dict one tensor at a time. `torch.save` and safetensors' writer would need all of them at once."""

import io
import json
import math
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any, NamedTuple

from jaxretro._util.extras import import_extra
from jaxretro.converters.torch_file import StateDict

_ALIGNMENT = 64  # PyTorch's, which a mapped tensor inherits
_ZIP_HEADER_BYTES = 30 + 20 + 4  # the fixed part, the 64-bit sizes, and the start of our padding


def write_state_dict(path: Path, state: StateDict, nested_under: tuple[str, ...] = ()) -> None:
    """The inverse of `read_state_dict`. Each tensor must read as a contiguous float32 array."""
    if path.suffix == ".safetensors":
        _write_safetensors(path, state)
    else:
        _write_zip(path, state, nested_under)


def _write_safetensors(path: Path, state: StateDict) -> None:
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}  # `transformers` asks for it
    start = 0
    for key, tensor in state.items():
        stop = start + 4 * math.prod(tensor.shape)
        entries[key], start = {"dtype": "F32", "shape": tensor.shape, "data_offsets": [start, stop]}, stop
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for tensor in state.values():
            file.write(tensor.read().data)


def _write_zip(path: Path, state: StateDict, nested_under: tuple[str, ...]) -> None:
    """PyTorch's format: a pickle that describes the tensors, and an uncompressed record with the values of each."""
    contents: Any = {key: _Tensor(str(number), tensor.shape) for number, (key, tensor) in enumerate(state.items())}
    for key in reversed(nested_under):
        contents = {key: contents}
    index = io.BytesIO()
    _IndexWriter(index, protocol=2).dump(contents)
    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:

        def write(name: str, data: bytes | memoryview) -> None:
            entry = zipfile.ZipInfo(f"archive/{name}")
            padding = -(file.tell() + _ZIP_HEADER_BYTES + len(entry.filename)) % _ALIGNMENT
            entry.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as record:
                record.write(data)

        write("data.pkl", index.getvalue())
        write("byteorder", b"little")
        for number, tensor in enumerate(state.values()):
            write(f"data/{number}", tensor.read().ravel().view("u1").data)
        write("version", b"3\n")


class _Storage(NamedTuple):
    record: str
    length: int


class _Tensor:
    """Is unpickled as a tensor on the values in `record`."""

    def __init__(self, record: str, shape: tuple[int, ...]) -> None:
        self.storage, self.shape = _Storage(record, math.prod(shape)), shape

    def __reduce__(self) -> tuple[Any, ...]:
        strides = tuple(math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        rebuild = import_extra("torch._utils")._rebuild_tensor_v2
        return rebuild, (self.storage, 0, self.shape, strides, False, OrderedDict())


class _IndexWriter(pickle.Pickler):
    def persistent_id(self, value: object) -> tuple[Any, ...] | None:
        if not isinstance(value, _Storage):
            return None
        return "storage", import_extra("torch").FloatStorage, value.record, "cpu", value.length
