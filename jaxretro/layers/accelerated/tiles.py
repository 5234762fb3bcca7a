"""One Pallas kernel that takes a function of small tiles over arrays that broadcast against each other."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton
from jaxtyping import Array

from jaxretro._util.devices import on_cpu
from jaxretro._util.tracing import tracing_with
from jaxretro.layers.rows import TRUE_WIDTH, Tiles, cleared_past

_TILE_VALUES, _VALUES_PER_WARP, _MOST_WARPS, _FEWEST_LANES = 1024, 256, 16, 32
# A function of more tiles than this gets half the values per thread, or it would run out of registers.
_MANY_TILES = 24
# A program takes several tiles, which shortens the partial sums that it leaves, while there are programs to spare.
_MOST_TURNS, _FEWEST_PROGRAMS = 32, 1024


@dataclass(frozen=True)
class Tiling:
    """How programs share `shape`. Each takes one index of every axis but `parts`, `along` and the last.

    Axes count from the end.

    Attributes:
        parts: an axis that every program takes whole, as separate tiles. It is 1 in `shape`.
        along: the axis of a tile's rows. A program takes `turns` tiles of `rows` each.
        lanes: a tile's share of the last axis.
    """

    shape: tuple[int, ...]
    parts: int
    along: int
    lanes: int
    rows: int
    turns: int
    warps: int

    @classmethod
    def of(cls, shape: tuple[int, ...], parts: int, along: int, whole_rows: int | None, tiles: int) -> "Tiling":
        """`whole_rows` is the width that a tile must hold, unless it may cut rows anywhere."""
        share = 2 if tiles > _MANY_TILES else 1
        values = _TILE_VALUES // share
        lanes = pl.next_power_of_2(whole_rows) if whole_rows else max(math.gcd(shape[-1], values), _FEWEST_LANES)
        rows = min(max(values // lanes, 1), pl.next_power_of_2(shape[along]))
        spare = math.prod(shape) // (rows * min(lanes, shape[-1])) // _FEWEST_PROGRAMS
        programs = pl.cdiv(shape[along], rows * min(max(spare, 1), _MOST_TURNS))
        warps = min(max(rows * lanes * share // _VALUES_PER_WARP, 1), _MOST_WARPS)
        return cls(shape, parts, along, lanes, rows, pl.cdiv(shape[along], rows * programs), warps)

    def run(
        self, function: Callable[[Tiles], Tiles], arrays: Sequence[Array], results: Sequence[Any], name: str
    ) -> list[Array]:
        """`function` gets float32 tiles, or integer ones. Where one of `results` is broadcast, its tiles are summed."""

        def stored(like: Any) -> jax.ShapeDtypeStruct:
            # Along such an axis, each program leaves a sum of its own.
            shape = tuple(count if size == 1 else size for size, count in zip(like.shape, self._grid, strict=True))
            dtype = like.dtype if shape == like.shape else jnp.float32
            return jax.ShapeDtypeStruct(shape, dtype)

        def summed(x: Array, like: Any) -> Array:
            axes = [axis for axis, size in enumerate(like.shape) if size < x.shape[axis]]
            return x.sum(axes, keepdims=True).astype(like.dtype) if axes else x

        written = pl.pallas_call(
            partial(self._program, function, [x.shape for x in arrays], [like.shape for like in results]),
            [stored(like) for like in results],
            grid=self._grid[::-1],  # the first is the fastest, so neighbouring programs take neighbouring memory
            in_specs=[self._block_of(x.shape, x.shape) for x in arrays],
            out_specs=[self._block_of(like.shape, stored(like).shape) for like in results],
            compiler_params=triton.CompilerParams(num_warps=self.warps, num_stages=1),
            interpret=on_cpu(),
            name=name,
        )(*arrays)
        return list(map(summed, written, results))

    def _program(
        self, function: Callable[[Tiles], Tiles], inputs: list[tuple], outputs: list[tuple], *references: Any
    ) -> None:
        first_row, first_lane = (pl.program_id(-axis - 1) * self._block[axis] for axis in (self.along, -1))
        blocks = [_Block(self, *each, first_row, first_lane) for each in zip(references, inputs + outputs, strict=True)]
        sources, sinks = blocks[: len(inputs)], blocks[len(inputs) :]
        fixed = [None if block.has_rows else block.load() for block in sources]

        def turn(number: Array, totals: Tiles) -> Tiles:
            tiles = [each or block.load(number * self.rows) for each, block in zip(fixed, sources, strict=True)]
            with tracing_with(TRUE_WIDTH, min(self.shape[-1], self.lanes)):
                computed = function(tiles)
            for block, parts in zip(sinks, computed, strict=True):
                if block.has_rows:
                    block.store(parts, number * self.rows)
            return [list(map(jnp.add, total, parts)) for total, parts in zip(totals, computed, strict=True)]

        zeros = [[] if block.has_rows else [jnp.zeros(block.tile, jnp.float32)] * block.count for block in sinks]
        for block, total in zip(sinks, lax.fori_loop(0, self.turns, turn, zeros), strict=True):
            block.store([part.sum(axis=0, keepdims=True) for part in total])

    @property
    def _block(self) -> list[int]:
        block = [1] * len(self.shape)
        block[self.along], block[-1] = self.rows * self.turns, self.lanes
        return block

    @property
    def _grid(self) -> tuple[int, ...]:
        return tuple(map(pl.cdiv, self.shape, self._block))

    def _block_of(self, shape: tuple[int, ...], stored: tuple[int, ...]) -> pl.BlockSpec:
        block = [1 if size == 1 else step for size, step in zip(shape, self._block, strict=True)]
        block[self.parts] = shape[self.parts]
        return pl.BlockSpec(
            block, lambda *place: [0 if size == 1 else at for size, at in zip(stored, place[::-1], strict=True)]
        )


@dataclass(frozen=True)
class _Block:
    """A program's share of an array of `shape`. It may stick out of the array."""

    tiling: Tiling
    reference: Any
    shape: tuple[int, ...]
    first_row: Array
    first_lane: Array

    @property
    def has_rows(self) -> bool:
        return self.shape[self.tiling.along] == self.tiling.shape[self.tiling.along]

    @property
    def count(self) -> int:
        return self.shape[self.tiling.parts]

    @property
    def tile(self) -> tuple[int, int]:
        return self.tiling.rows, self.tiling.lanes if self.shape[-1] > 1 else 1

    def load(self, row: Array | int = 0) -> list[Array]:
        mask = self._inside(row, self.tiling.shape[-1])
        tiles = [triton.load(part, mask=mask, other=None if mask is None else 0) for part in self._parts(row)]
        dtype = jnp.float32 if jnp.issubdtype(tiles[0].dtype, jnp.floating) else tiles[0].dtype
        return [jnp.broadcast_to(tile.astype(dtype), self.tile) for tile in tiles]

    def store(self, tiles: list[Array], row: Array | int = 0) -> None:
        width, mask = self.tiling.shape[-1], self._inside(row, self.shape[-1]) if tiles else None
        for part, tile in zip(self._parts(row), tiles, strict=False):
            tile = cleared_past(width, tile) if self.shape[-1] > width else tile
            triton.store(part, tile.astype(part.dtype), mask=mask)

    def _parts(self, row: Array | int) -> list[Any]:
        index: list[Any] = [jnp.int32(0)] * len(self.shape)
        index[self.tiling.along], index[-1] = pl.ds(row, self._window[0]), slice(None)
        before, after = index[: self.tiling.parts], index[self.tiling.parts + 1 :]
        return [self.reference.at[(*before, jnp.int32(part), *after)] for part in range(self.count)]

    def _inside(self, row: Array | int, width: int) -> Array | None:
        tiling, masks = self.tiling, []
        if self.has_rows and (length := tiling.shape[tiling.along]) % (tiling.rows * tiling.turns):
            masks.append(self.first_row + row + lax.broadcasted_iota(jnp.int32, self._window, 0) < length)
        if width % self._window[1]:
            # Without an offset, the compiler sees that the mask is constant over whole vectors.
            lanes = lax.broadcasted_iota(jnp.int32, self._window, 1)
            masks.append((lanes + self.first_lane if width > tiling.lanes else lanes) < width)
        return reduce(jnp.logical_and, masks) if masks else None

    @property
    def _window(self) -> tuple[int, int]:
        return self.tile[0] if self.has_rows else 1, self.tile[1]
