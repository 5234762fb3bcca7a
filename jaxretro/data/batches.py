"""Shuffled batches of training windows. Their order follows from the seed and the step, so resuming is a seek."""

from collections.abc import Sequence

import grain
import jax
import numpy as np

from jaxretro.data.spans import Spans
from jaxretro.errors import InputError
from jaxretro.simulator import Observation, Simulator
from jaxretro.trajectory import Trajectory, require_one_grid

_PREFETCHED_BATCHES = 4


class Windows:
    """Every training window of every trajectory, as the simulator observes it."""

    def __init__(self, sim: Simulator, data: Sequence[Trajectory]) -> None:
        self.sim = sim
        self.trajectories = list(data)
        if not self.trajectories:
            raise InputError("there are no trajectories to train on")
        require_one_grid(self.trajectories)
        for trajectory in self.trajectories:
            sim.check(trajectory, sim.window_length)
        self.spans = Spans(self.trajectories, sim.span(sim.window_length))
        sim.binding.check_values(np.asarray(self[0].fields), self.trajectories[0].source)

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: int) -> Observation:
        return self.sim.observe(self.spans[index], self.sim.window_length)

    def stack(self, indices: Sequence[int]) -> Observation:
        """A batch. Each window is copied in as it is read, so that the next one reuses its memory."""
        for position, index in enumerate(indices):
            leaves, structure = jax.tree.flatten(self[index])
            if position == 0:
                batch = [np.empty((len(indices), *np.shape(leaf)), np.result_type(leaf)) for leaf in leaves]
            for array, leaf in zip(batch, leaves, strict=True):
                array[position] = leaf
        return jax.tree.unflatten(structure, batch)


def batches(windows: Windows, size: int, seed: int, steps: range) -> grain.IterDataset[Observation]:
    """The batches of these steps, read ahead on threads. Each pass over the windows has a new order."""
    passes = -(-steps.stop * size // len(windows))
    order = grain.MapDataset.range(len(windows)).shuffle(seed).repeat(passes).batch(size, batch_fn=list)
    options = grain.ReadOptions(num_threads=_PREFETCHED_BATCHES, prefetch_buffer_size=_PREFETCHED_BATCHES)
    return order[steps.start : steps.stop].map(windows.stack).to_iter_dataset(options)
