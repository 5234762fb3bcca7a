"""An FNO, a U-Net and a ConvNeXt U-Net: imported, and as the PyTorch modules that they are.

PyTorch runs each member as a plain sample. Ours computes its noise heads in full, with their last layer at zero so that
results can be compared.
"""

from dataclasses import dataclass, replace

import numpy as np

from workloads import FIELDS, CommonSizes, Workload, normal

#: The modules are the benchmark's own, so PyTorch's side needs no copy of any code.
UPSTREAM = MARKER = None
MODELS = {"fno": "FNO", "unet": "U-Net", "convnext": "ConvNeXt U-Net"}
GPU_WORKLOADS = CPU_WORKLOADS = [f"{model}_{work}" for model in MODELS for work in ("step", "rollout")]


@dataclass(frozen=True, kw_only=True)
class Sizes(CommonSizes):
    """By default those of The Well's baselines."""

    history: int = 4
    members: int = 4
    modes: int = 16
    widths: tuple[int, int, int] = (128, 48, 42)
    depth: int = 4


GPU_SIZES = Sizes(step_batch=4, rollout_frames=8, members=16)
_SMALL = Sizes(grid=(128, 32), widths=(64, 32, 32), depth=3, step_batch=2, rollout_frames=4, members=8)
SIZES = {
    "paper": Sizes(step_batch=1, step_members=2, rollout_frames=2),
    "small": _SMALL,
    "other": replace(_SMALL, grid=(96, 80)),
    "tiny": Sizes(grid=(16, 16), modes=4, widths=(4, 4, 4), depth=1, step_batch=2, step_members=2, rollout_frames=2),
}


def describe(sizes: Sizes) -> list[Workload]:
    frames, members = sizes.rollout_frames, sizes.members
    return [
        workload
        for model, title in MODELS.items()
        for workload in (
            Workload(f"{model}_step", f"{title} CRPS step, {sizes.step_batch} x {sizes.step_members}"),
            Workload(f"{model}_rollout", f"{title} rollout, {members} members, per frame of {frames}", frames, members),
        )
    ]


def windows(sizes: Sizes) -> np.ndarray:
    return normal("windows", sizes.step_batch, sizes.history + 1, *sizes.grid, len(FIELDS))
