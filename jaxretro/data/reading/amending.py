"""Adding to what a file holds what its description says, alike for every layout."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxretro._util.errors import InputError, listing
from jaxretro.core.components import components, find_tensors
from jaxretro.core.trajectory import Boundaries, Boundary
from jaxretro.data.reading.arrays import Store
from jaxretro.data.reading.contents import MASK_NAMES, DataFile, Field, channels_of
from jaxretro.data.reading.folders import matches
from jaxretro.data.reading.layout import Layout


def amended(file: DataFile, layout: Layout, store: Store | None, label: str) -> DataFile:
    """`label` is the file's path from the dataset's folder."""
    axes = layout.axes or tuple(file.coordinates)
    if sorted(axes) != sorted(file.coordinates):
        raise InputError(f"`axes` lists {listing(axes)}, but the fields have {listing(file.coordinates)}")
    fields, attributes = list(file.fields), file.attributes
    if layout.chosen:
        pairs = [pair for new, old in layout.chosen.items() for pair in _choose(file, new, old)]
        fields = [field for field, _ in pairs]
        renamed = (each for field, old in pairs for each in zip(field.channels, old, strict=True))
        attributes = {key: attributes.get(key, {}) for key in (*axes, "time")} | {
            new: attributes.get(old, {}) for new, old in renamed
        }
    channels = channels_of(fields)
    if twice := sorted({name for name in channels if channels.count(name) > 1}):
        raise InputError(f"two channels are called {listing(twice)}; name them apart in `channels` or `fields`")
    if not any(field.time_varying for field in fields):
        raise InputError(f"none of the fields {listing(channels)} varies in time")
    scalars, varying_scalars = _scalars(file, layout, store, label)
    time = file.time
    if isinstance(layout.time, float):
        time = np.broadcast_to(layout.time * np.arange(file.frames), (file.trajectories, file.frames))
    return dataclasses.replace(
        file,
        name=layout.name or file.name,
        coordinates=_coordinates(file, axes, layout),
        time=time,
        boundaries=_boundaries(file, axes, layout.boundaries),
        fields=tuple(fields),
        scalars=scalars,
        varying_scalars=varying_scalars,
        attributes=_attributes(attributes, layout, fields, (*axes, "time", *scalars, *varying_scalars)),
        masks=_masks(file, layout.mask),
        solid_where=(layout.mask and ("zero" if layout.mask.startswith("not ") else "nonzero")) or None,
        fill_value=layout.fill_value,
    )


def _choose(file: DataFile, new: str, old: str) -> Iterator[tuple[Field, Sequence[str]]]:
    """The fields that `old` names, as they are called now, each with the names that its channels had."""
    channels, axes = channels_of(file.fields), list(file.coordinates)
    named = [field for field in file.fields if field.name == old] or [f for f in file.fields if f.array.key == old]
    if len(named) == 1 and all(each.startswith(named[0].name) for each in named[0].channels):
        (field,) = named
        renamed = tuple(new + each.removeprefix(field.name) for each in field.channels)
        yield dataclasses.replace(field, name=new, channels=renamed), field.channels
        return
    order = dict(find_tensors(channels, axes)).get(old)
    if order is None and old not in channels:
        raise InputError(f"`fields` names {old}, but the fields are {listing(channels, 40)}")
    for channel in [old] if old in channels else components(old, axes, order or 0):
        field = next(field for field in file.fields if channel in field.channels)
        name, pick = new + channel.removeprefix(old), field.picks[field.channels.index(channel)]
        yield dataclasses.replace(field, name=name, order=0, channels=(name,), picks=(pick,)), [channel]


def _masks(file: DataFile, mask: str | None) -> tuple[Field, ...]:
    lone = [field for field in file.constant if len(field.channels) == 1]
    if mask is None:
        return tuple(field for field in lone if MASK_NAMES.search(field.name))
    if not (named := [field for field in lone if mask.removeprefix("not ") in (field.name, field.array.key)]):
        raise InputError(
            f"`mask` names {mask.removeprefix('not ')}, but must be a field that is constant in time; "
            f"those are {listing(field.name for field in lone)}"
        )
    return (named[0],)


def _coordinates(file: DataFile, axes: Sequence[str], layout: Layout) -> dict[str, np.ndarray]:
    _require_known("coordinates", layout.coordinates, axes)
    coordinates = {axis: file.coordinates[axis] for axis in axes}
    for axis, given in layout.coordinates.items():
        if not isinstance(given, str):
            size = coordinates[axis].shape[1]
            points = given * np.arange(size) if isinstance(given, float) else np.array(given)
            if len(points) != size:
                raise InputError(f"`coordinates` gives {len(points)} points for {axis}, but the fields have {size}")
            coordinates[axis] = np.broadcast_to(points, coordinates[axis].shape)
    return coordinates


def _boundaries(file: DataFile, axes: Sequence[str], given: Any) -> Sequence[Boundaries] | None:
    own = [dict(zip(file.coordinates, ends, strict=True)) for ends in file.boundaries or ()]
    if given is None:
        return file.boundaries and [tuple(ends[axis] for axis in axes) for ends in own]
    if not isinstance(given, Mapping):
        entries = [given] * len(axes) if isinstance(given, str) or not hasattr(given, "__len__") else list(given)
        if len(entries) != len(axes):
            raise InputError(f"`boundaries` has {len(entries)} entries, but needs one for each of {listing(axes)}")
        given = dict(zip(axes, entries, strict=True))
    _require_known("boundaries", given, axes)
    if not own and (lacking := [axis for axis in axes if axis not in given]):
        raise InputError(f"`boundaries` lacks {listing(lacking)}")
    told = {}
    for axis, entry in given.items():
        pair = [Boundary.parse(end) for end in (entry if isinstance(entry, list | tuple) else [entry] * 2)]
        if len(pair) != 2 or pair.count(Boundary.PERIODIC) == 1:
            raise InputError(f"`boundaries` must give {axis} one type, or a [low, high] pair of wall and open")
        told[axis] = pair[0], pair[1]
    return [tuple((ends | told)[axis] for axis in axes) for ends in own or [{}]] * (1 if own else file.trajectories)


def _scalars(
    file: DataFile, layout: Layout, store: Store | None, label: str
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    constant, varying = dict(file.scalars), dict(file.varying_scalars)
    for name, given in layout.scalars.items():
        values: Any = given
        if isinstance(given, dict):
            if not (found := [each for pattern, each in given.items() if matches(label, pattern)]):
                raise InputError(f"the scalar {name} is given for {listing(given)}, and none of those is {label}")
            values = found[0]
        if isinstance(values, str):
            key = values.removesuffix("?")
            if key in file.varying_scalars:
                varying[name] = varying.pop(key, file.varying_scalars[key])
                continue
            if key in file.scalars:
                values = constant.pop(key, file.scalars[key])
            elif store and key in store.arrays:
                values = store.arrays[key].whole()
            elif store and key in store.attributes:
                values = store.attributes[key]
            elif values.endswith("?"):
                continue
            else:
                raise InputError(f"the scalar {name} is to come from {key}, which is no array or attribute of the file")
        varying.pop(name, None)
        if values is None:
            constant.pop(name, None)
            continue
        values = np.ravel(values)
        if values.dtype.kind not in "biuf" or len(values) not in (1, file.trajectories):
            raise InputError(
                f"the scalar {name} must be one number, or one for each of {file.trajectories} trajectories"
            )
        constant[name] = np.broadcast_to(values.astype(np.float32), file.trajectories)
    return constant, varying


def _attributes(
    own: Mapping[str, dict[str, str]], layout: Layout, fields: Sequence[Field], others: Sequence[str]
) -> dict[str, dict[str, str]]:
    """What is said of a vector or a tensor holds for its components."""
    channels, attributes = channels_of(fields), dict(own)
    for name, given in [
        *layout.attributes.items(),
        *((name, {"units": units}) for name, units in layout.units.items()),
    ]:
        owners = (
            [name] if name in (*channels, *others) else [each for each in channels if each.rpartition("_")[0] == name]
        )
        _require_known("units` or `attributes", [] if owners else [name], (*channels, *others))
        attributes |= {owner: attributes.get(owner, {}) | given for owner in owners}
    return attributes


def _require_known(key: str, names: Any, known: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in known]:
        raise InputError(f"`{key}` names {listing(unknown)}, but the choices are {listing(known, 40)}")
