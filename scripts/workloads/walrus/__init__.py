"""Walrus and HalfWalrus, with jitter on.

Upstream's release has no noise branch, so it runs each member as a plain sample. Ours computes its noise heads in full,
with their last layer at zero so that results can be compared.
"""

from dataclasses import dataclass, replace

import numpy as np

from workloads import FIELDS, CommonSizes, Workload, normal, shared

UPSTREAM, MARKER = "PolymathicAI/walrus", "walrus/models/isotropic_model.py"
GPU_WORKLOADS = ["step", "rollout_16", "half_step"]
CPU_WORKLOADS = ["rollout_1"]

ROWS = 64
FIELD_MAP = {name: row for row, name in enumerate((*FIELDS, "velocity_z"), ROWS - len(FIELDS) - 1)}
PIXEL_ROLLS = (37, -3)


@dataclass(frozen=True, kw_only=True)
class Sizes(CommonSizes):
    history: int = 6
    width: int = 1088
    heads: int = 16
    inner: int = 352
    blocks: int = 8
    half_blocks: int = 30


GPU_SIZES = Sizes(step_batch=2, rollout_frames=4)
_CPU = Sizes(step_batch=1, step_members=2, rollout_frames=1)
_SMALL = replace(_CPU, history=3, width=128, heads=2, inner=16, blocks=3, half_blocks=6, grid=(128, 128))
SIZES = {
    "paper": _CPU,
    "small": _SMALL,
    "other": replace(_SMALL, grid=(256, 384)),
    "tiny": replace(_SMALL, width=32, inner=4, blocks=2, half_blocks=3, rollout_frames=2),
}


def describe(sizes: Sizes) -> list[Workload]:
    half_step = Workload("half_step", "HalfWalrus CRPS step, 1 x 2", random=True, paper_only=True)
    return [*shared.for_a_model("Walrus", sizes), half_step]


def windows(sizes: Sizes, batch: int) -> np.ndarray:
    return normal("windows", batch, sizes.history + 1, *sizes.grid, len(FIELDS))


def token_rolls(calls: int, blocks: int) -> np.ndarray:
    """What upstream draws for its one periodic axis after `np.random.seed(0)`."""
    generator = np.random.RandomState(0)
    return np.array([[(generator.randint(0, 32), 0) for _ in range(blocks)] for _ in range(calls)])
