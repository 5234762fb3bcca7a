"""A dataset's `stats.yaml`: the scale of each field, and of its change from one frame to the next."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import yaml
from jaxtyping import Float

from jaxretro.data.well import WellDataset, open_well
from jaxretro.errors import InputError
from jaxretro.settings import parse, read_yaml

#: A value for each channel name, under each of `KINDS`. Constant fields have no deltas.
Statistics = dict[str, dict[str, float]]

KINDS = ("mean", "std", "rms", "mean_delta", "std_delta", "rms_delta")
FILE = "stats.yaml"
_READ_VALUES = 2**22  # at a time


def read_statistics(path: Path) -> Statistics:
    """The statistics in the dataset's file. Those that it lacks are computed from the train split."""
    data = open_well(path, "train")
    stored = read_yaml(path / FILE) if (path / FILE).is_file() else {}
    statistics: Statistics = {}
    for kind in (kind for kind in KINDS if kind in stored):
        statistics[kind] = {}
        for field in data.fields + (() if kind.endswith("delta") else data.constant_fields):
            values = parse(list[float], np.ravel(stored[kind].get(field.name, [])).tolist(), f"{path / FILE}, {kind}")
            if len(values) != len(field.channels):
                raise InputError(f"{path / FILE}: {kind} needs {len(field.channels)} values for {field.name}")
            statistics[kind] |= dict(zip(field.channels, values, strict=True))
    return statistics if len(statistics) == len(KINDS) else compute_statistics(data) | statistics


def write_statistics(path: Path) -> None:
    data = open_well(path, "train")
    nested = {
        kind: {
            field.name: np.reshape([values[name] for name in field.channels], (len(data.grid),) * field.order).tolist()
            for field in data.fields + data.constant_fields
            if field.channels[0] in values
        }
        for kind, values in compute_statistics(data).items()
    }
    (path / FILE).write_text(yaml.safe_dump(nested), encoding="utf-8")


def compute_statistics(data: WellDataset) -> Statistics:
    """Unweighted over points, with the population variance, in one pass of bounded memory."""
    sums: dict[tuple[str, tuple[str, ...]], np.ndarray] = {}
    for suffix, names, values in _pieces(data):
        points = values.reshape(-1, len(names))
        moments = np.stack([np.full(len(names), len(points)), points.sum(axis=0), (points**2).sum(axis=0)])
        sums[suffix, names] = sums.get((suffix, names), 0) + moments
    statistics: Statistics = {kind: {} for kind in KINDS}
    for (suffix, names), (count, total, squares) in sums.items():
        mean, power = total / count, squares / count
        for kind, values in {"mean": mean, "std": np.sqrt((power - mean**2).clip(0)), "rms": np.sqrt(power)}.items():
            statistics[kind + suffix] |= dict(zip(names, values.tolist(), strict=True))
    return statistics


def _pieces(data: WellDataset) -> Iterator[tuple[str, tuple[str, ...], Float[np.ndarray, "... channel"]]]:
    size = max(_READ_VALUES // (math.prod(data.grid) * len(data.names)), 1)
    for trajectory in data:
        if data.constant_names:
            yield "", data.constant_names, np.asarray(trajectory.constant_fields, np.float64)
        for start in range(0, len(trajectory), size):
            frames = np.asarray(trajectory[start : start + size + 1].fields, np.float64)
            yield "", data.names, frames[:size]
            yield "_delta", data.names, np.diff(frames, axis=0)
