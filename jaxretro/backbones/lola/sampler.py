"""Diffusion's noise levels, and the weights of the Adams-Bashforth sampler."""

from typing import Any

import numpy as np
from jaxtyping import Float

from jaxretro.core.noise import DiffusionConfig


def noise_level(config: DiffusionConfig, time: Any, xp: Any = np) -> Any:
    """From `sigma_min` at time 0 to `sigma_max` at time 1. `xp` is NumPy or `jax.numpy`."""
    low, high = config.sigma_min, config.sigma_max
    if config.schedule == "log_linear":
        return low ** (1 - time) * high**time
    # The logit as a ratio of two sums: 1 - p would lose its digits near time 1.
    odds = ((1 - time) * low / (1 + low) + time * high / (1 + high)) / ((1 - time) / (1 + low) + time / (1 + high))
    return xp.exp(config.scale * xp.log(odds) + config.shift)


def sampler_tables(config: DiffusionConfig) -> tuple[Float[np.ndarray, " step"], Float[np.ndarray, "step order"]]:
    """Each step's noise level, and its weights for the latest slopes, the newest first.

    A step integrates the polynomial through those slopes up to the next level. Float32 could not solve for that.
    """
    levels = noise_level(config, np.linspace(1, 0, config.steps + 1))
    weights = np.zeros((config.steps, config.order))
    for step in range(config.steps):
        nodes = (levels[step::-1][: config.order] - levels[step]) / (stride := levels[step + 1] - levels[step])
        powers = np.arange(len(nodes))
        weights[step, powers] = stride * np.linalg.solve(nodes ** powers[:, None], 1 / (powers + 1))
    return levels[:-1].astype(np.float32), weights.astype(np.float32)
