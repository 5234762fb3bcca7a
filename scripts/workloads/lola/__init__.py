"""Lola at the paper's size, and the CRPS and the loader beside the same code."""

from dataclasses import dataclass

import numpy as np

from workloads import BOUNDARIES, NOISE, Workload, normal

UPSTREAM, MARKER = "cddcam/lola_crps", "lola/surrogate.py"
GPU_WORKLOADS = ["step", "rollout", "crps"]
CPU_WORKLOADS = ["window", "step", "decoder", "rollout", "crps", "loader"]

SCALARS = {"Rayleigh": 2.0, "Prandtl": 1.0}
LABEL = np.array([*SCALARS.values(), *np.ravel(BOUNDARIES)], np.float32)
WINDOW, LATENT, CRPS_MEMBERS = 5, 16, 16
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


GPU_SIZES = Sizes()
CPU_SIZES = Sizes(step_batch=1, rollout_members=2, rollout_frames=4)
TINY_SIZES = Sizes(32, 2, 16, (8, 16), 1, (16, 8), 2, 2, 8, 32, 2)


def describe(sizes: Sizes) -> dict[str, Workload]:
    members, frames = sizes.rollout_members, sizes.rollout_frames
    rollout_tflop = members * frames * (WINDOW_TFLOP / 4 + DECODER_TFLOP) + DECODER_TFLOP
    return {
        "window": Workload("Lola window, 4 members", 1, 4 * WINDOW_TFLOP),
        "step": Workload(f"Lola CRPS step, {sizes.step_batch} x 4", 1, 3 * 4 * sizes.step_batch * WINDOW_TFLOP),
        "decoder": Workload("Lola decoder, 1 frame", 1, DECODER_TFLOP),
        "rollout": Workload(f"Lola rollout, {members} members, per frame of {frames}", frames, rollout_tflop),
        "crps": Workload(f"Fair CRPS and gradient, {CRPS_MEMBERS} x {sizes.crps_side**2:,}"),
        "loader": Workload(f"Loader, per window of {LOADER_FRAMES} frames", sizes.loader_batches * LOADER_BATCH),
    }


def training_batch(sizes: Sizes) -> tuple[np.ndarray, ...]:
    """Latent windows, their given frames, labels, and noise for four members."""
    batch = sizes.step_batch
    given = np.arange(WINDOW) <= np.arange(batch)[:, None] % 2
    latents = normal("latents", batch, WINDOW, *sizes.latent_grid, LATENT)
    return latents, given, np.tile(LABEL, (batch, 1)), normal("noise", batch, 4, NOISE)
