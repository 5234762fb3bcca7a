"""What the core asks of a dataset that `open_data` has opened."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from jaxretro._util.errors import InputError, listing
from jaxretro.core.trajectory import Measure, Origin, Statistics, Trajectory

DESCRIPTION = "dataset.yaml"


@dataclass(frozen=True)
class Opened(Origin, ABC):
    """`root` is the dataset's folder."""

    root: Path

    @property
    @abstractmethod
    def description(self) -> Path | None:
        """Where its `dataset.yaml` is or would be; None for data in memory."""

    @abstractmethod
    def computed(self, data: Sequence[Trajectory], measure: Measure) -> Statistics:
        """The statistics of these of its trajectories, which it may have kept from an earlier time."""


def lacking_boundaries(trajectory: Trajectory, model: str) -> InputError:
    said = f"{trajectory.source} has no boundaries, which {model} needs"
    if not isinstance(trajectory.dataset, Opened) or trajectory.dataset.description is None:
        return InputError(
            f"{said}; pass boundaries=, with periodic, wall or open for each of {listing(trajectory.axes)}"
        )
    example = ["periodic"] * (len(trajectory.axes) - 1) + ["wall"]
    return InputError(
        f"{said}. Write a line like this in {trajectory.dataset.description}, with periodic, wall, open or a "
        f"[low, high] pair for each axis:\n\nboundaries: [{', '.join(example)}]  # {listing(trajectory.axes)}"
    )
