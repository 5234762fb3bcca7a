"""The U-Net, from a state to the state a lead time later."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Key

from jaxretro.backbones.poseidon.blocks import BlockTables, Stage, Tokens
from jaxretro.backbones.poseidon.config import PoseidonConfig
from jaxretro.backbones.poseidon.norm import Affine, LeadTime, TimeNorm
from jaxretro.backbones.poseidon.skips import Skip, SkipTables
from jaxretro.layers.linear import Linear
from jaxretro.layers.patches import fold, overlapping_patches, unfold

_MIXING_TAPS = 5


class LevelTables(NamedTuple):
    encoder: BlockTables
    skip: SkipTables | None
    decoder: BlockTables
    link: tuple[Affine, Affine] | None


class Tables(NamedTuple):
    """What depends on the lead time but not on the state, and so is computed once for a rollout."""

    embedding_norm: Affine
    levels: list[LevelTables]


class Link(nnx.Module):
    """The way from a level to the next, with half its side and twice its width, and back."""

    def __init__(self, config: PoseidonConfig, level: int, rngs: nnx.Rngs) -> None:
        width, self.rows = config.width_at(level), config.sides_at(level)[0]
        self.merge = Linear(4 * width, 2 * width, rngs, bias=False)
        self.merge_norm = TimeNorm(2 * width, config.conditioned)
        self.unmerge = Linear(2 * width, 4 * width, rngs, bias=False)
        self.unmerge_norm = TimeNorm(width, config.conditioned)
        self.mix = Linear(width, width, rngs, bias=False)

    def down(self, x: Tokens, norm: Affine) -> Float[Array, "batch token//4 2*width"]:
        return norm.normalise(self.merge(_as_tokens(fold(_as_grid(x, self.rows), (2, 2)))))

    def up(self, x: Tokens, norm: Affine) -> Float[Array, "batch 4*token width//2"]:
        return self.mix(norm.normalise(_as_tokens(unfold(_as_grid(self.unmerge(x), self.rows // 2), (2, 2)))))


class Level(nnx.Module):
    def __init__(self, config: PoseidonConfig, level: int, rngs: nnx.Rngs) -> None:
        self.encoder = Stage(config, level, False, rngs)
        self.skip = Skip(config, level, rngs)
        self.decoder = Stage(config, level, True, rngs)
        self.link = Link(config, level, rngs) if level < config.levels - 1 else None

    def tables(self, lead_time: LeadTime) -> LevelTables:
        link = None if self.link is None else (self.link.merge_norm.at(lead_time), self.link.unmerge_norm.at(lead_time))
        return LevelTables(
            self.encoder.tables(lead_time), self.skip.tables(lead_time), self.decoder.tables(lead_time), link
        )


class Recovery(nnx.Module):
    """From tokens to fields."""

    def __init__(self, config: PoseidonConfig, rngs: nnx.Rngs) -> None:
        self.patch, self.rows, channels = config.patch, config.sides_at(0)[0], config.outputs
        self.project = Linear(config.width, channels * config.patch**2, rngs, bias=False, sensitive=True)
        self.bias = nnx.Param(jnp.zeros(channels))
        self.mix = Linear(channels * _MIXING_TAPS**2, channels, rngs, bias=False, sensitive=True)

    def __call__(self, x: Tokens) -> Float[Array, "batch x y channel"]:
        fields = (
            unfold(_as_grid(self.project(x), self.rows), (self.patch, self.patch)) + self.bias[...][None, None, None]
        )
        padded = jnp.pad(fields, [(0, 0), *[(_MIXING_TAPS // 2, _MIXING_TAPS // 2)] * 2, (0, 0)])
        return self.mix(overlapping_patches(padded, _MIXING_TAPS, (1, 1)))


class Network(nnx.Module):
    def __init__(self, config: PoseidonConfig, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embed = Linear(config.inputs * config.patch**2, config.width, rngs, sensitive=True)
        self.embedding_norm = TimeNorm(config.width, config.conditioned)
        tokens = math.prod(config.sides_at(0))
        self.positions = nnx.Param(jnp.zeros((tokens, config.width))) if config.positions else None
        self.levels = nnx.List([Level(config, level, rngs) for level in range(config.levels)])
        self.recover = Recovery(config, rngs)

    def tables(self, lead_time: LeadTime) -> Tables:
        return Tables(self.embedding_norm.at(lead_time), [level.tables(lead_time) for level in self.levels])

    def __call__(
        self,
        state: Float[Array, "batch x y inputs"],
        tables: Tables,
        embedding: Float[Array, "batch embedding"] | None = None,
        drop_keys: Key[Array, " batch"] | None = None,
    ) -> Float[Array, "batch x y outputs"]:
        config, image = self.config, resample(state, self.config.grid[0])
        x = tables.embedding_norm.normalise(self.embed(_as_tokens(fold(image, (config.patch, config.patch)))))
        x = x if self.positions is None else x + self.positions[...][None]
        keeps = iter(self._draw_paths(drop_keys))

        def run(index: int, x: Array) -> Array:
            level, own = self.levels[index], tables.levels[index]
            encoded = level.encoder(x, own.encoder, embedding, next(keeps))
            skip = level.skip(encoded, own.skip)
            if level.link is not None and own.link is not None:
                skip = skip + level.link.up(run(index + 1, level.link.down(encoded + x, own.link[0])), own.link[1])
            return level.decoder(skip, own.decoder, embedding, next(keeps))

        output = self.recover(run(0, x))
        return resample(output + image[..., : config.outputs] if config.residual else output, state.shape[1])

    def _draw_paths(self, keys: Key[Array, " batch"] | None) -> list[Float[Array, "_ 2 _"]]:
        """Drop path's factors for each stage in running order, as `(block, branch, batch)`."""
        depths = self.config.depths + self.config.depths[::-1]
        factors = jnp.ones((sum(depths), 2, 1))
        if keys is not None and self.config.drop_path:
            keep = 1 - np.linspace(0, self.config.drop_path, sum(depths), dtype=np.float32)[:, None]
            factors = jax.vmap(lambda key: jax.random.bernoulli(key, keep, (len(keep), 2)) / keep, out_axes=2)(keys)
        return jnp.split(factors, np.cumsum(depths)[:-1])


def resample(image: Float[Array, "batch x y channel"], side: int) -> Float[Array, "batch X Y channel"]:
    """In Fourier space, keeping the modes that both grids have. Of the two highest, the negative one stays."""
    if image.shape[1] == side:
        return image
    half = min(image.shape[1], side) // 2
    modes = jnp.fft.fftshift(jnp.fft.fft2(image, axes=(1, 2), norm="forward"), (1, 2))
    kept = slice(image.shape[1] // 2 - half, image.shape[1] // 2 + half)
    modes = jnp.pad(modes[:, kept, kept], [(0, 0), *[(side // 2 - half, side // 2 - half)] * 2, (0, 0)])
    return jnp.fft.ifft2(jnp.fft.ifftshift(modes, (1, 2)), axes=(1, 2), norm="forward").real


def _as_grid(tokens: Array, rows: int) -> Array:
    return tokens.reshape(len(tokens), rows, -1, tokens.shape[-1])


def _as_tokens(grid: Array) -> Array:
    return grid.reshape(len(grid), -1, grid.shape[-1])
