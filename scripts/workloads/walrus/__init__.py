"""Walrus and HalfWalrus at the paper's sizes, with jitter on.

Upstream's release has no noise branch, so it runs each member as a plain sample. Ours computes its noise heads in full,
with their last layer at zero so that results can be compared.
"""

from dataclasses import dataclass

import numpy as np

from workloads import FIELDS, Workload, normal

UPSTREAM, MARKER = "PolymathicAI/walrus", "walrus/models/isotropic_model.py"
GPU_WORKLOADS = ["step", "rollout", "half_step"]
CPU_WORKLOADS = ["rollout"]

HISTORY, ROWS = 6, 64
FIELD_MAP = {name: row for row, name in enumerate((*FIELDS, "velocity_z"), ROWS - len(FIELDS) - 1)}
PIXEL_ROLLS = (37, -3)

# Upstream's multiply-adds x 2 for one forward pass of one member.
FORWARD_TFLOP, HALF_FORWARD_TFLOP = 2.10, 7.37


@dataclass(frozen=True)
class Sizes:
    """By default with the batches for a GPU."""

    width: int = 1088
    heads: int = 16
    inner: int = 352
    blocks: int = 8
    half_blocks: int = 30
    grid: tuple[int, int] = (512, 128)
    step_batch: int = 2
    step_members: int = 4
    rollout_members: int = 16
    rollout_frames: int = 4


GPU_SIZES = Sizes()
CPU_SIZES = Sizes(step_batch=1, step_members=2, rollout_members=1, rollout_frames=1)
TINY_SIZES = Sizes(32, 2, 4, 2, 3, (128, 128), 1, 2, 2, 2)


def describe(sizes: Sizes) -> dict[str, Workload]:
    batch, members, frames = sizes.step_batch, sizes.step_members, sizes.rollout_frames
    rollout = f"Walrus rollout, {sizes.rollout_members} member(s), per frame of {frames}"
    return {
        "step": Workload(f"Walrus CRPS step, {batch} x {members}", 1, 3 * batch * members * FORWARD_TFLOP),
        "half_step": Workload("HalfWalrus CRPS step, 1 x 2", 1, 3 * 2 * HALF_FORWARD_TFLOP),
        "rollout": Workload(rollout, frames, sizes.rollout_members * frames * FORWARD_TFLOP),
    }


def windows(sizes: Sizes, batch: int) -> np.ndarray:
    return normal("windows", batch, HISTORY + 1, *sizes.grid, len(FIELDS))


def token_rolls(calls: int, blocks: int) -> np.ndarray:
    """What upstream draws for its one periodic axis after `np.random.seed(0)`."""
    generator = np.random.RandomState(0)
    return np.array([[(generator.randint(0, 32), 0) for _ in range(blocks)] for _ in range(calls)])
