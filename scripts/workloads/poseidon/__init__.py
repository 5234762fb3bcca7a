"""Poseidon-L at 128x128.

Upstream has no noise branch, so it runs each member as a plain sample. Ours computes its noise heads in full, with
their last layer at zero so that results can be compared.
"""

from dataclasses import dataclass

import numpy as np

from workloads import FIELDS, Workload, normal

UPSTREAM, MARKER = "camlab-ethz/poseidon", "scOT/model.py"
GPU_WORKLOADS = ["step", "rollout"]
CPU_WORKLOADS = ["forward", "step"]

LEAD_TIME, FORWARD_BATCH = 0.05, 4
HEADS, SKIPS = (3, 6, 12, 24), (2, 2, 2, 0)

# Upstream's multiply-adds x 2 for one forward pass of one sample.
FORWARD_TFLOP = 0.0682


@dataclass(frozen=True)
class Sizes:
    """By default with the batches for a GPU."""

    width: int = 192
    depths: tuple[int, ...] = (8, 8, 8, 8)
    size: int = 128
    window: int = 16
    step_batch: int = 16
    step_members: int = 4
    rollout_members: int = 16
    rollout_frames: int = 8


GPU_SIZES = Sizes()
CPU_SIZES = Sizes(step_batch=4, step_members=1, rollout_members=4, rollout_frames=2)
TINY_SIZES = Sizes(12, (2, 1), 32, 4, 2, 2, 2, 2)


def describe(sizes: Sizes) -> dict[str, Workload]:
    batch, members, frames = sizes.step_batch, sizes.step_members, sizes.rollout_frames
    step = f"CRPS step, {batch} x {members}" if members > 1 else f"training step, batch {batch}"
    rollout = f"Poseidon-L rollout, {sizes.rollout_members} members, per frame of {frames}"
    return {
        "forward": Workload(f"Poseidon-L forward, batch {FORWARD_BATCH}", 1, FORWARD_BATCH * FORWARD_TFLOP),
        "step": Workload(f"Poseidon-L {step}", 1, 3 * batch * members * FORWARD_TFLOP),
        "rollout": Workload(rollout, frames, sizes.rollout_members * frames * FORWARD_TFLOP),
    }


def windows(sizes: Sizes, batch: int) -> np.ndarray:
    return normal("windows", batch, 2, sizes.size, sizes.size, len(FIELDS))
