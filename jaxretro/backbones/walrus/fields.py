"""From a dataset's fields to rows of the field map, transforms and scales."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxretro.backbones.walrus.config import DatasetConfig, WalrusConfig
from jaxretro.binding import Binding, Channel, Transform
from jaxretro.components import components, find_tensors
from jaxretro.errors import InputError, listing
from jaxretro.trajectory import Statistics, Trajectory

_CURVILINEAR_AXES = {"r", "log_r", "theta", "phi"}


class Field(NamedTuple):
    """A scalar, vector or tensor: the network's name for each of the data's channels, and those that the data lacks.

    The network sees Cartesian 2D data as 3D, with zeros for the components along the third axis.
    """

    name: str
    components: dict[str, str]
    zeros: tuple[str, ...] = ()


def group_fields(names: Sequence[str], trajectory: Trajectory) -> list[Field]:
    axes = trajectory.axes
    inflated = len(axes) < 3 and not _CURVILINEAR_AXES & set(axes)
    own, full = (tuple("xyz"[: len(axes)]), tuple("xyz")) if inflated else (axes, axes)
    fields: dict[str, Field] = {}
    for base, order in find_tensors(names, axes):
        rows = dict(zip(components(base, axes, order), components(base, own, order), strict=True))
        present = {rows.get(name, name) for name in names}
        zeros = [name for name in components(base, full, order) if name not in present]
        fields |= dict.fromkeys(rows, Field(base, rows, tuple(zeros)))
    ordered = (fields.get(name, Field(name, {name: name})) for name in names)
    return list({tuple(field.components): field for field in ordered}.values())


def row_names(config: WalrusConfig, channels: Sequence[Channel], trajectory: Trajectory) -> tuple[list[str], list[str]]:
    """The name in the field map of each channel, and the names of the zero components beside them."""
    fields = group_fields([channel.name for channel in channels], trajectory)
    renamed = {name: row for field in fields for name, row in field.components.items()}
    known = dict(config.fields)
    transformed = (f"{channel.transform}_{channel.name}" for channel in channels)
    rows = [row if row in known else renamed[channel.name] for row, channel in zip(transformed, channels, strict=True)]
    return rows, [name for field in fields for name in field.zeros]


def find_dataset(config: WalrusConfig, trajectory: Trajectory) -> DatasetConfig:
    """How the checkpoint's training treated this dataset. One that saw a single dataset treats all data like it."""
    names = [name.lower() for name in trajectory.dataset.aliases]
    named = [dataset for name in names for dataset in config.datasets if dataset.name.lower() == name]
    only = config.datasets if len(config.datasets) == 1 else ()
    return next(itertools.chain(named, only), DatasetConfig(name=trajectory.dataset.name))


def bind_fields(config: WalrusConfig, trajectory: Trajectory, stride: int, statistics: Statistics | None) -> Binding:
    """A binding to all of the trajectory's fields, whether or not the field map has them."""
    if trajectory.names is None:
        raise InputError(f"{trajectory.source} has no field names, by which Walrus chooses its weights; pass names=")
    if trajectory.constant_names is None and trajectory.constant_fields is not None:
        raise InputError(f"{trajectory.source} has constant fields without names; pass constant_names=")
    transforms = dict(config.transforms + find_dataset(config, trajectory).transforms)

    def channels(names: Sequence[str], kinds: dict[str, str]) -> tuple[Channel, ...]:
        bound = {}
        for field in group_fields(names, trajectory):
            scales = {key: _scale(config, field, statistics, kind, trajectory) for key, kind in kinds.items()}
            for name in field.components:
                transform = transforms.get(field.name) or _implied_transform(config, name)
                bound[name] = Channel(name=name, transform=transform, **scales)
        return tuple(bound[name] for name in names)

    varying = channels(trajectory.names, {"std": "rms", "delta_std": "rms_delta"})
    if erased := [channel.name for channel in varying if channel.transform == "zeros_like"]:
        raise InputError(f"this Walrus replaces {listing(erased)} by zeros, so it cannot forecast it")
    constants = channels(trajectory.constant_names or (), {"std": "rms"})
    return Binding(channels=varying, constants=constants, time_stride=stride)


def _implied_transform(config: WalrusConfig, name: str) -> Transform:
    """A field that the checkpoint knows only as its logarithm can only be meant so."""
    known = dict(config.fields)
    return "log10" if name not in known and f"log10_{name}" in known else "identity"


def _scale(config: WalrusConfig, field: Field, statistics: Statistics | None, kind: str, data: Trajectory) -> float:
    """All components share one scale, so that rotating a vector changes nothing."""
    if config.normalisation == "sample":
        return 1.0
    values = (statistics or {}).get(kind, {})
    if not set(field.components) <= set(values):
        raise InputError(
            f"this Walrus is normalised by its dataset's statistics, but {data.source} has no {kind} for {field.name}; "
            "open it from a dataset folder with stats.yaml or a train split"
        )
    power = sum(values[name] ** 2 for name in field.components) / (len(field.components) + len(field.zeros))
    return max(math.sqrt(power), config.epsilon)
