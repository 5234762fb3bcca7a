"""The whole network, from normalised frames to normalised predictions."""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jaxtyping import Array, Float, Int, Key

from jaxretro.backbones.walrus import geometry
from jaxretro.backbones.walrus.blocks import Block, Conditioning, KeptTokens, Tokens
from jaxretro.backbones.walrus.config import WalrusConfig
from jaxretro.backbones.walrus.ends import Decoder, Encoder, EncoderDecoder
from jaxretro.backbones.walrus.layout import Layout
from jaxretro.core.members import member_keys
from jaxretro.core.tuning import Tunable
from jaxretro.layers.chunks import map_frames
from jaxretro.layers.modulation import Modulation
from jaxretro.layers.positions import rotation_table
from jaxretro.layers.stack import keeps_operands, rematerialised, scan_blocks, stack


class Tables(NamedTuple):
    """What depends on the layout but not on the frames, and so is computed once for a rollout."""

    layout: Layout
    encoder: Encoder
    decoder: Decoder
    rotation: Float[Array, "block 2 *tokens entry"]


class Network(Tunable):
    def __init__(self, config: WalrusConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.precision = "float32"
        self.input_gain = nnx.Param(jnp.ones(1))
        self.ends = nnx.Dict({f"in_{axes}d": EncoderDecoder(config, rngs) for axes in config.dimensions})
        shape = config.positions
        self.positions = nnx.Param(0.005 * rngs.params.normal((*shape, config.width))) if shape else None
        frequencies = math.pi * jnp.linspace(1, 128, config.width // config.heads // 8)
        repeats = (config.blocks * (3 if config.rotary == "learned_per_axis" else 1), 1)
        self.frequencies = (nnx.Variable if config.rotary == "fixed" else nnx.Param)(jnp.tile(frequencies, repeats))
        # The last block computes fewer frames, so it is outside the scan; slicing it off a stack would copy the rest.
        self.blocks = stack(partial(Block, config), config.blocks - 1, rngs) if config.blocks > 1 else None
        self.last_block = stack(partial(Block, config), 1, rngs)
        self.time_noise = Modulation(config.width, blocks=config.blocks)
        self.space_noise = Modulation(config.width, blocks=config.blocks)

    def tables(self, layout: Layout) -> Tables:
        ends = self.ends[f"in_{layout.dimension}d"]
        return Tables(layout, ends.encoder(layout, self.input_gain[...]), ends.decoder(layout), self._rotation(layout))

    def embed(
        self, tables: Tables, fields: Float[Array, "batch member frame *space channel"], rolls: Int[Array, "batch _"]
    ) -> Tokens:
        layout, frames = tables.layout, fields.reshape(len(fields), -1, *tables.layout.lengths, fields.shape[-1])
        padded = jax.vmap(geometry.pad, (0, None, 0))(frames, layout.axes, rolls)
        encode = partial(tables.encoder.apply, axes=layout.axes, precision=self.precision)
        tokens = map_frames(encode, padded.reshape(-1, *padded.shape[2:]), self.limits)
        if self.positions is not None:
            tokens = tokens + self.positions[...].squeeze(layout.missing_slots)[None]
        return tokens.reshape(*fields.shape[:3], -1, self.config.width)

    def process(
        self,
        tables: Tables,
        tokens: Tokens,
        embedding: Float[Array, "batch member _ embedding"] | None,
        rolls: Int[Array, "batch block _"] | None,
        drop_keys: Key[Array, " batch"] | None,
        first: int,
    ) -> KeptTokens:
        """Runs the blocks, and gives the frames from `first` on."""
        time_keep, space_keep = self._draw_paths(drop_keys, *tokens.shape[1:3])
        per_block = (
            _conditioning(self.time_noise, embedding, time_keep),
            _conditioning(self.space_noise, embedding, space_keep),
            _roll_rotation(tables, rolls),
        )
        if self.blocks is not None:
            leading = jax.tree.map(lambda array: array[:-1], per_block)
            tokens = scan_blocks(lambda x, inputs: inputs[0](x, *inputs[1]), tokens, (self.blocks, leading), self)
        last, inputs = jax.tree.map(lambda array: array[-1], (self.last_block, per_block))
        if keeps_operands(self):
            return last(tokens, *inputs, first)
        return rematerialised(lambda x, block, inputs: block(x, *inputs, first), self.limits)(tokens, last, inputs)

    def debed(
        self, tables: Tables, tokens: Tokens, rolls: Int[Array, "batch _"]
    ) -> Float[Array, "batch member frame *space channel"]:
        layout = tables.layout
        decode = partial(tables.decoder.apply, axes=layout.axes, precision=self.precision)
        padded = map_frames(decode, tokens.reshape(-1, *layout.tokens, self.config.width), self.limits)
        padded = padded.reshape(len(tokens), -1, *padded.shape[1:])
        fields = jax.vmap(geometry.crop, (0, None, 0))(padded, layout.axes, rolls)
        return fields.reshape(*tokens.shape[:3], *layout.grid, -1)

    def _rotation(self, layout: Layout) -> Float[Array, "block 2 *tokens entry"]:
        """Each of the three slots turns its own pairs of a head, and the remaining pairs stay."""
        blocks, (rows, count) = self.config.blocks, self.frequencies.shape
        frequencies = jnp.broadcast_to(self.frequencies[...].reshape(blocks, rows // blocks, count), (blocks, 3, count))
        # Along a missing axis queries and keys turn alike, which changes no score.
        lines = (np.linspace(-1, 1, tokens) * (tokens > 1) for tokens in layout.tokens_by_slot)
        positions = np.stack(np.meshgrid(*lines, indexing="ij"), axis=-1).astype(np.float32)
        angles = (frequencies[:, None] * positions.reshape(1, -1, 3, 1)).reshape(blocks, positions.size // 3, 3 * count)
        angles = jnp.pad(angles, [(0, 0), (0, 0), (0, self.config.width // self.config.heads // 2 - 3 * count)])
        return rotation_table(angles, adjacent=True).swapaxes(0, 1).reshape(blocks, 2, *layout.tokens, -1)

    def _draw_paths(self, keys: Key[Array, " batch"] | None, members: int, frames: int) -> tuple[Array, Array]:
        """Drop path's factors, `(block, batch, member, frame)`. As upstream, members share those of the time branch."""
        blocks = self.config.blocks
        if keys is None or self.config.drop_path == 0:
            return (jnp.ones((blocks, 1, 1, 1)),) * 2
        keep = 1 - np.linspace(0, self.config.drop_path, blocks, dtype=np.float32)[:, None]

        def draw(keys: Key[Array, "_ batch"]) -> Array:
            kept = jax.vmap(jax.vmap(lambda key: jax.random.bernoulli(key, keep, (blocks, frames)) / keep))(keys)
            return rearrange(kept, "member batch block frame -> block batch member frame")

        time_keys, space_keys = jax.vmap(jax.random.split, out_axes=1)(keys)
        return draw(time_keys[None]), draw(member_keys(space_keys, members))


def _conditioning(modulation: Modulation, embedding: Array | None, keep: Array) -> Conditioning:
    rows = (1, 1, 1) if embedding is None else embedding.shape[:3]
    parts = modulation(None if embedding is None else embedding.reshape(-1, embedding.shape[-1]))
    scale, shift, gate = parts.swapaxes(0, 1).reshape(3, len(parts), *rows, -1)
    return Conditioning(scale, shift, (1 + gate) * keep[..., None])


def _roll_rotation(tables: Tables, rolls: Array | None) -> Float[Array, "block 2 batch token entry"]:
    """Upstream rolls the tokens before each block. Only the rotary table knows their order, so we roll that back."""
    periodic = [index for index, axis in enumerate(tables.layout.axes) if axis.periodic]
    if rolls is None or not periodic:
        return rearrange(tables.rotation, "block two ... entry -> block two 1 (...) entry")
    tokens = np.array(tables.layout.tokens, ndmin=3)[..., periodic]
    totals = jnp.cumsum(rolls[..., periodic] % tokens, axis=1)

    def roll(table: Array, total: Array) -> Array:
        return jnp.roll(table, -total, [1 + index for index in periodic])

    rolled = jax.vmap(jax.vmap(roll), (None, 0))(tables.rotation, totals)
    return rearrange(rolled, "batch block two ... entry -> block two batch (...) entry")
