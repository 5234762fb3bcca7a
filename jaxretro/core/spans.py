"""Numbering the runs of consecutive frames in some trajectories."""

import math
from collections.abc import Sequence

import numpy as np

from jaxretro.core.trajectory import Trajectory

_READ_VALUES = 2**22


def frames_per_read(trajectory: Trajectory) -> int:
    """For a pass over all frames in bounded memory."""
    return max(_READ_VALUES // math.prod(trajectory.shape[1:]), 1)


class Spans:
    """Every run of `length` frames, in order, but for those that cross a gap in time."""

    def __init__(self, trajectories: Sequence[Trajectory], length: int) -> None:
        self.length = length
        self._stretches = [
            (each, frames) for each in trajectories for frames in each.stretches if len(frames) >= length
        ]
        #: Those that hold a run.
        self.trajectories = list(dict.fromkeys(trajectory for trajectory, _ in self._stretches))
        self.offsets = np.cumsum([0, *(len(frames) - length + 1 for _, frames in self._stretches)])

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def __getitem__(self, index: int) -> Trajectory:
        trajectory, start = self.locate(index)
        return trajectory[start : start + self.length]

    def locate(self, index: int) -> tuple[Trajectory, int]:
        """The trajectory that holds a run, and its first frame."""
        which = int(np.searchsorted(self.offsets, index, side="right")) - 1
        trajectory, frames = self._stretches[which]
        return trajectory, frames[int(index - self.offsets[which])]
