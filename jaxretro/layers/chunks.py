"""Applying a function to many rows in bounded memory."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Shaped

from jaxretro._util.devices import on_cpu
from jaxretro.core.tuning import Limits

# Grid points per chunk. A GPU needs many to be busy; a CPU is faster while activations are small.
_CPU_POINTS = 2**16
_GPU_POINTS = 2**21


def map_frames(
    function: Callable[..., Array], frames: Shaped[Array, "frame ..."], limits: Limits
) -> Shaped[Array, "frame ..."]:
    """`function(frames)` for a network that treats each frame on its own."""
    points = max(math.prod(x.shape[1:-1]) for x in (frames, jax.eval_shape(function, frames)))
    return map_chunks(function, frames, most=limits.frame_chunk or default_frame_chunk(points))


def default_frame_chunk(points: int) -> int:
    return max((_CPU_POINTS if on_cpu() else _GPU_POINTS) // points, 1)


def map_chunks(
    function: Callable[..., Array], *arrays: Shaped[Array, "row ..."], most: int
) -> Shaped[Array, "row ..."]:
    """`function(*arrays)`, in equal chunks of at most `most` rows, for a function that treats each row on its own."""
    rows = len(arrays[0])
    fewest = -(-rows // max(most, 1))
    if fewest == 1:
        return function(*arrays)
    # A few more chunks cost less than padding, which copies.
    chunks = next((count for count in range(fewest, 2 * fewest) if rows % count == 0), fewest)

    def split(array: Array) -> Array:
        padded = jnp.pad(array, [(0, -rows % chunks)] + [(0, 0)] * (array.ndim - 1), "edge")
        return padded.reshape(chunks, -1, *array.shape[1:])

    # Rematerialised, so that a gradient too holds the activations of one chunk only.
    apply = jax.checkpoint(lambda chunk: function(*chunk), prevent_cse=False)
    results = jax.lax.map(apply, [split(array) for array in arrays])
    return results.reshape(-1, *results.shape[2:])[:rows]
