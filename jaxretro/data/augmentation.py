"""Which symmetries training may apply to a dataset, and drawing them."""

import functools
import itertools
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from typing import Literal

import numpy as np

from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import parse, shipped
from jaxretro.core.components import components, find_tensors, lone_channels
from jaxretro.core.symmetries import Symmetries
from jaxretro.core.trajectory import Boundary, Trajectory
from jaxretro.data.symmetry import Symmetry

_DRAWS_PER_COPY = 16


Augment = Literal["symmetries", "none", "upstream", "rotations"] | Symmetries

_NAMED = {
    "none": Symmetries(),
    "upstream": Symmetries(flips="all", rolls="all", swaps="equal"),
    "rotations": Symmetries(flips="all", swaps="all"),
}


@dataclass(frozen=True)
class Augmentation:
    """The flips and swaps that a trajectory may take, the identity first, and the old axes that may roll."""

    orientations: tuple[Symmetry, ...]
    rolled: tuple[int, ...]

    @property
    def is_trivial(self) -> bool:
        return len(self.orientations) == 1 and not self.rolled

    def draw(self, trajectory: Trajectory, own: np.random.Generator, shared: float | None = None) -> Symmetry:
        """Samples with the same `shared`, uniform on [0, 1), get the same grid and boundaries, and so fit one batch."""
        choices = self.orientations
        if shared is not None:
            outline = choices[int(shared * len(choices))].outline(trajectory)
            choices = tuple(choice for choice in choices if choice.outline(trajectory) == outline)
        chosen = choices[own.integers(len(choices))]
        rolls = (int(own.integers(trajectory.grid[old])) if old in self.rolled else 0 for old in chosen.order)
        return replace(chosen, rolls=tuple(rolls))

    def copies(self, trajectory: Trajectory, count: int, number: int) -> list[Trajectory]:
        """Up to `count` different ones. They follow from the trajectory's `number`, and not from a run's seed."""
        rng, drawn = np.random.default_rng(number), dict[Symmetry, None]()
        for _ in range(1 if self.is_trivial else _DRAWS_PER_COPY * count):
            drawn[self.draw(trajectory, rng)] = None
            if len(drawn) == count:
                break
        return [symmetry(trajectory) for symmetry in drawn]


def augmentation_for(augment: Augment, trajectory: Trajectory) -> Augmentation:
    axes, ends = trajectory.axes, trajectory.boundaries or ()
    periodic = tuple(axis for axis, pair in zip(axes, ends, strict=False) if set(pair) == {Boundary.PERIODIC})
    names = trajectory.names and trajectory.names + (trajectory.constant_names or ())
    if augment == "symmetries":
        augment = _true_symmetries(trajectory.dataset.name, names, axes)
    elif isinstance(augment, str):
        augment = _NAMED[augment]
    for kind, named, possible in [("flip", augment.flips, axes), ("roll", augment.rolls, periodic)]:
        if named != "all" and (wrong := [axis for axis in named if axis not in possible]):
            raise InputError(
                f"augment cannot {kind} {listing(wrong)} of {trajectory.source}, "
                f"whose {'periodic ' * (kind == 'roll')}axes are {listing(possible)}"
            )
    if augment.flips or augment.swaps != "none":
        if names is None:
            raise InputError(f"{trajectory.source} has no field names, so augment cannot tell its vectors; pass names=")
        endings = (*components("", axes, 1), *components("", axes, 2))
        if parts := [name for name in lone_channels(names, axes) if name.endswith(endings)]:
            raise InputError(
                f"augment cannot turn {listing(parts)} of {trajectory.source} without all other components"
            )
    return _augmentation(augment, axes, trajectory.grid, periodic)


@functools.cache
def _augmentation(
    symmetries: Symmetries, axes: tuple[str, ...], grid: tuple[int, ...], periodic: tuple[str, ...]
) -> Augmentation:
    flipped = axes if symmetries.flips == "all" else symmetries.flips
    rolled = periodic if symmetries.rolls == "all" else symmetries.rolls
    orders = list(itertools.permutations(range(len(axes))))[: 1 if symmetries.swaps == "none" else None]
    orientations = [
        Symmetry(order, flips, (0,) * len(axes))
        for order in orders
        if symmetries.swaps == "all" or tuple(grid[old] for old in order) == grid
        for flips in itertools.product(*((False, True) if axes[old] in flipped else (False,) for old in order))
    ]
    return Augmentation(tuple(orientations), tuple(map(axes.index, rolled)))


@functools.cache
def _true_symmetries(dataset: str, names: tuple[str, ...] | None, axes: tuple[str, ...]) -> Symmetries:
    """The table is about The Well's own sets, whatever else goes by their names."""
    if names and axes == ("x", "y"):
        fields = {*lone_channels(names, axes), *(field for field, _ in find_tensors(names, axes))}
        for pattern, row in shipped("symmetries").items():
            if fnmatch(dataset, pattern) and fields <= set(row["fields"]):
                return parse(Symmetries, row["symmetries"], "symmetries")
    return Symmetries()
