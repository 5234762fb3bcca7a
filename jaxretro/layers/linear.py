"""Dense layers and convolutions, with PyTorch's default initialisation. They take and give float32."""

import itertools
import math

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxretro.layers.precision import Product, bfloat16_matmul, lax_precision, on_cpu

#: Marks the results of products: what a rematerialised block keeps for its backward pass.
PRODUCT = "product"
# From this width up, a CPU computes a convolution faster as its patches times a matrix.
_CPU_PATCH_CHANNELS = 512


class Linear(Product):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        rngs: nnx.Rngs,
        *,
        bias: bool = True,
        sensitive: bool = False,
        scale: float = 1.0,
        taps: tuple[int, ...] = (),
    ) -> None:
        bound = 1 / math.sqrt(inputs * math.prod(taps))
        self.kernel = nnx.Param(scale * rngs.params.uniform((*taps, inputs, outputs), jnp.float32, -bound, bound))
        self.bias = nnx.Param(rngs.params.uniform((outputs,), jnp.float32, -bound, bound)) if bias else None
        self.precision = "float32"
        self.sensitive = sensitive

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        y = checkpoint_name(self._multiply(x), PRODUCT).astype(jnp.float32)
        return y if self.bias is None else y + jnp.broadcast_to(self.bias[...], y.shape)

    def _multiply(self, x: Array) -> Array:
        rows = x.reshape(-1, x.shape[-1])
        kernel = self.kernel[...].reshape(x.shape[-1], -1)
        if self.is_bfloat16:
            y = bfloat16_matmul(rows.astype(jnp.bfloat16), kernel)
        else:
            y = jnp.matmul(rows, kernel, precision=lax_precision(self.precision))
        return y.reshape(*x.shape[:-1], -1)


class Conv(Linear):
    """A cross-correlation over `(batch, *space, channel)` that keeps the grid, padded with zeros or wrapped."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        taps: tuple[int, ...],
        rngs: nnx.Rngs,
        *,
        periodic: bool = False,
        sensitive: bool = False,
        scale: float = 1.0,
    ) -> None:
        super().__init__(inputs, outputs, rngs, sensitive=sensitive, scale=scale, taps=taps)
        self.periodic = periodic

    def _multiply(self, x: Array) -> Array:
        *taps, inputs, _ = self.kernel.shape
        grid = x.shape[1:-1]
        padding = [(size // 2, size // 2) for size in taps]
        x = x.astype(jnp.bfloat16 if self.is_bfloat16 else jnp.float32)
        if self.periodic:
            x, padding = jnp.pad(x, [(0, 0), *padding, (0, 0)], "wrap"), [(0, 0)] * len(taps)
        if on_cpu() and inputs >= _CPU_PATCH_CHANNELS:
            x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
            shifts = itertools.product(*map(range, taps))
            patches = [x[:, *(slice(i, i + n) for i, n in zip(shift, grid, strict=True))] for shift in shifts]
            return super()._multiply(jnp.concatenate(patches, axis=-1))
        space = "XYZ"[: len(taps)]
        return lax.conv_general_dilated(
            x,
            self.kernel[...].astype(x.dtype),
            window_strides=(1,) * len(taps),
            padding=padding,
            dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
            precision=lax_precision(self.precision),
        )


class Mlp(nnx.Module):
    """Linear, SiLU, Linear, for conditioning vectors. It costs little, so it stays in float32."""

    def __init__(self, inputs: int, hidden: int, outputs: int, rngs: nnx.Rngs, *, output_scale: float = 1.0) -> None:
        self.hidden = Linear(inputs, hidden, rngs, sensitive=True)
        self.output = Linear(hidden, outputs, rngs, sensitive=True, scale=output_scale)

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return self.output(jax.nn.silu(self.hidden(x)))
