"""Shuffled batches of training windows. Their order follows from the seed and the step, so resuming is a seek."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import grain
import jax
import numpy as np

from jaxretro.data.spans import Spans
from jaxretro.errors import InputError
from jaxretro.simulator import Observation, Simulator
from jaxretro.trajectory import Trajectory, require_one_grid

_PREFETCHED_BATCHES = 4


class Windows:
    """Every training window of every trajectory, as the simulator observes it.

    Windows are numbered group by group. Those of a group can share a batch; Walrus, for one, pads by boundary type.
    """

    def __init__(self, sim: Simulator, data: Sequence[Trajectory]) -> None:
        self.sim = sim
        groups = defaultdict(list)
        for trajectory in data:
            groups[jax.tree.structure(sim.check(trajectory, sim.window_length))].append(sim.binding.regrid(trajectory))
        self.trajectories = [trajectory for group in groups.values() for trajectory in group]
        if not self.trajectories:
            raise InputError("there are no trajectories to read windows from")
        require_one_grid(self.trajectories)
        self.spans = Spans(self.trajectories, sim.span(sim.window_length))
        bounds = self.spans.offsets[np.cumsum([0, *map(len, groups.values())])].tolist()
        self.groups = list(itertools.starmap(range, itertools.pairwise(bounds)))
        sim.binding.check_values(np.asarray(self.stack([0]).fields), self.trajectories[0].source)

    def __len__(self) -> int:
        return len(self.spans)

    def stack(self, indices: Sequence[int]) -> Observation:
        """A batch. Where the data has just our channels, frames go straight from the file into it."""
        sim, binding, conditions = self.sim, self.sim.binding, []
        shape = (len(indices), sim.window_length, *self.trajectories[0].grid, len(sim.names))
        fields: Any = np.empty(shape, np.float32)
        for row, index in zip(fields, indices, strict=True):
            span = self.spans[index]
            conditions.append(sim.conditions(span))
            if span.names == sim.names:
                span[:: sim.time_stride].read_into(row)
            else:
                row[...] = binding.select(span[:: sim.time_stride])
            if binding.takes_logarithms:
                binding.check_values(row, span.source)
        return Observation(fields, jax.tree.map(lambda *leaves: np.stack(leaves), *conditions))


def batches(
    windows: Windows, size: int, seed: int, steps: range, rows: slice = slice(None)
) -> grain.IterDataset[Observation]:
    """These `rows` of these steps' batches, read ahead on threads. Each pass over the windows has a new order."""

    def shuffled(group: range) -> grain.MapDataset[list[int]]:
        passes = -(-steps.stop * size // len(group))
        return grain.MapDataset.range(group.start, group.stop).shuffle(seed).repeat(passes).batch(size, batch_fn=list)

    order = _interleaved(
        [shuffled(group) for group in windows.groups], list(map(len, windows.groups)), seed, steps.stop
    )
    options = grain.ReadOptions(num_threads=_PREFETCHED_BATCHES, prefetch_buffer_size=_PREFETCHED_BATCHES)
    return order[steps.start : steps.stop].map(lambda indices: windows.stack(indices[rows])).to_iter_dataset(options)


def _interleaved(groups: list[grain.MapDataset], sizes: list[int], seed: int, steps: int) -> grain.MapDataset:
    """Each step takes the next batch of one group, drawn in proportion to its size."""
    if len(groups) == 1:
        return groups[0]
    chosen = np.random.default_rng(seed).choice(len(groups), steps, p=np.divide(sizes, sum(sizes)))
    taken = np.zeros(steps, int)
    for group in range(len(groups)):
        taken[chosen == group] = np.arange(np.sum(chosen == group))
    return grain.MapDataset.range(steps).map(lambda step: groups[chosen[step]][int(taken[step])])
