"""A user's arrays as described trajectories. Shapes are checked, and no frame is read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from jaxtyping import ArrayLike, Float

from jaxretro._util.errors import InputError, by, listing
from jaxretro.core.cells import MASK, solid_under
from jaxretro.core.stored import Stored
from jaxretro.core.trajectory import Trajectory

#: The interval between frames, or each frame's time.
Times = Float[ArrayLike, "*time"]


@dataclass(frozen=True)
class _Unread(Stored):
    """One trajectory, `array[index]`. A memory map of another type than float32 would otherwise be copied whole."""

    array: Any
    index: tuple[int, ...]
    frames: range

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self.frames), *self.array.shape[len(self.index) + 1 :])

    def __getitem__(self, frames: slice) -> Self:
        return replace(self, frames=self.frames[frames])

    def read_into(self, out: np.ndarray) -> None:
        values = self.array[*self.index, self.frames.start : self.frames.stop : self.frames.step]
        with np.errstate(over="ignore"):  # what float32 cannot hold is refused as infinite
            out[...] = np.ma.filled(values.astype(np.float32), np.nan) if np.ma.isMA(values) else np.asarray(values)


@dataclass(frozen=True)
class Description:
    """What `write_well` is told of bare arrays."""

    names: Sequence[str] | None
    boundaries: Sequence[Any] | None
    scalars: Mapping[str, Any]
    time: Times | Mapping[str, Times] | None
    coordinates: Mapping[str, Float[np.ndarray, " _"]] | None
    constant_fields: Float[ArrayLike, "*space constant"] | None
    constant_names: Sequence[str] | None


def as_trajectories(splits: Mapping[str, Any], description: Description) -> dict[str, list[Trajectory]]:
    """Each split is one array, or a sequence of arrays or of trajectories."""
    scalars = {f"the scalar {name}": values for name, values in description.scalars.items()}
    for what, values in (scalars | {"time": description.time}).items():
        if isinstance(values, Mapping) and set(values) != set(splits):
            raise InputError(f"{what} is given for {listing(values)}, but the splits are {listing(splits)}")
    for name, values in description.scalars.items():
        if not isinstance(values, Mapping) and np.ndim(values) and len(splits) > 1:
            raise InputError(f"give the scalar {name} as one number, or by split: {{'train': values, ...}}")
    return {split: _split(split, data, description) for split, data in splits.items()}


def _split(split: str, data: Any, description: Description) -> list[Trajectory]:
    if isinstance(data, Trajectory) or not (hasattr(data, "shape") or isinstance(data, Sequence)):
        raise InputError(f"the {split} split must be an array, or a list of arrays or trajectories")
    entries = [] if hasattr(data, "shape") else list(data)
    if any(isinstance(entry, Trajectory) for entry in entries):
        told = [key for key, value in vars(description).items() if (value if key == "scalars" else value is not None)]
        if told:
            raise InputError(f"trajectories describe themselves, and {listing(told)} only describe arrays")
        if not all(isinstance(entry, Trajectory) for entry in entries):
            raise InputError(f"the {split} split mixes arrays and trajectories")
        return entries
    if hasattr(data, "shape"):
        _check_array(f"the {split} split", data, ("trajectory", "time"), description)
        unread = [_Unread(data, (index,), range(data.shape[1])) for index in range(data.shape[0])]
    else:
        try:
            arrays = [entry if hasattr(entry, "shape") else np.asarray(entry) for entry in entries]
        except ValueError as error:
            raise InputError(f"a trajectory of the {split} split is made of lists of unequal lengths") from error
        for index, array in enumerate(arrays):
            _check_array(f"trajectory {index} of the {split} split", array, ("time",), description)
        unread = [_Unread(array, (), range(array.shape[0])) for array in arrays]
    scalars = {name: _per_trajectory(name, values, split, len(unread)) for name, values in description.scalars.items()}
    return [
        Trajectory(
            fields,
            names=description.names,
            boundaries=description.boundaries,
            scalars={name: values[index] for name, values in scalars.items()},
            constant_fields=description.constant_fields,
            constant_names=description.constant_names,
            solid=_solid(fields, description),
            time=_times(_of_split(description.time, split), fields.shape[0]),
            coordinates=description.coordinates,
            source=f"trajectory {index} of the {split} split",
        )
        for index, fields in enumerate(unread)
    ]


def _solid(fields: _Unread, description: Description) -> np.ndarray | None:
    names = list(description.constant_names or ())
    constants = np.asarray(description.constant_fields if MASK in names else ())
    if constants.shape != (*fields.shape[1:-1], len(names)) or not fields.frames:
        return None
    return solid_under(constants[..., names.index(MASK)], np.isnan(fields[:1])[0].sum(axis=-1) > 0)


def _check_array(source: str, array: Any, leading: tuple[str, ...], description: Description) -> None:
    """A shape alone cannot tell one 2D trajectory from several in 1D, so the boundaries give the number of axes."""
    names, boundaries, shape = description.names, description.boundaries, tuple(array.shape)
    if names is None or isinstance(names, str):
        raise InputError("pass names=, a list with one name for each channel")
    if boundaries is None or isinstance(boundaries, str) or not 1 <= len(boundaries) <= 3:
        raise InputError(
            "pass boundaries=, a list with one entry for each of the 1 to 3 space axes, such as ['periodic', 'wall']"
        )
    if np.iscomplexobj(array) or (isinstance(array, np.ndarray) and array.dtype.kind in "OSUMm"):
        raise InputError(f"{source} holds {array.dtype}, but fields are real numbers")
    axes = (*leading, *"xyz"[: len(boundaries)], "channel")
    if len(shape) == len(axes) and shape[-1] == len(names):
        return
    hint = ""
    if len(shape) == len(axes) and shape[len(leading)] == len(names):
        hint = f"; if its channels come before space, use np.moveaxis(array, {len(leading)}, -1)"
    elif len(shape) == len(axes) - 1 and shape[-1] != len(names) == 1:
        hint = "; to add the channel axis, use array[..., None]"
    elif len(shape) == len(axes) - 1 and "trajectory" in leading and shape[-1] == len(names):
        hint = "; if it is one trajectory, use [array]"
    raise InputError(
        f"{source} has shape {by(shape)}, but with {len(boundaries)} boundaries and {len(names)} names "
        f"it must be ({', '.join(axes)}) with {len(names)} channels{hint}"
    )


def _of_split(values: Any, split: str) -> Any:
    return values[split] if isinstance(values, Mapping) else values


def _per_trajectory(name: str, values: Any, split: str, count: int) -> Float[np.ndarray, " trajectory"]:
    values = np.asarray(_of_split(values, split))
    if values.shape not in ((), (count,)) or values.dtype.kind not in "biuf":
        raise InputError(f"the scalar {name} must be one number, or one for each of the {count} {split} trajectories")
    return np.broadcast_to(values, (count,))


def _times(time: Times | None, frames: int) -> Float[np.ndarray, " time"] | None:
    if time is None:
        return None
    return np.asarray(time) if np.ndim(time) else np.asarray(time) * np.arange(frames)
