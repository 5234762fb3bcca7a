"""The layer norm whose gain and offset are linear in the lead time."""

from typing import NamedTuple

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxretro.layers.norms import standardise

LeadTime = Float[Array, " #batch"]


class Affine(NamedTuple):
    """A norm at given lead times. Both are `(#batch, width)`, after a block axis in a stack."""

    gain: Array
    offset: Array

    def normalise(self, x: Float[Array, "batch token width"], eps: float = 1e-5) -> Float[Array, "batch token width"]:
        return standardise(x, eps) * self.gain[:, None] + self.offset[:, None]

    def gated(self, gate: Float[Array, "#batch 1 #width"]) -> "Affine":
        """With an axis for the tokens."""
        return Affine(gate * self.gain[:, None], gate * self.offset[:, None])


class TimeNorm(nnx.Module):
    def __init__(self, width: int, conditioned: bool) -> None:
        self.scale = nnx.Param(jnp.ones(width))
        self.bias = nnx.Param(jnp.zeros(width))
        self.scale_slope = nnx.Param(jnp.zeros(width)) if conditioned else None
        self.bias_slope = nnx.Param(jnp.zeros(width)) if conditioned else None

    def at(self, lead_time: LeadTime) -> Affine:
        gain, offset = self.scale[...][None], self.bias[...][None]
        if self.scale_slope is None or self.bias_slope is None:
            return Affine(gain, offset)
        return Affine(
            gain + jnp.outer(lead_time, self.scale_slope[...]), offset + jnp.outer(lead_time, self.bias_slope[...])
        )
