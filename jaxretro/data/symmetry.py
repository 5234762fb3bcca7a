"""Flipping, swapping and rolling a trajectory's axes, with its vectors, tensors and boundaries."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float

from jaxretro.core.components import components, find_tensors
from jaxretro.core.stored import Stored
from jaxretro.core.symmetries import Symmetries
from jaxretro.core.trajectory import Boundaries, Trajectory


@dataclass(frozen=True)
class Symmetry:
    """New axis i is old axis `order[i]`, reversed if `flips[i]`, and then rolled by `rolls[i]`.

    `declared` says which fields are pseudoscalars or vectors, where their names do not.
    """

    order: tuple[int, ...]
    flips: tuple[bool, ...]
    rolls: tuple[int, ...]
    declared: Symmetries = Symmetries()  # noqa: RUF009 (frozen)

    def __call__(self, trajectory: Trajectory) -> Trajectory:
        """Frames are moved when they are read."""
        if self.order == tuple(sorted(self.order)) and not any(self.flips + self.rolls):
            return trajectory
        grid, boundaries = self.outline(trajectory)
        points = list(trajectory.coordinates.values())
        constants = trajectory.constant_names
        return Trajectory(
            _Moved(trajectory, self, (len(trajectory), *grid, trajectory.shape[-1])),
            names=trajectory.names,
            boundaries=boundaries,
            scalars=trajectory.scalars,
            constant_fields=_MovedConstants(trajectory, self, (*grid, len(constants))) if constants else None,
            constant_names=constants or None,
            solid=_MovedSolid(trajectory, self, grid) if trajectory.has_solid else None,
            varying_scalars=trajectory.varying_scalars,
            time=trajectory.time,
            coordinates={axis: points[old] for axis, old in zip(trajectory.coordinates, self.order, strict=False)},
            dataset=trajectory.dataset,
            source=trajectory.source,
        )

    def outline(self, trajectory: Trajectory) -> tuple[tuple[int, ...], Boundaries | None]:
        """The grid and the boundaries afterwards."""
        grid, ends = tuple(trajectory.grid[old] for old in self.order), trajectory.boundaries
        if ends is None:
            return grid, None
        return grid, tuple(
            (ends[old][flip], ends[old][not flip]) for old, flip in zip(self.order, self.flips, strict=True)
        )

    def channels(self, names: tuple[str, ...], axes: tuple[str, ...]) -> tuple[list[int], list[int]]:
        """Where each channel comes from, and its sign: v becomes Rv, C becomes R C R^T, and a pseudoscalar det R."""
        return _channel_map(self.order, self.flips, self.declared, names, axes)

    def move(
        self,
        frames: Float[np.ndarray, "time *old channel"],
        names: tuple[str, ...],
        axes: tuple[str, ...],
        out: Float[np.ndarray, "time *new channel"],
    ) -> None:
        sources, signs = self.channels(names, axes)
        # As one item per point: NumPy is several times slower when its inner loop is over a few channels.
        point = f"V{frames.shape[-1] * frames.itemsize}"
        points = np.ascontiguousarray(frames).view(point)[..., 0].transpose(0, *(1 + old for old in self.order))
        points = np.flip(points, tuple(1 + axis for axis, flip in enumerate(self.flips) if flip))
        halves = [_rolled_halves(length, roll) for length, roll in zip(points.shape[1:], self.rolls, strict=True)]
        for block in itertools.product(*halves):
            old, new = zip(*block, strict=True)
            out.view(point)[:, *new, 0] = points[:, *old]
        moved = {
            new: sign * out[..., old]
            for new, (old, sign) in enumerate(zip(sources, signs, strict=True))
            if old != new or sign < 0
        }
        for channel, values in moved.items():
            out[..., channel] = values


def _rolled_halves(length: int, roll: int) -> list[tuple[slice, slice]]:
    cut = length - roll
    return [(slice(cut), slice(roll, None)), (slice(cut, None), slice(roll))]


def tensors(names: Sequence[str], axes: Sequence[str], declared: Symmetries) -> list[list[str]]:
    """The components of each whole vector and tensor, row by row."""
    named = [components(field, axes, rank) for field, rank in find_tensors(names, axes)]
    return named + [list(vector) for vector in declared.vectors or () if set(vector) <= set(names)]


def channels_of(field: str, names: Sequence[str]) -> list[str]:
    """A channel's own name, or the components of a vector of that name."""
    return [name for name in names if field in (name, name.rpartition("_")[0] * (field not in names))]


@functools.cache
def _channel_map(
    order: tuple[int, ...], flips: tuple[bool, ...], declared: Symmetries, names: tuple[str, ...], axes: tuple[str, ...]
) -> tuple[list[int], list[int]]:
    sources, signs = list(range(len(names))), [1] * len(names)
    for parts in tensors(names, axes, declared):
        rank = 1 if len(parts) == len(axes) and not parts[0].endswith("_" + axes[0] * 2) else 2
        old_names = np.reshape(parts, [len(axes)] * rank)[np.ix_(*[order] * rank)].ravel()
        for new, old, flip in zip(parts, old_names, itertools.product(flips, repeat=rank), strict=True):
            sources[names.index(new)], signs[names.index(new)] = names.index(old), (-1) ** sum(flip)
    mirrors = sum(flips) + sum(first > second for first, second in itertools.combinations(order, 2))
    for name in {name for field in declared.pseudoscalars or () for name in channels_of(field, names)}:
        signs[names.index(name)] *= (-1) ** mirrors
    return sources, signs


@dataclass(frozen=True)
class _Moved(Stored):
    trajectory: Trajectory
    symmetry: Symmetry
    moved_shape: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.moved_shape

    def __getitem__(self, frames: slice) -> "_Moved":
        part = self.trajectory[frames]
        return replace(self, trajectory=part, moved_shape=(len(part), *self.shape[1:]))

    def fingerprint(self) -> str:
        return f"{self.trajectory.fingerprint()} {self.symmetry} {self.trajectory.axes}"

    def read_into(self, out: np.ndarray) -> None:
        source = self.trajectory
        self.symmetry.move(np.asarray(source.fields), source.names or (), source.axes, out)


class _MovedConstants(_Moved):
    def read_into(self, out: np.ndarray) -> None:
        source = self.trajectory
        self.symmetry.move(
            np.asarray(source.constant_fields)[None], source.constant_names or (), source.axes, out[None]
        )


class _MovedSolid(_Moved):
    def read_into(self, out: np.ndarray) -> None:
        source = self.trajectory
        self.symmetry.move(source.solid.astype(np.float32)[None, ..., None], ("",), source.axes, out[None, ..., None])
