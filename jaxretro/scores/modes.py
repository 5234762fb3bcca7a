"""Fields as real amplitudes of waves, so that a pointwise score can judge each scale on its own."""

import jax.numpy as jnp
from jax.scipy.fft import dct
from jaxtyping import Array, Bool, Float


def to_modes(
    fields: Float[Array, "*leading channel"], periodic: Bool[Array, " axis"]
) -> Float[Array, "*leading channel"]:
    """An orthonormal transform of the space axes, which come last before the channels.

    A periodic axis takes Hartley's waves, cos + sin. Any other takes cosines, in which a difference between its two
    ends is no jump, and so does not leak into every small scale.
    """
    for index, axis in enumerate(range(fields.ndim - 1 - len(periodic), fields.ndim - 1)):
        waves = jnp.fft.fft(fields, axis=axis, norm="ortho")
        fields = jnp.where(periodic[index], waves.real - waves.imag, dct(fields, axis=axis, norm="ortho"))
    return fields
