"""The ConvNeXt blocks on the U-Net's skip connections."""

from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import lax
from jaxtyping import Array, Float

from jaxretro.backbones.poseidon.blocks import Tokens
from jaxretro.backbones.poseidon.config import PoseidonConfig
from jaxretro.backbones.poseidon.gelu import gelu
from jaxretro.backbones.poseidon.norm import Affine, LeadTime, TimeNorm
from jaxretro.backbones.poseidon.windows import band_selector
from jaxretro.core.tuning import Tunable
from jaxretro.layers.fusion import fuse
from jaxretro.layers.linear import Linear, uniform
from jaxretro.layers.precision import lax_precision, takes_kernels
from jaxretro.layers.stack import scan_blocks, stack

_TAPS = 7

SkipTables = tuple[Array, Affine]


class ConvNext(Tunable):
    def __init__(self, config: PoseidonConfig, level: int, rngs: nnx.Rngs) -> None:
        width = config.width_at(level)
        self.sides, self.epsilon, self.precision = config.sides_at(level), config.epsilon, "float32"
        self.filters = nnx.Param(uniform((width, _TAPS, _TAPS), _TAPS**2, rngs))
        self.filter_bias = nnx.Param(jnp.zeros(width))
        self.norm = TimeNorm(width, config.conditioned)
        self.expand = Linear(width, 4 * width, rngs)
        self.contract = Linear(4 * width, width, rngs)
        self.scale = nnx.Param(jnp.full(width, 1e-6, jnp.float32))

    def tables(self, lead_time: LeadTime) -> SkipTables:
        """Each row of each channel's filter as a banded matrix, so that filtering is one batched product."""
        select = band_selector(self.sides[1], _TAPS // 2)
        bands = jnp.einsum("cab,Yyb->caYy", self.filters[...], select, precision=lax.Precision.HIGHEST)
        return bands, self.norm.at(lead_time)

    def __call__(self, x: Tokens, tables: SkipTables) -> Tokens:
        bands, norm = tables
        y = self._filter(x, bands) + self.filter_bias[...][None, None]
        hidden = self.expand.operand(norm.normalise(y, self.epsilon))
        y = self.contract(fuse(gelu, hidden, as_kernel=takes_kernels(self.precision), sums_rows=False))
        return x + self.scale[...][None, None] * y

    def _filter(self, x: Tokens, bands: Float[Array, "width tap side side"]) -> Tokens:
        grid = rearrange(x, "b (x y) c -> c b x y", x=self.sides[0])
        padded = jnp.pad(grid, [(0, 0), (0, 0), (_TAPS // 2, _TAPS // 2), (0, 0)])
        rows = jnp.stack([padded[:, :, tap : tap + self.sides[0]] for tap in range(_TAPS)], axis=3)
        filtered = jnp.einsum("cbxaY,caYy->cbxy", rows, bands, precision=lax_precision(self.precision))
        return rearrange(filtered, "c b x y -> b (x y) c")


class Skip(nnx.Module):
    def __init__(self, config: PoseidonConfig, level: int, rngs: nnx.Rngs) -> None:
        count = config.skips[level]
        self.blocks = stack(partial(ConvNext, config, level), count, rngs) if count else None

    def tables(self, lead_time: LeadTime) -> SkipTables | None:
        return None if self.blocks is None else jax.vmap(lambda block: block.tables(lead_time))(self.blocks)

    def __call__(self, x: Tokens, tables: SkipTables | None) -> Tokens:
        if self.blocks is None:
            return x
        return scan_blocks(lambda x, inputs: inputs[0](x, inputs[1]), x, (self.blocks, tables), self.blocks)
