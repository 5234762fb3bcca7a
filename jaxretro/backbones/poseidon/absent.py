"""The channels that a network takes and the data lacks."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxretro.backbones.poseidon.config import Absent


def uniform_values(absent: Sequence[Absent], shape: Sequence[int]) -> Float[Array, "... absent"]:
    return jnp.broadcast_to(jnp.array([each.value for each in absent], jnp.float32), (*shape, len(absent)))


def inserted(absent: Sequence[Absent], inputs: Float[Array, "... channel"], values: Array | None = None) -> Array:
    """The network's inputs."""
    if not absent:
        return inputs
    values = uniform_values(absent, inputs.shape[:-1]) if values is None else values
    places = [each.place for each in absent]
    others = [place for place in range(inputs.shape[-1] + len(absent)) if place not in places]
    return jnp.concatenate([inputs, values], axis=-1)[..., np.argsort(others + places)]


def removed(absent: Sequence[Absent], outputs: Float[Array, "... output"]) -> Array:
    return jnp.delete(outputs, np.array([each.place for each in absent]), axis=-1) if absent else outputs


def following_values(absent: Sequence[Absent], outputs: Float[Array, "... output"]) -> Float[Array, "... absent"]:
    given = outputs[..., np.array([each.place for each in absent])]
    held = np.array([each.held for each in absent], ndmin=outputs.ndim)
    return jnp.where(held, uniform_values(absent, outputs.shape[:-1]), given)
