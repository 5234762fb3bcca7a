"""Key tables, and the engine that runs one in either direction."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange

from jaxretro._util.errors import InputError, by, listing
from jaxretro.converters.torch_file import StateDict, StoredTensor
from jaxretro.core.weights import Arrays, Module, named_arrays, with_arrays

CONV = "o i ... -> ... i o"
_STRIP = 64

#: What stands for `{}` in the keys of a stack, usually the blocks' numbers.
Blocks = Sequence[int | str] | None


@dataclass(frozen=True)
class Row:
    """Where one PyTorch tensor, or one from each block of a stack, goes.

    Attributes:
        source: the PyTorch key; with `blocks`, `{}` stands for the block's number.
        target: our name for the array.
        layout: an einops pattern from PyTorch's axes to ours, and `sizes` the lengths that it cannot infer.
        blocks: the blocks to stack along a new first axis.
    """

    source: str
    target: str
    layout: str = "... -> ..."
    sizes: Mapping[str, int] = field(default_factory=dict)
    blocks: Blocks = None

    @property
    def keys(self) -> list[str]:
        return [self.source] if self.blocks is None else [self.source.format(block) for block in self.blocks]

    def forward(self, tensor: Any) -> Any:
        return rearrange(tensor, self.layout, **self.sizes)

    def backward(self, array: Any, index: int) -> Any:
        """The tensor of `keys[index]`."""
        layout = " -> ".join(reversed(self.layout.split(" -> ")))
        return rearrange(array if self.blocks is None else array[index], layout, **self.sizes)


def layer(
    source: str, target: str, layout: str = "o i -> i o", *, blocks: Blocks = None, **sizes: int
) -> Iterator[Row]:
    """The weight and bias of a linear layer or a convolution."""
    yield Row(f"{source}.weight", f"{target}.kernel", layout, sizes, blocks)
    yield Row(f"{source}.bias", f"{target}.bias", blocks=blocks)


def layer_norm(source: str, target: str, blocks: Blocks = None) -> Iterator[Row]:
    yield Row(f"{source}.weight", f"{target}.scale", blocks=blocks)
    yield Row(f"{source}.bias", f"{target}.bias", blocks=blocks)


def mlp(source: str, target: str, blocks: Blocks = None) -> Iterator[Row]:
    yield from layer(f"{source}.0", f"{target}.hidden", blocks=blocks)
    yield from layer(f"{source}.2", f"{target}.output", blocks=blocks)


def noise_embedding(source: str) -> Iterator[Row]:
    yield from mlp(source, "noise_embedding.mlp")
    yield from layer_norm(f"{source}.3", "noise_embedding.norm")


def their_tensors(table: Sequence[Row], arrays: Arrays) -> dict[str, Any]:
    """Our arrays, or their gradients, under PyTorch's keys and in its layouts."""
    return {key: row.backward(arrays[row.target], index) for row in table for index, key in enumerate(row.keys)}


def as_state_dict(table: Sequence[Row], arrays: Arrays) -> StateDict:
    """As `their_tensors`, but each tensor is laid out only when it is read."""

    def read(row: Row, index: int) -> np.ndarray:
        tensor = row.backward(np.asarray(arrays[row.target]), index)
        contiguous = np.empty(tensor.shape, np.float32 if jnp.issubdtype(tensor.dtype, jnp.floating) else tensor.dtype)
        _copy(tensor, contiguous)
        return contiguous

    shapes = _torch_shapes(table, arrays)
    return {
        key: StoredTensor(shapes[key], partial(read, row, index)) for row in table for index, key in enumerate(row.keys)
    }


def _torch_shapes(table: Sequence[Row], arrays: Arrays) -> dict[str, tuple[int, ...]]:
    # Items of no bytes take no memory, and unlike JAX's abstract arrays need no tracing.
    hollow = {name: np.empty(array.shape, np.dtype([])) for name, array in arrays.items()}
    return {key: tensor.shape for key, tensor in their_tensors(table, hollow).items()}


def check_keys(table: Sequence[Row], state: StateDict, shapes: Arrays, source: object) -> None:
    """Stops on a key that is unknown, missing or of the wrong shape. `shapes` are those of our arrays."""
    wanted = _torch_shapes(table, shapes)
    problems = {
        "unknown keys": [key for key in state if key not in wanted],
        "missing keys": [key for key in wanted if key not in state],
        "wrong shapes": [
            f"{key} is {by(state[key].shape)} but should be {by(shape)}"
            for key, shape in wanted.items()
            if key in state and state[key].shape != shape
        ],
    }
    if found := [f"{kind}: {listing(keys, 4)}" for kind, keys in problems.items() if keys]:
        raise InputError(f"{source} does not fit its config; {'; '.join(found)}")


def our_arrays(table: Sequence[Row], state: StateDict, source: object) -> Arrays:
    """Our arrays, from a state dict that has passed `check_keys`."""
    arrays = {}
    for row in table:
        for index, key in enumerate(row.keys):
            tensor = state[key].read()
            if not np.isfinite(tensor).all():
                raise InputError(f"{source}: {key} has non-finite values")
            tensor = row.forward(tensor)
            if index == 0:
                stacked = _aligned((len(row.keys), *tensor.shape))
            _copy(tensor, stacked[index, ...])
        arrays[row.target] = jax.device_put(stacked[0, ...] if row.blocks is None else stacked).block_until_ready()
    return arrays


def _aligned(shape: tuple[int, ...]) -> np.ndarray:
    """XLA on a CPU takes memory on a 64-byte boundary over, where it would copy any other."""
    memory = np.empty(math.prod(shape) + 16, np.float32)
    return memory[-memory.ctypes.data % 64 // 4 :][: math.prod(shape)].reshape(shape)


def _copy(source: np.ndarray, target: np.ndarray) -> None:
    """In strips that stay in the cache: NumPy copies a large transposed array several times slower at once."""
    source, target = np.atleast_1d(source, target)
    strip = _STRIP if source.strides[-1] > source.itemsize else source.shape[-1] + 1
    for start in range(0, source.shape[-1], strip):
        target[..., start : start + strip] = source[..., start : start + strip]


def filled(module: Module, files: Mapping[Path, tuple[Sequence[Row], StateDict]]) -> Module:
    """The module with the weights of these files. All are checked before memory is taken for any."""
    for path, (table, state) in files.items():
        check_keys(table, state, named_arrays(module), path)
    for path, (table, state) in files.items():
        module = with_arrays(module, our_arrays(table, state, path))
    return module
