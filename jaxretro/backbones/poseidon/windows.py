"""Swin's windows on a grid of tokens: which tokens attend to each other, and at what offsets."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import lax
from jaxtyping import Array, Float, Int

# Upstream adds -100 twice. That matters, since its scores span -100 to 100.
_MASKED = -200.0


@dataclass(frozen=True)
class SwinWindows:
    """`shifted` is 0 or 1, and traced: one scanned block serves both kinds.

    As upstream, windows are square, and the first axis alone limits their size.
    """

    sides: tuple[int, int]
    most: int

    @property
    def size(self) -> int:
        return min(self.sides[0], self.most)

    @property
    def is_whole(self) -> bool:
        return self.sides == (self.size, self.size)

    @property
    def shift(self) -> int:
        """Half of the configured window, even where the first axis is shorter than that."""
        return self.most // 2 if max(self.sides) > self.size else 0

    def gather(self, x: Float[Array, "batch token width"], shifted: Int[Array, ""]) -> Float[Array, "batch _ width"]:
        """Pads with zeros, shifts, and orders the tokens by their place in a window, then by window."""
        if self.is_whole:
            return x
        grid = jnp.pad(x.reshape(len(x), *self.sides, -1), [(0, 0), *((0, -n % self.size) for n in self.sides), (0, 0)])
        grid = jnp.where(shifted, jnp.roll(grid, -self.shift, (1, 2)), grid)
        return rearrange(grid, "n (i a) (j b) w -> n (a b i j) w", a=self.size, b=self.size)

    def scatter(self, x: Float[Array, "batch _ width"], shifted: Int[Array, ""]) -> Float[Array, "batch token width"]:
        if self.is_whole:
            return x
        size, (rows, columns) = self.size, self.sides
        grid = rearrange(x, "n (a b i j) w -> n (i a) (j b) w", a=size, b=size, i=self._padded[0] // size)
        grid = jnp.where(shifted, jnp.roll(grid, self.shift, (1, 2)), grid)
        return grid[:, :rows, :columns].reshape(len(x), rows * columns, -1)

    def mask(self, shifted: Int[Array, ""]) -> Float[Array, "window token token"]:
        """Keeps tokens apart that the shift has brought together from opposite edges."""
        if self.is_whole:
            return jnp.zeros((1, self.size**2, self.size**2))
        wrapped_rows, wrapped_columns = (np.arange(side) >= side - self.shift for side in self._padded)
        labels = jnp.asarray(self._by_window(2 * wrapped_rows[:, None] + wrapped_columns))
        return _MASKED * shifted * (labels[:, :, None] != labels[:, None])

    def offsets(self) -> Float[np.ndarray, "dx dy 2"]:
        """Every offset within a window, on SwinV2's logarithmic scale."""
        line = np.linspace(-8, 8, 2 * self.size - 1)
        line = np.sign(line) * np.log2(1 + np.abs(line)) / 3
        return np.stack(np.meshgrid(line, line, indexing="ij"), axis=-1).astype(np.float32)

    def by_pair(self, table: Float[Array, "dx dy head"]) -> Float[Array, "head token token"]:
        """Each query and key's entry in a table over `offsets`."""
        select = band_selector(self.size, self.size - 1)
        pairs = jnp.einsum("xyh,aAx,bBy->habAB", table, select, select, precision=lax.Precision.HIGHEST)
        return pairs.reshape(-1, self.size**2, self.size**2)

    @property
    def _padded(self) -> list[int]:
        return [side + -side % self.size for side in self.sides]

    def _by_window(self, grid: np.ndarray) -> np.ndarray:
        return rearrange(grid, "(i a) (j b) -> (i j) (a b)", a=self.size, b=self.size)


def band_selector(length: int, reach: int) -> Float[np.ndarray, "length length offset"]:
    """One at `[i, j, i - j + reach]`. A product with it is a lookup whose gradient needs no scatter."""
    offsets = np.subtract.outer(np.arange(length), np.arange(length)) + reach
    return (offsets[..., None] == np.arange(2 * reach + 1)).astype(np.float32)
