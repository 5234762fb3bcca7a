"""Applying a per-frame network to many frames in bounded memory."""

import math
from collections.abc import Callable

import jax
from jaxtyping import Array, Shaped

from jaxretro.layers.precision import on_cpu

# Grid points per chunk. A GPU needs many to be busy; a CPU is faster while activations are small.
_CPU_POINTS = 2**16
_GPU_POINTS = 2**21


def map_frames(function: Callable[[Array], Array], frames: Shaped[Array, "frame ..."]) -> Shaped[Array, "frame ..."]:
    """`function(frames)`, in equal chunks, for a function that treats each frame on its own."""
    points = max(math.prod(x.shape[1:-1]) for x in (frames, jax.eval_shape(function, frames)))
    most = max((_CPU_POINTS if on_cpu() else _GPU_POINTS) // points, 1)
    if len(frames) <= most:
        return function(frames)
    size = max(size for size in range(1, most + 1) if len(frames) % size == 0)
    results = jax.lax.map(function, frames.reshape(-1, size, *frames.shape[1:]))
    return results.reshape(len(frames), *results.shape[2:])
