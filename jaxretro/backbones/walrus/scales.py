"""Walrus's asymmetric normalisation: inputs by their own size, outputs by the size of a step's change."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxretro.backbones.walrus.config import WalrusConfig
from jaxretro.binding import Binding

Frames = Float[Array, "batch member frame *space channel"]


class Scales(NamedTuple):
    """Both broadcast against frames."""

    inputs: Array
    outputs: Array


def read_scales(config: WalrusConfig, binding: Binding, history: Frames) -> Scales:
    """`history` has passed through the binding, which holds a dataset's scales."""
    if config.normalisation == "dataset":
        size, change = jnp.ones([1] * history.ndim), jnp.asarray(binding.delta_moments(history.ndim)[1])
    else:
        size = root_mean_square(history, config.epsilon)
        single = history.shape[2] == 1
        change = jnp.ones_like(size) if single else root_mean_square(jnp.diff(history, axis=2), config.epsilon)
    return Scales(size, change if config.output == "increment" else size)


def root_mean_square(frames: Frames, epsilon: float) -> Array:
    """Over frames and space, and at least `epsilon`."""
    return jnp.sqrt(jnp.maximum((frames**2).mean(axis=range(2, frames.ndim - 1), keepdims=True), epsilon**2))
