"""Matmuls in each precision, and where the GPU's kernels apply."""

import os
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxretro._util.devices import ABSENT, default_device, on_cpu
from jaxretro._util.settings import parse
from jaxretro.core.tuning import Precision, Tunable

Module = TypeVar("Module", bound=nnx.Module)

_CPU_ROWS_WORTH_A_COPY = 1024
_SWITCH = "JAXRETRO_KERNELS"


def takes_kernels(precision: Precision) -> bool:
    """Whether cuDNN's attention and our fused steps apply. They need an NVIDIA GPU, Ampere or later."""
    return precision == "mixed" and _has_recent_gpu() and parse(bool, os.environ.get(_SWITCH) or True, _SWITCH)


def _has_recent_gpu() -> bool:
    if ABSENT.value:
        return True
    device = default_device()
    return "cuda" in device.client.platform_version and float(device.compute_capability) >= 8


def lax_precision(precision: Precision) -> lax.Precision | None:
    return lax.Precision.HIGHEST if precision == "highest" else None


class Matmul(Tunable):
    """A layer that multiplies its input by a kernel."""

    kernel: nnx.Param
    #: Whether the layer stays in float32 under mixed precision.
    sensitive: bool

    @property
    def is_bfloat16(self) -> bool:
        return self.precision == "mixed" and not self.sensitive


def cast_kernels(module: Module) -> Module:
    """A copy with kernels in the type that their products take, so that a loop does not cast them at every turn."""
    if on_cpu():
        return module  # there, XLA widens whatever a loop carries back to float32
    module = nnx.clone(module)
    for _, layer in nnx.iter_modules(module):
        if isinstance(layer, Matmul) and layer.is_bfloat16:
            layer.kernel = nnx.Param(layer.kernel[...].astype(jnp.bfloat16))
    return module


@jax.custom_vjp
def bfloat16_matmul(x: Float[Array, "row inner"], kernel: Float[Array, "inner column"]) -> Float[Array, "row column"]:
    """A product whose gradient is taken in bfloat16 too; plain autodiff would go back to float32."""
    return _dot(x, kernel, jnp.bfloat16)


def _forward(x: Array, kernel: Array) -> tuple[Array, tuple[Array, Array]]:
    return _dot(x, kernel, jnp.bfloat16), (x, kernel)


def _backward(saved: tuple[Array, Array], cotangent: Array) -> tuple[Array, Array]:
    x, kernel = saved
    transposed = _transposed_copy if on_cpu() and len(x) >= _CPU_ROWS_WORTH_A_COPY else jnp.transpose
    return _dot(cotangent, transposed(kernel), x.dtype), _dot(transposed(x), cotangent, kernel.dtype)


def _transposed_copy(matrix: Array) -> Array:
    """A CPU widens transposed operands to float32. Only a flat copy is not folded back into the product."""
    return lax.optimization_barrier(matrix.astype(jnp.bfloat16).T.ravel()).reshape(matrix.shape[::-1])


bfloat16_matmul.defvjp(_forward, _backward)


def _dot(left: Array, right: Array, dtype: jax.typing.DTypeLike) -> Array:
    return jnp.matmul(
        left.astype(jnp.bfloat16),
        right.astype(jnp.bfloat16),
        # On a CPU only a float32 result reaches the fast bfloat16 kernel.
        preferred_element_type=jnp.float32 if on_cpu() else dtype,
    ).astype(dtype)
