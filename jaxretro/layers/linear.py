"""Dense layers and convolutions, with PyTorch's default initialisation. They give float32."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxretro._util.devices import on_cpu
from jaxretro.core.tuning import Precision
from jaxretro.layers import winograd
from jaxretro.layers.fusion import Operand
from jaxretro.layers.precision import Matmul, bfloat16_matmul, lax_precision

#: Marks the results of products: what a rematerialised block keeps for its backward pass.
MATMUL = "product"
# From these widths up, a CPU computes a convolution faster as its patches times a matrix, or by Winograd's method.
_CPU_PATCH_CHANNELS = 512
_CPU_WINOGRAD_CHANNELS = 128


def multiply(
    x: Float[Array, "*batch inputs"], kernel: Float[Array, "inputs outputs"], precision: Precision, sensitive: bool
) -> Float[Array, "*batch outputs"]:
    """The result is bfloat16 where the product is."""
    rows = x.reshape(-1, x.shape[-1])
    if precision == "mixed" and not sensitive:
        y = bfloat16_matmul(rows.astype(jnp.bfloat16), kernel)
    else:
        y = jnp.matmul(rows, kernel, precision=lax_precision(precision))
    return y.reshape(*x.shape[:-1], -1)


def gather(shard: Array, axis: int) -> Array:
    """From all devices of the `shard_map` around us."""
    return lax.all_gather(shard, jax.sharding.get_abstract_mesh().axis_names, axis=axis % shard.ndim, tiled=True)


def uniform(shape: tuple[int, ...], fan_in: int, rngs: nnx.Rngs) -> Array:
    """PyTorch's default initial weights."""
    return rngs.params.uniform(shape, jnp.float32, -1 / math.sqrt(fan_in), 1 / math.sqrt(fan_in))


class Linear(Matmul):
    #: Within a step with FSDP, the axis of the kernel that the mesh shares, counted from the end.
    sharded_axis: int | None = None

    def __init__(
        self,
        inputs: int,
        outputs: int,
        rngs: nnx.Rngs,
        *,
        bias: bool = True,
        sensitive: bool = False,
        scale: float = 1.0,
        bias_scale: float = 1.0,
        taps: tuple[int, ...] = (),
    ) -> None:
        fan_in = inputs * math.prod(taps)
        self.kernel = nnx.Param(scale * uniform((*taps, inputs, outputs), fan_in, rngs))
        self.bias = nnx.Param(bias_scale * uniform((outputs,), fan_in, rngs)) if bias else None
        self.precision = "float32"
        self.sensitive = sensitive

    def __call__(self, x: Float[Array, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        return self.operand(x).total()

    def operand(
        self, x: Float[Array, "*batch inputs"], *shape: int, columns: slice = slice(None), in_parts: bool = False
    ) -> Operand:
        """The result for `fuse`, which adds the bias. Only `columns` are computed, and they take the given `shape`."""
        y = checkpoint_name(self._multiply(x, self.gathered().kernel[..., columns]), MATMUL)
        bias = None if self.bias is None else self.bias[columns].reshape(shape or -1)
        return Operand(y.reshape(*y.shape[:-1], *shape or (-1,)), bias, in_parts)

    def gathered(self) -> "Linear":
        """With its whole kernel. The gradient comes back in shards, summed over the devices."""
        if self.sharded_axis is None:
            return self
        layer = nnx.clone(self)
        layer.kernel, layer.sharded_axis = nnx.Param(gather(self.kernel[...], self.sharded_axis)), None
        return layer

    def _multiply(self, x: Array, kernel: Array) -> Array:
        return multiply(x, kernel.reshape(x.shape[-1], -1), self.precision, self.sensitive)


def side_by_side(*layers: Linear) -> Linear:
    """One layer with the outputs of all, or one stack of such layers."""
    joined = nnx.clone(layers[0])
    kernel = jnp.concatenate([layer.kernel[...] for layer in layers], axis=-1)
    biases = [
        np.zeros(np.delete(layer.kernel.shape, -2), np.float32) if layer.bias is None else layer.bias[...]
        for layer in layers
    ]
    joined.kernel = nnx.Param(kernel.astype(jnp.bfloat16) if joined.is_bfloat16 else kernel)
    joined.bias = nnx.data(nnx.Param(jnp.concatenate(biases, axis=-1)))
    return joined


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

    def _multiply(self, x: Array, kernel: Array) -> Array:
        *taps, inputs, outputs = kernel.shape
        grid, padding = x.shape[1:-1], [(size // 2, size // 2) for size in taps]
        if self.periodic:
            x, padding = jnp.pad(x, [(0, 0), *padding, (0, 0)], "wrap"), [(0, 0)] * len(taps)
        if not on_cpu():
            return self._convolve(x.astype(jnp.bfloat16 if self.is_bfloat16 else jnp.float32), kernel, padding)
        # A CPU's convolutions gain nothing from bfloat16, and are slow where there are more channels than points.
        if inputs >= _CPU_PATCH_CHANNELS and math.prod(grid) < 2 * inputs:
            x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
            shifts = itertools.product(*map(range, taps))
            patches = [x[:, *(slice(i, i + n) for i, n in zip(shift, grid, strict=True))] for shift in shifts]
            return multiply(jnp.concatenate(patches, -1), kernel.reshape(-1, outputs), self.precision, sensitive=True)
        if min(inputs, outputs) >= _CPU_WINOGRAD_CHANNELS and taps[:2] == [3, 3] and grid[0] % winograd.TILE == 0:
            x = jnp.pad(x, [(0, 0), padding[0], *[(0, 0)] * len(taps)])
            return winograd.convolve(
                x, kernel, lambda x, tap: self._convolve(x[None], tap[None], [(0, 0), *padding[1:]])[0]
            )
        return self._convolve(x, kernel, padding)

    def _convolve(self, x: Array, kernel: Array, padding: list[tuple[int, int]]) -> Array:
        space = "XYZ"[: len(padding)]
        return lax.conv_general_dilated(
            x,
            kernel.astype(x.dtype),
            window_strides=(1,) * len(padding),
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
