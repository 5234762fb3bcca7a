"""Applying a per-frame network to many frames in bounded memory."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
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
    chunks = -(-len(frames) // most)
    padded = jnp.pad(frames, [(0, -len(frames) % chunks)] + [(0, 0)] * (frames.ndim - 1), "edge")
    # Rematerialised, so that a gradient too holds the activations of one chunk only.
    results = jax.lax.map(jax.checkpoint(function, prevent_cse=False), padded.reshape(chunks, -1, *frames.shape[1:]))
    return results.reshape(len(padded), *results.shape[2:])[: len(frames)]
