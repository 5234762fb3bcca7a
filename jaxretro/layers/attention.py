"""Softmax attention, by cuDNN's fused kernel where that applies."""

import math

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxretro.layers.linear import PRODUCT
from jaxretro.layers.precision import Precision, lax_precision


def attend(
    query: Float[Array, "batch token head width"],
    key: Float[Array, "batch source head width"],
    value: Float[Array, "batch source head width"],
    precision: Precision,
) -> Float[Array, "batch token head width"]:
    width = query.shape[-1]
    if precision == "mixed" and width % 8 == 0 and width <= 128 and has_cudnn_attention():
        query, key, value = (x.astype(jnp.bfloat16) for x in (query, key, value))
        mixed = jax.nn.dot_product_attention(query, key, value, implementation="cudnn")
    else:
        query, key, value = (x.swapaxes(1, 2) for x in (query / math.sqrt(width), key, value))
        logits = jnp.einsum("bhtw,bhsw->bhts", query, key, precision=lax_precision(precision))
        weights = jax.nn.softmax(logits)
        mixed = jnp.einsum("bhts,bhsw->bhtw", weights, value, precision=lax_precision(precision)).swapaxes(1, 2)
    return checkpoint_name(mixed, PRODUCT).astype(jnp.float32)


def has_cudnn_attention() -> bool:
    """The kernel needs an NVIDIA GPU of the Ampere generation or later."""
    device = jax.local_devices()[0]
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8
