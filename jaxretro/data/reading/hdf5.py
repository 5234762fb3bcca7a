"""Reading an HDF5 file so that whatever is missing or odd is refused by its place in the file."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from jaxretro._util.errors import InputError

_CACHE_BYTES = 2**20  # for each open array, of which there may be hundreds


def open_hdf5(path: Path) -> h5py.File:
    try:
        try:
            return h5py.File(path, "r", rdcc_nbytes=_CACHE_BYTES)
        except BlockingIOError:  # a program that has it open for writing holds a lock
            return h5py.File(path, "r", rdcc_nbytes=_CACHE_BYTES, locking=False)
    except OSError as error:
        if "truncated" in str(error):
            raise InputError(f"{path} is truncated, as by an incomplete download; fetch it again") from None
        if "signature" not in str(error):
            raise InputError(f"{path} cannot be opened: {error}") from None
        with path.open("rb") as file:
            page = file.read(256).lstrip().startswith(b"<")
        raise InputError(f"{path} is not an HDF5 file" + ("; it holds a web page" if page else "")) from None


@contextmanager
def reading(place: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, IndexError, OverflowError, OSError) as error:
        raise InputError(f"{place} cannot be read: {error}") from None


def member(group: h5py.HLObject, name: str) -> Any:
    if not isinstance(group, h5py.Group) or (found := group.get(name)) is None:
        raise InputError(f"{group.name.rstrip('/')}/{name} is missing, which The Well's format needs")
    return found


def attribute(node: h5py.HLObject, name: str) -> Any:
    if name not in node.attrs:
        raise InputError(f"{node.name} lacks the attribute {name}, which The Well's format needs")
    return node.attrs[name]


def flag(node: h5py.HLObject, name: str) -> bool:
    value = attribute(node, name)
    with reading(f"the attribute {name} of {node.name}"):
        return bool(value)


def texts(value: Any) -> list[str]:
    entries = () if isinstance(value, h5py.Empty) else np.ravel(value)
    return [text.decode(errors="replace") if isinstance(text, bytes) else str(text) for text in entries]


def names_in(node: h5py.HLObject, name: str, among: Container[str]) -> list[str]:
    """An attribute's list of names. The Well's reader also takes "xy" for x and y."""
    names = [text for text in texts(attribute(node, name)) if text]
    is_spelled = len(names) == 1 and names[0] not in among and all(letter in among for letter in names[0])
    return list(names[0]) if is_spelled else names


def require_numbers(node: h5py.HLObject) -> None:
    if not isinstance(node, h5py.Dataset) or node.shape is None:
        raise InputError(f"{node.name} holds no array")
    if node.dtype.kind not in "biuf":
        kind = "text" if h5py.check_string_dtype(node.dtype) else node.dtype
        raise InputError(f"{node.name} holds {kind}, not real numbers")
