"""From a dataset's fields to rows of the field map, transforms and scales."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxretro._util.errors import InputError, listing
from jaxretro.backbones.walrus.config import Conventions, DatasetConfig, WalrusConfig
from jaxretro.core.binding import Binding, Channel, Transform
from jaxretro.core.components import components, find_tensors
from jaxretro.core.scales import FILE, training_statistics, usable_scale
from jaxretro.core.trajectory import Measure, Statistics, Trajectory

log = logging.getLogger(__name__)

_CURVILINEAR_AXES = {"r", "log_r", "theta", "phi"}
_KEEP_THEIR_SCALE = ("identity", "zeros_like")


class Field(NamedTuple):
    """A scalar, vector or tensor: the network's name for each of the data's channels, and those that the data lacks."""

    name: str
    components: dict[str, str]
    zeros: tuple[str, ...] = ()


def group_fields(config: Conventions, names: Sequence[str], trajectory: Trajectory) -> list[Field]:
    axes = trajectory.axes
    inflated = config.inflates and len(axes) < 3 and not _CURVILINEAR_AXES & set(axes)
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
    fields = group_fields(config, [channel.name for channel in channels], trajectory)
    renamed = {name: row for field in fields for name, row in field.components.items()}
    known = dict(config.fields)
    transformed = (f"{channel.transform}_{channel.name}" for channel in channels)
    rows = [row if row in known else renamed[channel.name] for row, channel in zip(transformed, channels, strict=True)]
    return rows, [name for field in fields for name in field.zeros]


def find_dataset(config: Conventions, trajectory: Trajectory) -> DatasetConfig:
    """How the checkpoint's training treated this dataset. One that saw a single dataset treats all data like it."""
    names = [name.lower() for name in trajectory.dataset.aliases]
    named = [dataset for name in names for dataset in config.datasets if dataset.name.lower() == name]
    placed = [dataset for dataset in config.datasets if dataset.folder and dataset.folder.lower() in names]
    only = config.datasets if len(config.datasets) == 1 else ()
    return next(itertools.chain(named, placed, only), DatasetConfig(name=trajectory.dataset.name))


def bind_fields(config: Conventions, data: Sequence[Trajectory], stride: int, training: bool) -> Binding:
    """A binding to all of the data's fields. In `training`, scales that its dataset lacks are computed from `data`."""
    binding = dataclasses.replace(unscaled_binding(config, data[0]), time_stride=stride)
    by_sample = config.normalisation == "sample"
    if by_sample and not (config.relative and training):
        return binding

    def measure_of(trajectory: Trajectory) -> Measure:
        file = find_dataset(config, trajectory).statistics
        # Zeros have no scale of their own, so upstream's stays the raw field's.
        changed = (each for each in binding.channels + binding.constants if each.transform not in _KEEP_THEIR_SCALE)
        # The usual file has the changes from frame to frame, whatever the stride. Another is there to suit the run.
        step = 1 if file in (None, FILE) else stride
        return Measure(file, tuple((each.name, each.transform) for each in changed), step)

    first = data[0]
    statistics = training_statistics(data, measure_of) if training else first.dataset.measured(measure_of(first))
    sizes = {"mean": "mean", "std": "std"} if config.centred else {"std": "rms"}
    changes = {f"delta_{key}": f"{kind}_delta" for key, kind in sizes.items()}
    if by_sample:  # a history of zeros has no size of its own to go by
        sizes, changes = {"std": "rms"}, {}
    return dataclasses.replace(
        binding,
        channels=_scaled(config, binding.channels, sizes | changes, statistics or {}, first),
        constants=_scaled(config, binding.constants, sizes, statistics or {}, first),
    )


def unscaled_binding(config: Conventions, trajectory: Trajectory) -> Binding:
    """All of the trajectory's fields with their transforms, whether or not the field map has them."""
    if trajectory.names is None:
        raise InputError(f"{trajectory.source} has no field names, by which this model treats its fields; pass names=")
    if trajectory.constant_names is None and trajectory.constant_fields is not None:
        raise InputError(f"{trajectory.source} has constant fields without names; pass constant_names=")
    transforms = dict(config.transforms + find_dataset(config, trajectory).transforms)

    def channels(names: Sequence[str]) -> tuple[Channel, ...]:
        field_of = {name: field.name for field in group_fields(config, names, trajectory) for name in field.components}
        return tuple(
            Channel(name=name, transform=transforms.get(field_of[name]) or _implied_transform(config, name))
            for name in names
        )

    varying = channels(trajectory.names)
    if erased := [channel.name for channel in varying if channel.transform == "zeros_like"]:
        raise InputError(f"this model replaces {listing(erased)} by zeros, so it cannot forecast it")
    return Binding(channels=varying, constants=channels(trajectory.constant_names or ()))


def log_transforms(binding: Binding) -> None:
    for channel in binding.channels + binding.constants:
        if channel.transform != "identity":
            log.info("As in the checkpoint's training, the network sees %s(%s)", channel.transform, channel.name)


def _implied_transform(config: Conventions, name: str) -> Transform:
    """A field that the checkpoint knows only as its logarithm can only be meant so."""
    known = dict(config.fields) if isinstance(config, WalrusConfig) else {}
    return "log10" if name not in known and f"log10_{name}" in known else "identity"


def _scaled(
    config: Conventions, channels: Sequence[Channel], kinds: dict[str, str], statistics: Statistics, data: Trajectory
) -> tuple[Channel, ...]:
    """`kinds` names the statistic behind each attribute of a channel."""
    by_name = {channel.name: channel for channel in channels}
    for field, (key, kind) in itertools.product(group_fields(config, list(by_name), data), kinds.items()):
        if not set(field.components) <= set(statistics.get(kind, {})):
            transform = by_name[next(iter(field.components))].transform
            raise InputError(_lacking(config, data, kind, field.name, transform))
        value = _shared(field, statistics[kind])
        if config.relative and key.endswith("std"):
            value = usable_scale(
                value, _shared(field, dict.fromkeys(field.components, 0.0) | statistics.get("rms", {}))
            )
        change: dict[str, Any] = {key: value if key.endswith("mean") else value or config.epsilon}
        by_name |= {name: dataclasses.replace(by_name[name], **change) for name in field.components}
    return tuple(by_name.values())


def _shared(field: Field, values: dict[str, float]) -> float:
    """All components share one value, so that rotating a vector changes no scale. Upstream treats means alike."""
    if field.name in field.components:
        return values[field.name]
    return math.sqrt(sum(values[name] ** 2 for name in field.components) / (len(field.components) + len(field.zeros)))


def _lacking(config: Conventions, data: Trajectory, kind: str, field: str, transform: Transform) -> str:
    raw = transform in _KEEP_THEIR_SCALE
    file = find_dataset(config, data).statistics or (FILE if raw else None)
    return (
        f"this model is normalised by its dataset's statistics, but {data.source} has no {kind} for "
        f"{field if raw else f'{transform}({field})'}; "
        f"open it from a dataset folder with {f'{file} or ' if file else ''}a train split"
    )
