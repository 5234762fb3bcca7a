"""Key tables, and the engine that runs one in either direction."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from einops import rearrange

from jaxretro.errors import InputError, by, listing
from jaxretro.weights import Arrays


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
    blocks: range | None = None

    @property
    def keys(self) -> list[str]:
        return [self.source] if self.blocks is None else [self.source.format(block) for block in self.blocks]

    def forward(self, tensor: Any) -> Any:
        return rearrange(tensor, self.layout, **self.sizes)

    def backward(self, array: Any) -> list[Any]:
        layout = " -> ".join(reversed(self.layout.split(" -> ")))
        return [rearrange(part, layout, **self.sizes) for part in ([array] if self.blocks is None else array)]


def layer(
    source: str, target: str, layout: str = "o i -> i o", *, blocks: range | None = None, **sizes: int
) -> Iterator[Row]:
    """The weight and bias of a linear layer or a convolution."""
    yield Row(f"{source}.weight", f"{target}.kernel", layout, sizes, blocks)
    yield Row(f"{source}.bias", f"{target}.bias", blocks=blocks)


def to_torch(table: Sequence[Row], arrays: Arrays) -> dict[str, Any]:
    """Our arrays, or their gradients, under PyTorch's keys and in its layouts."""
    return {
        key: tensor for row in table for key, tensor in zip(row.keys, row.backward(arrays[row.target]), strict=True)
    }


def check_keys(table: Sequence[Row], state: Mapping[str, np.ndarray], shapes: Arrays, source: object) -> None:
    """Stops on a key that is unknown, missing or of the wrong shape. `shapes` are those of our arrays."""
    wanted = jax.eval_shape(lambda arrays: to_torch(table, arrays), shapes)
    problems = {
        "unknown keys": [key for key in state if key not in wanted],
        "missing keys": [key for key in wanted if key not in state],
        "wrong shapes": [
            f"{key} is {by(state[key].shape)} but should be {by(tensor.shape)}"
            for key, tensor in wanted.items()
            if key in state and state[key].shape != tensor.shape
        ],
    }
    if found := [f"{kind}: {listing(keys, 4)}" for kind, keys in problems.items() if keys]:
        raise InputError(f"{source} does not fit its config; {'; '.join(found)}")


def from_torch(table: Sequence[Row], state: Mapping[str, np.ndarray], source: object) -> Arrays:
    """Our arrays, from a state dict that has passed `check_keys`."""
    arrays = {}
    for row in table:
        if broken := [key for key in row.keys if not np.isfinite(state[key]).all()]:
            raise InputError(f"{source}: {listing(broken)} has non-finite values")
        tensors = [row.forward(state[key]) for key in row.keys]
        array = tensors[0] if row.blocks is None else np.stack(tensors)
        # XLA would share a contiguous array's memory, which is the mapped file's; it copies the others as it reorders.
        arrays[row.target] = jax.device_put(array.copy() if array.flags.c_contiguous else array).block_until_ready()
    return arrays
