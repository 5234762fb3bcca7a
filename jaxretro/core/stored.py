"""Fields that are read only when they are used, and perhaps averaged down on the way."""

import hashlib
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxretro.core.averaging import RESAMPLERS, Resampling
from jaxretro.core.cells import in_solid


class Stored(ABC):
    """An array that stays on disk until `np.asarray` asks for it. Slicing its first axis reads nothing."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def read_into(self, out: np.ndarray) -> None: ...

    def fingerprint(self) -> str:
        """Text that changes whenever the values do."""
        return hashed(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        self.read_into(out := np.empty(self.shape, np.float32))
        return out


@dataclass(frozen=True)
class Averaged(Stored):
    """Stored fields, averaged down to `grid` as they are read."""

    stored: Any
    grid: tuple[int, ...]
    resampling: Resampling
    solid: Any

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.stored.shape[: -1 - len(self.grid)], *self.grid, self.stored.shape[-1])

    def __getitem__(self, frames: slice) -> "Averaged":
        return Averaged(self.stored[frames], self.grid, self.resampling, self.solid)

    def read_into(self, out: np.ndarray) -> None:
        out[...] = average_fields(np.asarray(self.stored), self.grid, self.resampling, self.solid)


def hashed(array: Any) -> str:
    return f"{array.shape} {hashlib.sha256(np.ascontiguousarray(array).data).hexdigest()}"


def average_fields(fields: Any, grid: tuple[int, ...], resampling: Resampling, solid: Any) -> Any:
    """Over the fluid in each new cell. A solid one keeps the plain mean, which a mask among the constants needs."""

    def average(values: Any) -> Any:
        return RESAMPLERS[resampling](values, grid, fields.ndim - 1 - len(grid))

    if solid is None:
        return average(fields)
    xp: Any = jax.numpy if isinstance(fields, jax.Array) else np
    fluid = average(in_solid(solid, np.float32(0), xp.ones_like(fields[..., :1])))
    total = average(in_solid(solid, np.float32(0), fields))
    return xp.where(fluid > 0, total / xp.where(fluid > 0, fluid, 1), average(fields))
