"""Lola, and the CRPS and the loader beside the same code."""

from dataclasses import dataclass, replace

import numpy as np

from workloads import BOUNDARIES, FIELDS, NOISE, SCALARS, CommonSizes, Workload, normal, shared

UPSTREAM, MARKER = "cddcam/lola_crps", "lola/surrogate.py"
GPU_WORKLOADS = ["step", "rollout_16", "crps_16"]
CPU_WORKLOADS = ["window", "step", "decoder", "crps_16", "loader"]

LABEL = np.array([*SCALARS.values(), *np.ravel(BOUNDARIES)], np.float32)
WINDOW, LATENT = 5, 16


@dataclass(frozen=True, kw_only=True)
class Sizes(CommonSizes):
    """By default the paper's Lola on Rayleigh-Benard."""

    width: int = 1024
    blocks: int = 16
    embedding: int = 256
    levels: tuple[int, ...] = (64, 128, 256, 512, 768, 1024)
    level_blocks: int = 3
    crps_side: int = 1024
    loader_batches: int = 40

    @property
    def latent_grid(self) -> tuple[int, ...]:
        return tuple(size >> (len(self.levels) - 1) for size in self.grid)


GPU_SIZES = Sizes(step_batch=32, rollout_frames=16, train_frames=64)
_SMALL = Sizes(
    **{"width": 256, "blocks": 4, "embedding": 64, "levels": (16, 32, 64, 128), "level_blocks": 1, "grid": (128, 32)},
    **{"step_batch": 1, "rollout_frames": 4, "train_frames": 64, "crps_side": 256},
)
SIZES = {
    "paper": Sizes(step_batch=1, rollout_frames=4),
    "small": _SMALL,
    "other": replace(_SMALL, grid=(96, 80), crps_side=300),
    "tiny": Sizes(
        **{"width": 32, "blocks": 2, "embedding": 16, "levels": (8, 16), "level_blocks": 1, "grid": (16, 8)},
        **{"step_batch": 2, "rollout_frames": 8, "crps_side": 32, "loader_batches": 2},
    ),
}


def describe(sizes: Sizes) -> list[Workload]:
    return [
        Workload("window", "Lola window, 4 members", paper_only=True),
        Workload("decoder", "Lola decoder, 1 frame", paper_only=True),
        *shared.for_a_model("Lola", sizes),
        Workload("latents", "Lola latent caching, per frame", sizes.train_frames, files=("dataset",)),
        *shared.without_a_model(sizes),
    ]


def original_autoencoder(sizes: Sizes) -> dict[str, object]:
    """In upstream's terms."""
    levels = {"hid_channels": list(sizes.levels), "hid_blocks": [sizes.level_blocks] * len(sizes.levels)}
    return {"pix_channels": len(FIELDS), "lat_channels": LATENT, "dropout": 0.05, "identity_init": False, **levels}


def original_surrogate(sizes: Sizes) -> dict[str, object]:
    """In upstream's terms."""
    return {
        **{"arch": "vit_with_noise", "channels": LATENT, "spatial": 3, "attention_heads": 8, "dropout": 0.05},
        **{"hid_channels": sizes.width, "hid_blocks": sizes.blocks, "emb_features": sizes.embedding},
        **{"label_features": len(LABEL), "noise_emb_features": NOISE},
    }


def rollout_noise(members: int, frames: int) -> np.ndarray:
    return normal("noise", frames // (WINDOW - 1), members, NOISE)


def training_batch(sizes: Sizes) -> tuple[np.ndarray, ...]:
    """Latent windows, their given frames, labels, and noise for each member."""
    batch = sizes.step_batch
    given = np.arange(WINDOW) <= np.arange(batch)[:, None] % 2
    latents = normal("latents", batch, WINDOW, *sizes.latent_grid, LATENT)
    return latents, given, np.tile(LABEL, (batch, 1)), normal("noise", batch, sizes.step_members, NOISE)
