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
from jaxretro.backbones.poseidon.norm import Affine, LeadTime, TimeNorm
from jaxretro.backbones.poseidon.windows import Windows
from jaxretro.layers.attention import attend_with_bias
from jaxretro.layers.linear import Linear
from jaxretro.layers.norms import standardise
from jaxretro.layers.precision import Precise
from jaxretro.layers.stack import scan_blocks, stack
from jaxretro.noise import Modulation

Tokens = Float[Array, "batch token width"]

_POSITION_WIDTH = 512


class BlockTables(NamedTuple):
    """What does not depend on the state. In a stage, each has a leading block axis."""

    position_bias: Array
    temperature: Array
    attention_norm: Affine
    mlp_norm: Affine


class Steering(NamedTuple):
    """What differs between a stage's blocks besides weights. `replaces` is 1 where Algorithm 5's pre-norm applies."""

    shifted: Array
    modulation: Array | None
    replaces: Array
    keep: Array


class Block(Precise):
    def __init__(self, config: PoseidonConfig, level: int, rngs: nnx.Rngs) -> None:
        width, hidden = config.width_at(level), int(config.mlp_ratio * config.width_at(level))
        self.heads, self.epsilon, self.precision = config.heads[level], config.epsilon, "float32"
        self.windows = Windows(config.side_at(level), config.window)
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

    def __call__(self, x: Tokens, tables: BlockTables, steering: Steering) -> Tokens:
        y, (attention_gate, mlp_gate) = x, steering.keep[:, :, None, None]
        if steering.modulation is not None:
            scale, shift, gate = steering.modulation[:, :, None]
            y = (1 - steering.replaces) * x + (steering.replaces + scale) * standardise(x) + shift
            mlp_gate = mlp_gate * (1 + gate)
        x = x + attention_gate * tables.attention_norm.normalise(
            self._attend(y, tables, steering.shifted), self.epsilon
        )
        y = self.contract(jax.nn.gelu(self.expand(x), approximate=False))
        return x + mlp_gate * tables.mlp_norm.normalise(y, self.epsilon)

    def _attend(self, x: Tokens, tables: BlockTables, shifted: Int[Array, ""]) -> Tokens:
        x, sizes = self.windows.gather(x, shifted), {"t": self.windows.size**2, "h": self.heads}
        query, key, value = (
            rearrange(layer(x), "b (n t) (h w) -> b n h t w", **sizes) for layer in (self.query, self.key, self.value)
        )
        query = _unit(query) * tables.temperature[None, None, :, None, None]
        bias = tables.position_bias[None] + self.windows.mask(shifted)[:, None]
        mixed = rearrange(
            attend_with_bias(query, _unit(key), value, bias, self.precision), "b n h t w -> b (n t) (h w)"
        )
        return self.output(self.windows.scatter(mixed, shifted))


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
        order = np.arange(self.depth)
        steering = Steering(
            shifted=jnp.asarray((order[::-1] if self.in_decoder else order) % 2),
            modulation=self.noise(embedding) if self.noise.chosen else None,
            replaces=jnp.asarray(np.isin(order, self.noise.chosen) & (self.noise_form == "paper"), jnp.float32),
            keep=keep,
        )
        return scan_blocks(lambda x, inputs: inputs[0](x, *inputs[1:]), x, (self.blocks, tables, steering))


def _unit(x: Array) -> Array:
    """The floor comes before the root, so that padding's zero keys have a finite gradient."""
    rows = x.reshape(-1, x.shape[-1])
    return (rows * lax.rsqrt(jnp.maximum((rows**2).sum(axis=-1, keepdims=True), 1e-24))).reshape(x.shape)
