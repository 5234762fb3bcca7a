"""Lola's transformer: it fills in the missing frames of a window."""

import math
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange
from flax import nnx
from jax import lax
from jaxtyping import Array, Bool, Float, Key

from jaxretro.backbones.lola.config import TransformerConfig
from jaxretro.core.tuning import Tunable
from jaxretro.layers.attention import attend
from jaxretro.layers.dropout import Mask
from jaxretro.layers.fusion import Narrow, fuse
from jaxretro.layers.linear import Linear, Mlp
from jaxretro.layers.modulation import HEAD_SCALE, Modulation, apply_heads
from jaxretro.layers.norms import rms_normalise, standardise
from jaxretro.layers.patches import fold, unfold
from jaxretro.layers.positions import grid_coordinates, rotate, rotation_table, sine_encoding, sine_frequencies
from jaxretro.layers.precision import takes_kernels
from jaxretro.layers.stack import scan_blocks, stack

PARTS = 4  # of a block's modulation: scale, shift, gate and skip gate


class Tables(NamedTuple):
    """What depends on the grid and the label but not on the frames, and so is computed once for a rollout."""

    positions: Float[Array, "token width"]
    rotation: Float[Array, "block 2 token head entry"] | None
    modulation: Float[Array, "block part #batch width"]


class Block(Tunable):
    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.precision = "float32"
        self.qkv = Linear(config.width, 3 * config.width, rngs, bias=False)
        self.output = Linear(config.width, config.width, rngs)
        self.expand = Linear(config.width, config.ffn_factor * config.width, rngs)
        self.contract = Linear(config.ffn_factor * config.width, config.width, rngs)

    def __call__(
        self,
        x: Float[Array, "batch token width"],
        skip: Float[Array, "batch token width"],
        modulation: Float[Array, "part #batch width"],
        rotation: Float[Array, "2 token head entry"] | None,
        dropout_keys: Key[Array, " batch"] | None,
    ) -> Float[Array, "batch token width"]:
        scale, shift, gate, skip_gate = modulation[:, :, None]
        fused = partial(fuse, as_kernel=takes_kernels(self.precision))
        x, y = fused(_modulate, x, 1 + scale, shift)
        y = y + self._attend(y, rotation)
        hidden, rate = self.expand.operand(y), self.config.dropout
        y = fused(partial(_activate, rate), hidden, Mask.of(hidden.values.shape, rate, dropout_keys), sums_rows=False)
        # Upstream gates and rescales twice, which comes to one weighted sum.
        outer = lax.rsqrt(1 + skip_gate**2)
        inner = lax.rsqrt(1 + gate**2) * outer
        weights = inner, gate * inner, skip_gate * outer
        return fused(_weighted_sum, (x, self.contract.operand(y), skip), weights, sums_rows=False)

    def _attend(
        self, x: Float[Array, "batch token width"], rotation: Float[Array, "2 token head entry"] | None
    ) -> Float[Array, "batch token width"]:
        width = x.shape[-1] // self.config.heads
        heads = fuse(
            partial(_prepare_heads, self.config.qk_norm),
            self.qkv.operand(x, 3, self.config.heads, width, in_parts=True),
            None if rotation is None else tuple(rotation[:, :, None]),
            # A kernel pads other widths, which would part the halves that rotate together.
            as_kernel=takes_kernels(self.precision) and width.bit_count() == 1,
            along=-5,
            parts=-3,
        )
        query, key, value = (part[:, :, 0] for part in heads)
        return self.output(attend(query, key, value, self.precision).reshape(x.shape))


def _modulate(x: Array, scale: Array, shift: Array) -> tuple[Array, Narrow]:
    return x, Narrow(scale * standardise(x) + shift)


def _prepare_heads(normalise: bool, heads: list[Array], rotation: tuple[Array, Array] | None) -> tuple[Narrow, ...]:
    query, key, value = heads
    if normalise:
        query, key = rms_normalise(query), rms_normalise(key)
    if rotation is not None:
        query, key = rotate(query, *rotation), rotate(key, *rotation)
    return Narrow(query), Narrow(key), Narrow(value)


def _activate(rate: float, x: Array, mask: Mask | None) -> Narrow:
    return Narrow(jax.nn.silu(x) if mask is None else mask.apply(jax.nn.silu(x), rate))


def _weighted_sum(terms: tuple[Array, ...], weights: tuple[Array, ...]) -> Array:
    return reduce(jnp.add, map(jnp.multiply, terms, weights))


class LabelModulation(nnx.Module):
    def __init__(self, config: TransformerConfig, features: int, rngs: nnx.Rngs) -> None:
        def head(rngs: nnx.Rngs) -> Mlp:
            return Mlp(config.embedding, config.embedding, PARTS * config.width, rngs, output_scale=HEAD_SCALE)

        self.embedding = Mlp(features, config.embedding, config.embedding, rngs) if features else None
        self.heads = stack(head, config.blocks, rngs)

    def __call__(
        self, label: Float[Array, "#batch feature"] | None, level: Float[Array, "batch embedding"] | None
    ) -> Float[Array, "block part batch width"]:
        """`level` is diffusion's embedded noise level."""
        embedding = 0 if self.embedding is None or label is None else self.embedding(label)
        return apply_heads(self.heads, jnp.add(embedding, 0 if level is None else level), PARTS)


class ConstantModulation(nnx.Module):
    """Stands in for `LabelModulation` in a model without labels."""

    def __init__(self, config: TransformerConfig, rngs: nnx.Rngs) -> None:
        self.values = nnx.Param(HEAD_SCALE * rngs.params.normal((config.blocks, PARTS, config.width), jnp.float32))

    def __call__(self, label: None, level: None) -> Float[Array, "block part 1 width"]:
        return self.values[...][:, :, None]


class Transformer(nnx.Module):
    def __init__(
        self, config: TransformerConfig, channels: int, label_features: int, denoises: bool, rngs: nnx.Rngs
    ) -> None:
        axes, features, pairs = len(config.patch), channels * math.prod(config.patch), config.width // 2
        self.config = config
        self.embed = Linear(2 * features, config.width, rngs, sensitive=True)
        self.frequencies = nnx.Variable(sine_frequencies(config.width))
        self.embed_positions = Linear(axes * config.width, config.width, rngs, sensitive=True)
        directions = rngs.params.normal((config.blocks, axes, pairs), jnp.float32)
        rates = 100.0 ** -rngs.params.uniform((config.blocks, 1, pairs), jnp.float32)
        rates /= jnp.linalg.norm(directions, axis=1, keepdims=True)
        self.rotary = nnx.Param(rates * directions) if config.rope else None
        self.label: nnx.Module = (
            LabelModulation(config, label_features, rngs)
            if label_features or denoises
            else ConstantModulation(config, rngs)
        )
        self.noise = Modulation(
            config.width, PARTS, hidden=config.embedding, embedding=config.embedding, blocks=config.blocks
        )
        self.blocks = stack(lambda rngs: Block(config, rngs), config.blocks, rngs)
        self.project = Linear(config.width, features, rngs, sensitive=True)

    def tables(
        self,
        window_shape: tuple[int, ...],
        label: Float[Array, "#batch feature"] | None,
        level: Float[Array, "batch embedding"] | None = None,
    ) -> Tables:
        """`window_shape` is `(time, *space)`."""
        coordinates = grid_coordinates(tuple(n // p for n, p in zip(window_shape, self.config.patch, strict=True)))
        positions = self.embed_positions(
            sine_encoding(coordinates, self.frequencies[...]).reshape(len(coordinates), -1)
        )
        rotation = None
        if self.rotary is not None:
            angles = jnp.einsum("ta,bap->btp", coordinates, self.rotary[...], precision=lax.Precision.HIGHEST)
            angles = rearrange(angles, "block token (head pair) -> block token head pair", head=self.config.heads)
            rotation = rotation_table(angles).swapaxes(0, 1)
        return Tables(positions, rotation, self.label(label, level))  # type: ignore[operator]

    def __call__(
        self,
        window: Float[Array, "batch time *space channel"],
        given: Bool[Array, "#batch time"],
        tables: Tables,
        noise_embedding: Float[Array, "batch embedding"] | None = None,
        dropout_keys: Key[Array, "block batch"] | None = None,
    ) -> Float[Array, "batch time *space channel"]:
        """Predicts every frame of the window, in which those that are not `given` are zeros or noisy."""
        mask = jnp.broadcast_to(jnp.expand_dims(given, range(2, window.ndim)), window.shape)
        patches = fold(jnp.concatenate([window, mask], axis=-1), self.config.patch)
        skip = self.embed(patches.reshape(len(window), -1, patches.shape[-1]))

        def apply(x: Array, inputs: tuple[Block, Array, Array | None, Array | None]) -> Array:
            block, modulation, rotation, keys = inputs
            return block(x, skip, modulation, rotation, keys)

        modulation = tables.modulation + self.noise(noise_embedding)
        per_block = self.blocks, modulation, tables.rotation, dropout_keys
        x = scan_blocks(apply, skip + tables.positions[None], per_block, self.blocks)
        return unfold(self.project(x).reshape(*patches.shape[:-1], -1), self.config.patch)
