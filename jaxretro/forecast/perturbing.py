"""Perturbed starts: each member's history gets the scaled difference of two random frames.

White noise would be damped in a step. Such a difference has the flow's own scales, and it keeps the linear constraints
that all frames obey, such as zero divergence.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from jaxretro.core.binding import Binding
from jaxretro.core.spans import Spans
from jaxretro.core.trajectory import Trajectory


def draw_frames(climate: Spans, count: int, key: Key[Array, ""]) -> list[Trajectory]:
    """Unread. The first do not depend on `count`."""
    draws = np.random.default_rng(np.asarray(jax.random.key_data(key))).integers(len(climate), size=count)
    return [climate[draw] for draw in draws]


def draw_perturbations(
    binding: Binding, climate: Spans, members: int, amplitude: float, key: Key[Array, ""]
) -> Float[Array, "member *space channel"]:
    """In the units of `binding.normalise`, and `amplitude` times the climate's standard deviation at each point."""
    frames = []
    for drawn in draw_frames(climate, 2 * members, key):
        frames.append(np.asarray(binding.select(drawn)))
        binding.check_values(frames[-1], drawn.source)
    return _differences(np.concatenate(frames), amplitude, binding)


@partial(jax.jit, static_argnames="binding")
def _differences(frames: np.ndarray, amplitude: float, binding: Binding) -> Float[Array, "member *space channel"]:
    normalised = binding.normalise(jnp.asarray(frames))
    return amplitude / 2**0.5 * (normalised[::2] - normalised[1::2])
