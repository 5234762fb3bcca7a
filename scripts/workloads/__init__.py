"""The benchmark's workloads: what both sides share. `ours` and `upstream` each set them up, a function apiece."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

#: Does the work once and returns a result to compare, or None.
Run = Callable[[], Any]

FIELDS = ("buoyancy", "pressure", "velocity_x", "velocity_y")
SCALARS = {"Rayleigh": 2.0, "Prandtl": 1.0}
BOUNDARIES = ((2, 2), (0, 0))
LABEL = np.array([*SCALARS.values(), *np.ravel(BOUNDARIES)], np.float32)
WINDOW, NOISE, LATENT, CRPS_MEMBERS = 5, 32, 16, 16
LOADER_FRAMES, LOADER_BATCH = 7, 8

# Upstream's multiply-adds x 2 at the paper's size: one window of one member, and one frame through the decoder.
WINDOW_TFLOP, DECODER_TFLOP = 0.1377, 0.1797


@dataclass(frozen=True)
class Sizes:
    """By default the paper's Lola on Rayleigh-Benard, with the batches for a GPU."""

    width: int = 1024
    blocks: int = 16
    embedding: int = 256
    levels: tuple[int, ...] = (64, 128, 256, 512, 768, 1024)
    level_blocks: int = 3
    grid: tuple[int, int] = (512, 128)
    step_batch: int = 32
    rollout_members: int = 16
    rollout_frames: int = 16
    crps_side: int = 1024
    loader_batches: int = 40

    @property
    def latent_grid(self) -> tuple[int, ...]:
        return tuple(size >> (len(self.levels) - 1) for size in self.grid)


@dataclass(frozen=True)
class Job:
    workload: str
    variant: str
    sizes: Sizes
    gpu: bool
    scratch: Path
    upstream: Path | None


def normal(name: str, *shape: int) -> np.ndarray:
    """The same standard normal values on both sides."""
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)


def weight(key: str, shape: tuple[int, ...]) -> np.ndarray:
    """A stand-in for upstream's tensor `key`, of about the size that its initialisation gives."""
    if key.endswith("eps"):
        return np.array(1e-5, np.float32)
    fan_in = math.prod(shape[1:]) if len(shape) > 1 else 100
    # A repeated table of prime length is much quicker than half a billion draws.
    return np.resize(normal(key, min(math.prod(shape), 65521)) / np.float32(math.sqrt(3 * fan_in)), shape)


def training_batch(sizes: Sizes) -> tuple[np.ndarray, ...]:
    """Latent windows, their given frames, labels, and noise for four members."""
    batch = sizes.step_batch
    given = np.arange(WINDOW) <= np.arange(batch)[:, None] % 2
    latents = normal("latents", batch, WINDOW, *sizes.latent_grid, LATENT)
    return latents, given, np.tile(LABEL, (batch, 1)), normal("noise", batch, 4, NOISE)
