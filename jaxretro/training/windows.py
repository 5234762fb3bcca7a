"""The training windows of some trajectories, and reading a batch of them."""

import bisect
import copy
import itertools
import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from jaxretro._util.errors import InputError
from jaxretro.core.binding import Binding
from jaxretro.core.cells import cell_weights, cell_widths
from jaxretro.core.observation import Encoded, Observation, checked_conditions
from jaxretro.core.simulator import Simulator
from jaxretro.core.spans import Spans
from jaxretro.core.trajectory import Boundary, Trajectory
from jaxretro.data.augmentation import Augment, Augmentation, augmentation_for, describe_symmetries
from jaxretro.training.latents import LatentCache

log = logging.getLogger(__name__)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Batch:
    """
    Attributes:
        bound: the binding and the history length for this batch's dataset, where they are not the simulator's own.
        unrolled: whether each window holds a history, and then the frames of several network calls.
    """

    window: Observation
    bound: tuple[Binding, int] | None = field(default=None, metadata={"static": True})
    unrolled: bool = field(default=False, metadata={"static": True})


class Place(NamedTuple):
    """Where some windows stand in a run, which decides their augmentation and strides."""

    seed: int
    step: int
    first_sample: int


class _Kind(NamedTuple):
    sim: Simulator
    augmentation: Augmentation
    dataset: str | None
    grid: tuple[int, ...]
    conditions: object
    has_solid: bool
    is_uneven: bool


@dataclass(frozen=True)
class Group:
    """Windows that can share a batch, and so a compiled step. `sim` is bound to their fields."""

    sim: Simulator
    spans: Spans
    augmentation: Augmentation
    indices: range
    #: How often it is drawn, relative to the others.
    weight: float
    #: Whether its cells differ in size.
    is_uneven: bool


class TrainingWindows:
    """Every training window of every trajectory, numbered group by group.

    Args:
        augment: the symmetries to draw from: for each window, or, where there are `copies`, for each of those.
        copies: how many fixed augmentations of each trajectory stand in for it, so that their latents can be cached.
        max_stride: a window's frames are up to this many of the simulator's steps apart.
        balance: whether each dataset is drawn equally often, rather than each window.
        by_size: whether the loss weighs cells by their size.
    """

    def __init__(
        self,
        sim: Simulator,
        data: Sequence[Trajectory],
        *,
        augment: Augment = "none",
        copies: int | None = None,
        max_stride: int = 1,
        balance: bool = False,
        by_size: bool = True,
    ) -> None:
        self.sim, self.max_stride, self.calls, self.by_size = sim, max_stride, 1, by_size
        described = {(each.dataset, each.boundaries): each for each in data}.values()
        #: In words, for the log.
        self.augmentations = "; ".join(dict.fromkeys(describe_symmetries(each, augment) for each in described))
        if sim.window_length > 1 and (broken := [each for each in data if each.gaps()]):
            log.warning(
                "Leaving out the windows that cross a gap in time, in %d trajectories. In %s, %s",
                *(len(broken), broken[0].source, broken[0].gaps()[0]),
            )
        #: Once set, batches hold its latents in place of fields.
        self.cache: LatentCache | None = None
        if copies:
            lists = (augmentation_for(augment, each).copies(each, copies, number) for number, each in enumerate(data))
            data, augment = list(itertools.chain.from_iterable(lists)), "none"
        self._kinds = _by_kind(sim, data, augment, balance)
        self.groups = _grouped(self._kinds, self.calls)
        if not self.groups:
            raise InputError("there are no trajectories to read windows from")
        for group in self.groups:
            first = group.spans[0]
            group.sim.binding.check_values(np.asarray(group.sim.binding.select(first)), first.source)

    def __len__(self) -> int:
        return self.groups[-1].indices.stop

    @property
    def trajectories(self) -> list[Trajectory]:
        return [trajectory for group in self.groups for trajectory in group.spans.trajectories]

    def unrolled(self, calls: int) -> "TrainingWindows":
        """The windows of the same trajectories that hold a forecast of several network calls."""
        for kind, trajectories in self._kinds.items():
            shortest, needed = min(trajectories, key=len), kind.sim.binding.span(window_length(kind.sim, calls))
            if len(shortest) < needed:
                raise InputError(
                    f"{shortest.source} has {len(shortest)} frames, but unroll={calls} needs {needed}; lower unroll"
                )
        longer = copy.copy(self)
        longer.calls, longer.groups = calls, _grouped(self._kinds, calls)
        return longer

    def stack(self, indices: Sequence[int], place: Place | None = None) -> Batch:
        """A batch from one group. Without a `place`, windows are as they were stored."""
        group = self.groups[bisect.bisect(self.groups, indices[0], key=lambda group: group.indices.stop)]
        chosen = [self._choose(group, index, place, sample) for sample, index in enumerate(indices)]
        windows = [trajectory[frames] for trajectory, frames in chosen]
        conditions = jax.tree.map(lambda *leaves: np.stack(leaves), *map(group.sim.conditions, windows))
        periodic: Any = np.array([_periodic_axes(window) for window in windows])
        if self.cache is None:
            solid: Any = np.stack([window.solid for window in windows]) if windows[0].has_solid else None
            is_weighted = solid is not None or (group.is_uneven and self.by_size)
            weights: Any = np.stack([_weights(window, self.by_size) for window in windows]) if is_weighted else None
            window = Observation(_read(group.sim, windows), conditions, periodic, solid, weights)
        else:
            latents: Any = np.stack([self.cache.read(trajectory)[frames] for trajectory, frames in chosen])
            window = Encoded(latents, conditions, periodic)
        bound = None if group.sim is self.sim else (group.sim.binding, group.sim.history_length)
        return Batch(window, bound, self.calls > 1)

    def _choose(self, group: Group, index: int, place: Place | None, sample: int) -> tuple[Trajectory, slice]:
        trajectory, start = group.spans.locate(index - group.indices.start)
        reach, stride = group.spans.length - 1, 1
        if place is not None and (self.max_stride > 1 or not group.augmentation.is_trivial):
            shared = np.random.default_rng([place.seed, place.step, 0]).random()
            own = np.random.default_rng([place.seed, place.step, 1 + place.first_sample + sample])
            trajectory = group.augmentation.draw(trajectory, own, shared)(trajectory)
            # Near a trajectory's end or a gap, only the strides that fit.
            fitting = (trajectory.stretch_at(start)[-1] - start) // reach if reach else 1
            stride += int(own.integers(min(self.max_stride, fitting)))
        return trajectory, slice(start, start + stride * reach + 1, stride * group.sim.time_stride)


def _by_kind(
    sim: Simulator, data: Sequence[Trajectory], augment: Augment, balance: bool
) -> dict[_Kind, list[Trajectory]]:
    bound: dict[Any, Simulator] = {}
    members = defaultdict(list)
    for trajectory in data:
        kind = trajectory.names, trajectory.constant_names, trajectory.dataset, sim.binding.paced(trajectory)
        own = bound[kind] if kind in bound else bound.setdefault(kind, sim.bind(trajectory))
        structure = jax.tree.structure(checked_conditions(own, trajectory, own.window_length))
        augmentation, trajectory = augmentation_for(augment, trajectory), own.binding.regrid(trajectory)
        dataset = trajectory.dataset.name if balance else None
        cells = trajectory.has_solid, any(widths is not None for widths in cell_widths(trajectory))
        members[_Kind(own, augmentation, dataset, trajectory.grid, structure, *cells)].append(trajectory)
    return members


def window_length(sim: Simulator, calls: int) -> int:
    return sim.window_length if calls == 1 else sim.history_length + calls * sim.frames_per_call


def _grouped(kinds: Mapping[_Kind, list[Trajectory]], calls: int) -> list[Group]:
    spans = {kind: Spans(data, kind.sim.binding.span(window_length(kind.sim, calls))) for kind, data in kinds.items()}
    if spans and not any(spans.values()):
        first, length = next(iter(kinds.values()))[0], next(iter(spans.values())).length
        raise InputError(
            f"no trajectory has {length} evenly spaced frames in a row. In {first.source}, {first.gaps()[0]}"
        )
    spans = {kind: each for kind, each in spans.items() if each}
    totals: dict[str | None, int] = defaultdict(int)
    for kind, each in spans.items():
        totals[kind.dataset] += len(each)
    stops = itertools.accumulate(map(len, spans.values()))
    return [
        Group(own, each, augmentation, range(stop - len(each), stop), len(each) / totals[dataset], is_uneven)
        for ((own, augmentation, dataset, *_, is_uneven), each), stop in zip(spans.items(), stops, strict=True)
    ]


def _periodic_axes(trajectory: Trajectory) -> list[bool]:
    return [set(ends) == {Boundary.PERIODIC} for ends in trajectory.boundaries or [()] * len(trajectory.grid)]


def _weights(window: Trajectory, by_size: bool) -> Float[np.ndarray, "*space"]:
    return np.ones(window.grid, np.float32) if (weights := cell_weights(window, by_size)) is None else weights


def _read(sim: Simulator, windows: Sequence[Trajectory]) -> Any:
    """Where the data has just our channels, frames go straight from the file into the batch."""
    fields = np.empty((len(windows), *windows[0].shape[:-1], len(sim.names)), np.float32)
    for row, window in zip(fields, windows, strict=True):
        if window.names == sim.names and not window.has_solid:
            window.read_into(row)
        else:
            row[...] = sim.binding.select(window)
        if sim.binding.takes_logarithms:
            sim.binding.check_values(row, window.source)
    return fields
