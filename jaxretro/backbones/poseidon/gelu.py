"""The exact GELU, for `fuse`."""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from jaxretro.layers.fusion import Narrow
from jaxretro.layers.rows import in_kernel

# Abramowitz and Stegun's 7.1.26, within 1.5e-7 of the error function, which Pallas lacks on a GPU.
_RATE = 0.3275911
_COEFFICIENTS = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def gelu(x: Array) -> Narrow:
    return Narrow(x * _normal_cdf(x) if in_kernel() else jax.nn.gelu(x, approximate=False))


@jax.custom_jvp
def _normal_cdf(x: Array) -> Array:
    t, tail = 1 / (1 + _RATE / math.sqrt(2) * jnp.abs(x)), jnp.zeros_like(x)
    for coefficient in _COEFFICIENTS:
        tail = (tail + coefficient / 2) * t
    tail = tail * jnp.exp(-0.5 * x * x)
    return jnp.where(x < 0, tail, 1 - tail)


_normal_cdf.defjvps(lambda tangent, _, x: tangent * (jnp.exp(-0.5 * x * x) * (1 / math.sqrt(2 * math.pi))))
