"""Which symmetries apply to a dataset, and drawing them."""

import functools
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from typing import Literal

import numpy as np

from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import parse, shipped
from jaxretro.core.cells import cell_widths
from jaxretro.core.components import components, find_tensors, lone_channels
from jaxretro.core.symmetries import Symmetries
from jaxretro.core.trajectory import Boundary, Trajectory
from jaxretro.data.symmetry import Symmetry, channels_of, tensors

_DRAWS_PER_COPY = 16
_COMPONENT = re.compile(
    r"[uvw](o|\d+|_\w+|_?(vel|wind)\w*)?|([uvb]|vel|velocity)[xyz123]|\w+_[xyzuvw012]|\w*(east|north|up)ward\w*",
    re.IGNORECASE,
)
_PSEUDOSCALAR = re.compile(r"\w*vort|omega|zeta|psi|curl|stream_?function|helicity", re.IGNORECASE)


Augment = Literal["symmetries", "none", "upstream", "rotations"] | Symmetries

_NAMED = {
    "none": Symmetries(),
    "upstream": Symmetries(flips="all", rolls="all", swaps="equal"),
    "rotations": Symmetries(flips="all", swaps="all"),
}


@dataclass(frozen=True)
class Augmentation:
    """The flips and swaps that a trajectory may take, the identity first, and the old axes that may roll.

    `repeats` gives, for an axis that rolls only by whole periods, how many of those it holds.
    """

    orientations: tuple[Symmetry, ...]
    rolled: tuple[int, ...]
    repeats: tuple[tuple[int, int], ...] = ()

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
        grid, units = trajectory.grid, self.roll_units(trajectory.grid)
        rolls = (
            units[old] * int(own.integers(grid[old] // units[old])) if old in self.rolled else 0 for old in chosen.order
        )
        return replace(chosen, rolls=tuple(rolls))

    def roll_units(self, grid: Sequence[int]) -> list[int]:
        """The least shift along each axis, on this or a coarser grid; its whole length if it does not roll."""
        repeats = {axis: grid[axis] for axis in self.rolled} | dict(self.repeats)
        return [size // math.gcd(size, repeats.get(axis, 1)) for axis, size in enumerate(grid)]

    def within(self, trajectory: Trajectory, names: Sequence[str] | None) -> "Augmentation":
        """Those that keep the grid and the boundaries, and turn the channels `names` into each other."""

        def is_closed(symmetry: Symmetry) -> bool:
            if names is None or trajectory.names is None:
                return True
            sources, _ = symmetry.channels(trajectory.names, trajectory.axes)
            return all(trajectory.names[sources[trajectory.names.index(name)]] in names for name in names)

        outline = trajectory.grid, trajectory.boundaries
        kept = (each for each in self.orientations if each.outline(trajectory) == outline and is_closed(each))
        return replace(self, orientations=tuple(kept))

    def generators(self, trajectory: Trajectory) -> Iterator[tuple[str, Symmetry]]:
        """Single flips, swaps and rolls that keep the grid, each with its name."""
        axes, grid, identity = trajectory.axes, trajectory.grid, self.orientations[0]
        for each in self.orientations:
            moved = [axes[new] for new, old in enumerate(each.order) if new != old]
            if sum(each.flips) == 1 and not moved:
                yield f"a flip of {axes[each.flips.index(True)]}", each
            elif len(moved) == 2 and not any(each.flips) and each.outline(trajectory)[0] == grid:
                yield f"a swap of {' and '.join(moved)}", each
        for axis, unit in enumerate(self.roll_units(grid)):
            # The least shift shows a short period, and a long one a slow trend.
            for shift in sorted({unit, unit * (grid[axis] // unit * 3 // 8)} - {0, grid[axis]}):
                rolls = tuple(shift * (other == axis) for other in range(len(grid)))
                yield f"a roll of {axes[axis]} by {shift}", replace(identity, rolls=rolls)

    def copies(self, trajectory: Trajectory, count: int, number: int) -> list[Trajectory]:
        """Up to `count` different ones. They follow from the trajectory's `number`, and not from a run's seed."""
        rng, drawn = np.random.default_rng(number), dict[Symmetry, None]()
        for _ in range(1 if self.is_trivial else _DRAWS_PER_COPY * count):
            drawn[self.draw(trajectory, rng)] = None
            if len(drawn) == count:
                break
        return [symmetry(trajectory) for symmetry in drawn]


def augmentation_for(augment: Augment, trajectory: Trajectory) -> Augmentation:
    axes, grid, ends = trajectory.axes, trajectory.grid, trajectory.boundaries or ()
    names = trajectory.names and trajectory.names + (trajectory.constant_names or ())
    declared = trajectory.dataset.symmetries or _true_symmetries(trajectory.dataset.name, names, axes)
    chosen = declared if augment == "symmetries" else _NAMED[augment] if isinstance(augment, str) else augment
    if not (chosen.flips or chosen.rolls or chosen.swaps != "none"):
        return _augmentation(Symmetries(), axes, grid)
    # What the fields are does not depend on which symmetries are chosen.
    keys = ("periods", "pseudoscalars", "vectors")
    facts = {key: getattr(declared, key) for key in keys if getattr(chosen, key) == getattr(Symmetries(), key)}
    chosen, widths = replace(chosen, **facts), dict(zip(axes, cell_widths(trajectory), strict=True))
    mirrored = [axis for axis, each in widths.items() if each is None or np.allclose(each, each[::-1], 1e-2)]
    periodic = [axis for axis, pair in zip(axes, ends, strict=False) if set(pair) == {Boundary.PERIODIC}]
    flips = _chosen_axes("flip", chosen.flips, "symmetrically spaced", mirrored, trajectory)
    even = [axis for axis in periodic if widths[axis] is None]
    rolls = _chosen_axes("roll", chosen.rolls, "evenly spaced periodic", even, trajectory)
    for axis, period in chosen.periods:
        if axis not in axes or grid[axes.index(axis)] % period:
            raise InputError(
                f"symmetries give {axis} a period of {period} cells, which must divide the length of an axis; "
                f"{trajectory.source} has {listing(f'{name}: {size}' for name, size in zip(axes, grid, strict=True))}"
            )
    if flips or chosen.swaps != "none":
        _require_known_fields(chosen, names, trajectory)
        if augment == "symmetries" and trajectory.dataset.symmetries:
            require_parities(declared, trajectory)
    return _augmentation(replace(chosen, flips=flips, rolls=rolls), axes, grid)


def describe_symmetries(trajectory: Trajectory, augment: Augment = "symmetries") -> str:
    """Those that apply, in words."""
    group, axes = augmentation_for(augment, trajectory), trajectory.axes
    if group.is_trivial:
        return "none" + ", as the dataset declares no symmetries" * (augment == "symmetries")
    units, declared = group.roll_units(trajectory.grid), group.orientations[0].declared
    rolled = [axes[axis] + f" (by {units[axis]} cells)" * (units[axis] > 1) for axis in group.rolled]
    swaps = any(each.order != group.orientations[0].order for each in group.orientations)
    parts = {"rolls along": rolled, "flips of": declared.flips, "swaps of": ["axes"] * swaps}
    parts["mirrors negate"] = (declared.pseudoscalars or ()) * (len(group.orientations) > 1)
    return "; ".join(f"{what} {listing(names)}" for what, names in parts.items() if names)


def _chosen_axes(
    verb: str, named: tuple[str, ...] | Literal["all"], kind: str, possible: list[str], trajectory: Trajectory
) -> tuple[str, ...]:
    if named != "all" and (wrong := [axis for axis in named if axis not in possible]):
        raise InputError(
            f"symmetries cannot {verb} {listing(wrong)} of {trajectory.source}, "
            f"whose {kind} axes are {listing(possible)}"
        )
    return tuple(possible) if named == "all" else named


def _require_known_fields(symmetries: Symmetries, names: tuple[str, ...] | None, trajectory: Trajectory) -> None:
    """A vector that is taken for scalars would be turned into a flow that cannot be."""
    axes, source = trajectory.axes, trajectory.source
    if names is None:
        raise InputError(f"{source} has no field names, so a symmetry cannot tell its vectors; pass names=")
    vectors, odd = symmetries.vectors or (), symmetries.pseudoscalars or ()
    parts = [name for vector in vectors for name in vector]
    unknown = [x for x in parts if x not in names] + [x for x in odd if not channels_of(x, names)]
    if unknown:
        raise InputError(f"symmetries name {listing(unknown)}, but {source} has {listing(names, 99)}")
    if any(len(set(vector)) != len(axes) for vector in vectors):
        raise InputError(f"each of the symmetries' vectors must list one component for each of {listing(axes)}")
    whole = {name for tensor in tensors(names, axes, symmetries) for name in tensor}
    endings, lone = (*components("", axes, 1), *components("", axes, 2)), [x for x in names if x not in whole]
    if parts := [name for name in lone if name.endswith(endings) and name not in odd]:
        raise InputError(f"a symmetry cannot turn {listing(parts)} of {source} without all other components")


def require_parities(declared: Symmetries, trajectory: Trajectory) -> None:
    """Some names suggest a vector or a pseudoscalar, but do not prove one: u and v are also concentrations."""
    axes, source = trajectory.axes, trajectory.source
    names = (*(trajectory.names or ()), *(trajectory.constant_names or ()))
    whole = {name for tensor in tensors(names, axes, declared) for name in tensor}
    whole |= {name for field in declared.pseudoscalars or () for name in channels_of(field, names)}
    parts = [name for name in names if name not in whole and _COMPONENT.fullmatch(name)]
    if declared.vectors is None and len(parts) >= min(len(axes), 2):
        if len(parts) == len(axes):  # u goes with x or the longitude, which files often store last
            usual = sorted(axes, key=lambda axis: "x" if "lon" in axis else "y" if "lat" in axis else axis.lower())
            parts = [sorted(parts)[usual.index(axis)] for axis in axes]
        raise InputError(
            f"to flip or swap {source}, say whether {listing(parts)} make{'s' * (len(parts) == 1)} a vector: "
            f"under symmetries, write `vectors: [[{', '.join(parts)}]]` with the components along {listing(axes)} "
            "in that order, or `vectors: []`"
        )
    if declared.pseudoscalars is None and (odd := list(filter(_PSEUDOSCALAR.match, names))):
        raise InputError(
            f"to flip or swap {source}, say whether a mirror negates {listing(odd)}: under symmetries, write "
            f"`pseudoscalars: [{', '.join(odd)}]`, or `pseudoscalars: []`"
        )


@functools.cache
def _augmentation(symmetries: Symmetries, axes: tuple[str, ...], grid: tuple[int, ...]) -> Augmentation:
    orders = list(itertools.permutations(range(len(axes))))[: 1 if symmetries.swaps == "none" else None]
    orientations = [
        Symmetry(order, flips, (0,) * len(axes), symmetries)
        for order in orders
        if symmetries.swaps == "all" or tuple(grid[old] for old in order) == grid
        for flips in itertools.product(*((False, True) if axes[old] in symmetries.flips else (False,) for old in order))
    ]
    rolled = tuple(map(axes.index, symmetries.rolls))
    periods = {axes.index(axis): period for axis, period in symmetries.periods if axis in symmetries.rolls}
    return Augmentation(tuple(orientations), rolled, tuple((axis, grid[axis] // periods[axis]) for axis in periods))


@functools.cache
def _true_symmetries(dataset: str, names: tuple[str, ...] | None, axes: tuple[str, ...]) -> Symmetries:
    """The table is about The Well's own sets, whatever else goes by their names."""
    if names and axes in (("x", "y"), ("x", "z")):
        fields = {*lone_channels(names, axes), *(field for field, _ in find_tensors(names, axes))}
        for pattern, row in shipped("symmetries").items():
            if fnmatch(dataset, pattern) and fields <= set(row["fields"]):
                known = parse(Symmetries, row["symmetries"], "symmetries")
                return replace(known, flips=axes[1:]) if known.flips == ("y",) else known
    return Symmetries()
