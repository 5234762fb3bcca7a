"""Reading the run folders of earlier releases, which recorded less."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxretro._util.settings import unparse
from jaxretro.core.binding import Binding
from jaxretro.core.symmetries import Symmetries
from jaxretro.core.trajectory import Trajectory
from jaxretro.core.weights import checksum
from jaxretro.training.config import TrainConfig


def with_later_settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """At the values that give what a run did before each setting existed."""
    complete = unparse(TrainConfig(augment="none", weighting="equal")) | dict(record)
    if isinstance(complete["augment"], Mapping):
        complete["augment"] = unparse(Symmetries()) | dict(complete["augment"])
    return complete


def with_interval(stored: Binding, start: Binding) -> Binding:
    """Before 0.5 a checkpoint had none, so it takes the one that the run would start with now."""
    return dataclasses.replace(stored, interval=stored.interval or start.interval)


def had_other_data(record: Mapping[str, Any], data: Sequence[Trajectory]) -> bool:
    """Before 0.5 a run knew its data by the trajectories' shapes and two frames."""
    if "data_checksum" not in record:
        return False
    shapes = np.array([length for trajectory in data for length in trajectory.shape], np.int64)
    return record["data_checksum"] != checksum([shapes, data[0][-1:].fields, data[-1][-1:].fields])
