"""Swin's windows on a square grid of tokens: which tokens attend to each other, and at what offsets."""

from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from einops import rearrange
from jax import lax
from jaxtyping import Array, Float, Int

# Upstream adds -100 twice. That matters, since its scores span -100 to 100.
_MASKED = -200.0


@dataclass(frozen=True)
class Windows:
    """`shifted` is 0 or 1, and traced: one scanned block serves both kinds."""

    side: int
    most: int

    @property
    def size(self) -> int:
        return min(self.side, self.most)

    @property
    def is_whole(self) -> bool:
        return self.side <= self.most

    def gather(self, x: Float[Array, "batch token width"], shifted: Int[Array, ""]) -> Float[Array, "batch _ width"]:
        """Pads with zeros, shifts and puts the tokens window by window, all in one pass."""
        if self.is_whole:
            return x
        return jnp.take(x, jnp.asarray(self._sources())[shifted], axis=1, fill_value=0, unique_indices=True)

    def scatter(self, x: Float[Array, "batch _ width"], shifted: Int[Array, ""]) -> Float[Array, "batch token width"]:
        if self.is_whole:
            return x
        places = np.argsort(self._sources(), axis=1)[:, : self.side**2]
        return jnp.take(x, jnp.asarray(places)[shifted], axis=1, mode="clip", unique_indices=True)

    def mask(self, shifted: Int[Array, ""]) -> Float[Array, "window token token"]:
        """Keeps tokens apart that the shift has brought together from opposite edges."""
        if self.is_whole:
            return jnp.zeros((1, self.size**2, self.size**2))
        zones = np.digitize(np.arange(self._padded), [self._padded - self.size, self._padded - self.size // 2])
        labels = jnp.asarray(self._by_window(3 * zones[:, None] + zones))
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
    def _padded(self) -> int:
        return -(-self.side // self.size) * self.size

    def _sources(self) -> Int[np.ndarray, "2 place"]:
        """The token at each place, unshifted and shifted. Padding has numbers past the last token."""
        real = np.pad(np.ones((self.side, self.side), bool), (0, self._padded - self.side))
        numbers = np.argsort(np.argsort(~real.ravel(), kind="stable")).reshape(real.shape)
        return np.stack([self._by_window(np.roll(numbers, -shift, (0, 1))).ravel() for shift in (0, self.size // 2)])

    def _by_window(self, grid: np.ndarray) -> np.ndarray:
        return rearrange(grid, "(i a) (j b) -> (i j) (a b)", a=self.size, b=self.size)


def band_selector(length: int, reach: int) -> Float[np.ndarray, "length length offset"]:
    """One at `[i, j, i - j + reach]`. A product with it is a lookup whose gradient needs no scatter."""
    offsets = np.subtract.outer(np.arange(length), np.arange(length)) + reach
    return (offsets[..., None] == np.arange(2 * reach + 1)).astype(np.float32)
