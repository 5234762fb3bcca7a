"""A stage: SwinV2 blocks of one width, with the noise of Algorithm 5."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from jaxretro.backbones.poseidon.config import PoseidonConfig
from jaxretro.backbones.poseidon.gelu import gelu
from jaxretro.backbones.poseidon.norm import Affine, LeadTime, TimeNorm
from jaxretro.backbones.poseidon.windows import SwinWindows
from jaxretro.core.tuning import Tunable
from jaxretro.layers.attention import attend_with_bias
from jaxretro.layers.fusion import Narrow, Operand, fuse
from jaxretro.layers.linear import Linear, side_by_side
from jaxretro.layers.modulation import Modulation
from jaxretro.layers.norms import standardise
from jaxretro.layers.precision import takes_kernels
from jaxretro.layers.rows import row_sum
from jaxretro.layers.stack import keeps_operands, scan_blocks, stack

Tokens = Float[Array, "batch token width"]
#: The residual stream; and between unrolled blocks, its copy in bfloat16.
Stream = tuple[Tokens, Tokens | None]

_POSITION_WIDTH = 512


class BlockTables(NamedTuple):
    """What does not depend on the state. In a stage, each has a leading block axis."""

    position_bias: Array
    temperature: Array
    attention_norm: Affine
    mlp_norm: Affine


class Conditioning(NamedTuple):
    """What else differs between a stage's blocks.

    `replaces` is 1 where Algorithm 5's pre-norm applies. `qkv`, if given, stands in for a block's three layers.
    """

    shifted: Array
    modulation: Array | None
    replaces: Array
    keep: Array
    qkv: Linear | None = None


class Block(Tunable):
    def __init__(self, config: PoseidonConfig, level: int, rngs: nnx.Rngs) -> None:
        width, hidden = config.width_at(level), int(config.mlp_ratio * config.width_at(level))
        self.heads, self.epsilon, self.precision = config.heads[level], config.epsilon, "float32"
        self.windows = SwinWindows(config.sides_at(level), config.window)
        self.query = Linear(width, width, rngs, bias=config.qkv_bias)
        self.key = Linear(width, width, rngs, bias=False)
        self.value = Linear(width, width, rngs, bias=config.qkv_bias)
        self.output = Linear(width, width, rngs)
        self.log_temperature = nnx.Param(jnp.full(self.heads, math.log(10), jnp.float32))
        self.position_hidden = Linear(2, _POSITION_WIDTH, rngs, sensitive=True)
        self.position_output = Linear(_POSITION_WIDTH, self.heads, rngs, bias=False, sensitive=True)
        self.attention_norm = TimeNorm(width, config.conditioned)
        self.expand = Linear(width, hidden, rngs)
        self.contract = Linear(hidden, width, rngs)
        self.mlp_norm = TimeNorm(width, config.conditioned)

    def tables(self, lead_time: LeadTime) -> BlockTables:
        by_offset = self.position_output(jax.nn.relu(self.position_hidden(jnp.asarray(self.windows.offsets()))))
        return BlockTables(
            self.windows.by_pair(16 * jax.nn.sigmoid(by_offset)),
            jnp.exp(jnp.minimum(self.log_temperature[...], math.log(100))),
            self.attention_norm.at(lead_time),
            self.mlp_norm.at(lead_time),
        )

    def __call__(self, stream: Stream, tables: BlockTables, conditioning: Conditioning) -> Stream:
        (x, copy), (attention_gate, mlp_gate) = stream, conditioning.keep[:, :, None, None]
        y = x if copy is None else copy
        fused = partial(fuse, as_kernel=takes_kernels(self.precision))
        if conditioning.modulation is not None:
            scale, shift, gate = conditioning.modulation[:, :, None]
            x, y = fused(_modulate, x, 1 - conditioning.replaces, conditioning.replaces + scale, shift)
            mlp_gate = mlp_gate * (1 + gate)
        add = partial(fused, partial(_add_normalised, self.epsilon))
        x, y = add(
            x,
            self._attend(y, tables, conditioning.shifted, conditioning.qkv),
            tables.attention_norm.gated(attention_gate),
        )
        hidden = fused(gelu, self.expand.operand(y), sums_rows=False)
        x, y = add(x, self.contract.operand(hidden), tables.mlp_norm.gated(mlp_gate))
        return x, None if copy is None else y

    def _attend(self, x: Tokens, tables: BlockTables, shifted: Int[Array, ""], qkv: Linear | None = None) -> Operand:
        x = self.windows.gather(x, shifted)
        heads = fuse(
            _prepare_heads,
            [layer.operand(x, 1, self.heads, -1) for layer in (self.query, self.key, self.value)]
            if qkv is None
            else qkv.operand(x, 3, self.heads, -1, in_parts=True),
            tables.temperature[:, None],
            as_kernel=takes_kernels(self.precision),
            along=-4,
            parts=-3,
        )
        # Each window's heads count as further heads, since their masks differ.
        query, key, value = (rearrange(y, "b (t n) 1 h w -> b t (n h) w", t=self.windows.size**2) for y in heads)
        bias = rearrange(tables.position_bias[None] + self.windows.mask(shifted)[:, None], "n h t s -> (n h) t s")
        mixed = attend_with_bias(query, key, value, bias, self.precision).reshape(x.shape)
        return self.output.operand(self.windows.scatter(mixed, shifted))


class Stage(nnx.Module):
    def __init__(self, config: PoseidonConfig, level: int, in_decoder: bool, rngs: nnx.Rngs) -> None:
        self.depth, self.in_decoder, self.noise_form = config.depths[level], in_decoder, config.noise_form
        self.blocks = stack(partial(Block, config, level), self.depth, rngs)
        self.noise = Modulation(config.width_at(level), blocks=self.depth, in_decoder=in_decoder)

    def tables(self, lead_time: LeadTime) -> BlockTables:
        return jax.vmap(lambda block: block.tables(lead_time))(self.blocks)

    def __call__(
        self,
        x: Tokens,
        tables: BlockTables,
        embedding: Float[Array, "batch embedding"] | None,
        keep: Float[Array, "block 2 #batch"],
    ) -> Tokens:
        """`keep` holds drop path's factor for each branch."""
        order, blocks, unrolled = np.arange(self.depth), self.blocks, keeps_operands(self.blocks)
        conditioning = Conditioning(
            shifted=jnp.asarray((order[::-1] if self.in_decoder else order) % 2),
            modulation=self.noise(embedding) if self.noise.chosen else None,
            replaces=jnp.asarray(np.isin(order, self.noise.chosen) & (self.noise_form == "paper"), jnp.float32),
            keep=keep,
            qkv=side_by_side(blocks.query, blocks.key, blocks.value) if unrolled else None,
        )
        stream, per_block = (x, x.astype(jnp.bfloat16) if unrolled else None), (blocks, tables, conditioning)
        return scan_blocks(lambda x, inputs: inputs[0](x, *inputs[1:]), stream, per_block, blocks)[0]


def _modulate(x: Array, kept: Array, scale: Array, shift: Array) -> tuple[Array, Narrow]:
    return x, Narrow(kept * x + scale * standardise(x) + shift)


def _add_normalised(epsilon: float, x: Array, branch: Array, norm: Affine) -> tuple[Array, Narrow]:
    x = x + standardise(branch, epsilon) * norm.gain + norm.offset
    return x, Narrow(x)


def _prepare_heads(heads: list[Array], temperature: Array) -> tuple[Narrow, ...]:
    return Narrow(_unit(heads[0]) * temperature), Narrow(_unit(heads[1])), Narrow(heads[2])


def _unit(x: Array) -> Array:
    """The floor comes before the root, so that padding's zero keys have a finite gradient."""
    rows = x.reshape(-1, x.shape[-1])
    return (rows * lax.rsqrt(jnp.maximum(row_sum(rows**2), 1e-24))).reshape(x.shape)
