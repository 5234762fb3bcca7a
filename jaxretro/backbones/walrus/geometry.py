"""How a grid becomes tokens: strides, padding, boundary flags and jitter."""

from dataclasses import dataclass
from functools import reduce

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxretro._util.errors import InputError, by, listing
from jaxretro.backbones.walrus.config import WalrusConfig
from jaxretro.core.origins import lacking_boundaries
from jaxretro.core.trajectory import Boundary, Trajectory

#: The sides of the outer and the inner kernel. They are fixed, and a patch size only chooses their strides.
KERNELS = (8, 4)
_STRIDES = {1: (1, 1), 2: (2, 1), 4: (2, 2), 8: (4, 2), 12: (6, 2), 16: (4, 4), 24: (6, 4), 32: (8, 4)}
_UPSTREAM_PATCHES = (1, 4, 8, 12, 16, 24, 32)


@dataclass(frozen=True)
class Axis:
    """An axis longer than 1. `slot` says which of the weights' three axes it is."""

    slot: int
    length: int
    ends: tuple[Boundary, Boundary]
    patch: int
    jitter: bool
    #: Whether jitter turns the whole periodic axis, or like any other axis moves its padded copy within a patch.
    turns_whole: bool

    @property
    def periodic(self) -> bool:
        return self.ends[0] == Boundary.PERIODIC

    @property
    def strides(self) -> tuple[int, int]:
        return _STRIDES[self.patch]

    @property
    def overlap(self) -> int:
        """How far the cells that a token sees reach past its patch, on each side."""
        return (KERNELS[0] + (KERNELS[1] - 1) * self.strides[0] - self.patch) // 2

    @property
    def padding(self) -> int:
        return self.overlap + (self.patch // 2 if self.jitter and not self.periodic else 0)

    @property
    def padded_length(self) -> int:
        return self.length + 2 * self.padding

    @property
    def tokens(self) -> int:
        return (self.padded_length - 2 * self.overlap) // self.patch

    def roll(self, draw: Int[Array, ""]) -> Int[Array, ""]:
        """Wraps any integer into the shifts that jitter may make. One that is among them stays as it is."""
        if self.patch == 1 or not self.jitter:
            most = 0
        elif self.turns_whole:
            most = self.length // 2 - 1 if self.periodic else self.padding - 1
        else:
            most = self.patch // 2 - 1
        return (draw + most) % (2 * most + 1) - most

    def sources(self, draw: Int[Array, ""]) -> Int[Array, " padded"]:
        """The cell that each padded position shows. Past a boundary it is below 0, or `length` and above."""
        shifted = jnp.arange(self.padded_length) - self.roll(draw)
        cells = (shifted if self.periodic and self.turns_whole else shifted % self.padded_length) - self.padding
        return cells % self.length if self.periodic else cells

    def places(self, draw: Int[Array, ""]) -> Int[Array, " cell"]:
        """The padded position of each cell."""
        shifted = jnp.arange(self.length) + self.roll(draw)
        if self.periodic and self.turns_whole:
            return shifted % self.length + self.padding
        return (shifted + self.padding) % self.padded_length


def read_axes(config: WalrusConfig, trajectory: Trajectory) -> tuple[Axis, ...]:
    """Refuses a grid that the network cannot take, naming those that it can."""
    grid, source = trajectory.grid, trajectory.source
    slots = [slot for slot, length in enumerate(grid) if length > 1]
    if len(slots) < 2:
        raise InputError(f"{source} has a {by(grid)} grid, but Walrus needs two or three axes longer than 1")
    if (config.forced_dimension or len(slots)) not in config.dimensions:
        raise InputError(f"{source} is {len(slots)}D, but this Walrus has no encoder and decoder for that")
    if trajectory.boundaries is None:
        raise lacking_boundaries(trajectory, "Walrus")
    if any(low != high == Boundary.PERIODIC for low, high in trajectory.boundaries):
        raise InputError(f"{source} has an axis that is periodic at its high end only")
    patches = _patches(config, [grid[slot] for slot in slots], f"{source} has a {by(grid)} grid")
    return tuple(
        Axis(slot, grid[slot], trajectory.boundaries[slot], patch, config.jitter, config.periodic_jitter == "axis")
        for slot, patch in zip(slots, patches, strict=True)
    )


def _patches(config: WalrusConfig, lengths: list[int], problem: str) -> list[int]:
    if config.patch is None:
        tokens = 32 if len(lengths) == 2 else 16
        sizes = [tokens * patch for patch in _UPSTREAM_PATCHES]
        if not set(lengths) <= set(sizes):
            raise InputError(
                f"{problem}, but in {len(lengths)}D this Walrus takes the lengths {listing(sizes)}. "
                "For others choose a patch size, with convert's --patch or retrofit's model.patch="
            )
        return [length // tokens for length in lengths]
    patches: list[int] = [config.patch] * len(lengths) if isinstance(config.patch, int) else list(config.patch)
    if len(patches) != len(lengths) or any(length % patch for length, patch in zip(lengths, patches, strict=True)):
        raise InputError(f"{problem}, but this Walrus needs {len(patches)} axes that are multiples of {by(patches)}")
    return patches


def pad(
    fields: Float[Array, "frame *space channel"], axes: tuple[Axis, ...], draws: Int[Array, " _"]
) -> Float[Array, "frame *padded channel+3"]:
    """Pads and jitters, and appends the flags for the inside, walls and open ends."""
    inside: list[Array] = []
    flags: dict[Boundary, list[Array]] = {Boundary.WALL: [], Boundary.OPEN: []}
    for index, axis in enumerate(axes, 1):
        cells = axis.sources(draws[index - 1])
        fields = jnp.take(fields, cells, index, mode="clip")
        cells = jnp.expand_dims(cells, [other for other in range(fields.ndim) if other != index])
        inside.append((cells >= 0) & (cells < axis.length))
        if not axis.periodic:
            flags[axis.ends[0]].append((cells < 0).astype(jnp.float32))
            flags[axis.ends[1]].append((cells >= axis.length).astype(jnp.float32))
    is_inside = reduce(jnp.logical_and, inside)
    marks = (is_inside, sum(flags[Boundary.WALL]), sum(flags[Boundary.OPEN]))
    channels = [jnp.broadcast_to(mark, (*fields.shape[:-1], 1)).astype(jnp.float32) for mark in marks]
    return jnp.concatenate([jnp.where(is_inside, fields, 0), *channels], axis=-1)


def crop(
    padded: Float[Array, "frame *padded channel"], axes: tuple[Axis, ...], draws: Int[Array, " _"]
) -> Float[Array, "frame *space channel"]:
    """Undoes the padding and the jitter."""
    for index, axis in enumerate(axes, 1):
        padded = jnp.take(padded, axis.places(draws[index - 1]), index, mode="clip", unique_indices=True)
    return padded
