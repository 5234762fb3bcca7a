"""Poseidon, which at the paper's size is Poseidon-L at 128x128.

Upstream has no noise branch, so it runs each member as a plain sample. Ours computes its noise heads in full, with
their last layer at zero so that results can be compared.
"""

from dataclasses import dataclass, replace

import numpy as np

from workloads import FIELDS, CommonSizes, Workload, normal, shared

UPSTREAM, MARKER = "camlab-ethz/poseidon", "scOT/model.py"
GPU_WORKLOADS = ["step", "rollout_16"]
CPU_WORKLOADS = ["forward", "plain_step"]

LEAD_TIME, PLAIN_BATCH = 0.05, 4
HEADS, SKIPS = (3, 6, 12, 24), (2, 2, 2, 0)


@dataclass(frozen=True, kw_only=True)
class Sizes(CommonSizes):
    grid: tuple[int, int] = (128, 128)
    width: int = 192
    depths: tuple[int, ...] = (8, 8, 8, 8)
    window: int = 16


GPU_SIZES = Sizes(step_batch=16, rollout_frames=8)
_SMALL = Sizes(width=48, depths=(2, 2, 2), window=8, grid=(64, 64), step_batch=4, rollout_frames=4)
SIZES = {
    "paper": Sizes(step_batch=1, rollout_frames=2),
    "small": _SMALL,
    "other": replace(_SMALL, grid=(96, 96)),
    "tiny": Sizes(width=12, depths=(2, 1), window=4, grid=(32, 32), step_batch=2, step_members=2, rollout_frames=2),
}


def describe(sizes: Sizes) -> list[Workload]:
    return [
        Workload("forward", f"Poseidon forward, batch {PLAIN_BATCH}", paper_only=True),
        Workload("plain_step", f"Poseidon training step, batch {PLAIN_BATCH}", paper_only=True),
        *shared.for_a_model("Poseidon", sizes),
    ]


def original_config(sizes: Sizes) -> dict[str, object]:
    """In upstream's terms."""
    levels = len(sizes.depths)
    return {
        **{"image_size": sizes.grid[0], "embed_dim": sizes.width, "window_size": sizes.window, "drop_path_rate": 0.0},
        **{"depths": sizes.depths, "num_heads": HEADS[:levels], "skip_connections": SKIPS[-levels:]},
        **{"num_channels": len(FIELDS), "num_out_channels": len(FIELDS), "use_conditioning": True},
    }


def windows(sizes: Sizes, batch: int) -> np.ndarray:
    return normal("windows", batch, 2, *sizes.grid, len(FIELDS))
