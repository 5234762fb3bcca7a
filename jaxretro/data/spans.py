"""Numbering the runs of consecutive frames in some trajectories."""

import math
from collections.abc import Sequence

import numpy as np

from jaxretro.trajectory import Trajectory

_READ_VALUES = 2**22


def frames_per_read(trajectory: Trajectory) -> int:
    """For a pass over all frames in bounded memory."""
    return max(_READ_VALUES // math.prod(trajectory.shape[1:]), 1)


class Spans:
    """Every run of `length` frames, in order. Each trajectory must hold at least one."""

    def __init__(self, trajectories: Sequence[Trajectory], length: int) -> None:
        self.trajectories, self.length = trajectories, length
        self.offsets = np.cumsum([0, *(len(trajectory) - length + 1 for trajectory in trajectories)])

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def __getitem__(self, index: int) -> Trajectory:
        trajectory, start = self.locate(index)
        return trajectory[start : start + self.length]

    def locate(self, index: int) -> tuple[Trajectory, int]:
        """The trajectory that holds a run, and its first frame."""
        which = int(np.searchsorted(self.offsets, index, side="right")) - 1
        return self.trajectories[which], int(index - self.offsets[which])
