"""Shuffled batches of training windows. Their order follows from the seed and the step, so resuming is a seek."""

import grain
import numpy as np

from jaxretro.data.windows import Batch, Place, Windows

_PREFETCHED_BATCHES = 4


def batches(
    windows: Windows, size: int, seed: int, steps: range, rows: slice = slice(None)
) -> grain.IterDataset[Batch]:
    """These `rows` of these steps' batches, read ahead on threads. Each pass over the windows has a new order."""

    def shuffled(group: range) -> grain.MapDataset[list[int]]:
        passes = -(-steps.stop * size // len(group))
        return grain.MapDataset.range(group.start, group.stop).shuffle(seed).repeat(passes).batch(size, batch_fn=list)

    def read(step: int) -> Batch:
        return windows.stack(order[step][rows], Place(seed, step, rows.start or 0))

    weights = [group.weight for group in windows.groups]
    order = _interleaved([shuffled(group.indices) for group in windows.groups], weights, seed, steps.stop)
    options = grain.ReadOptions(num_threads=_PREFETCHED_BATCHES, prefetch_buffer_size=_PREFETCHED_BATCHES)
    return grain.MapDataset.range(steps.start, steps.stop).map(read).to_iter_dataset(options)


def _interleaved(groups: list[grain.MapDataset], weights: list[float], seed: int, steps: int) -> grain.MapDataset:
    """Each step takes the next batch of one group, drawn in proportion to its weight."""
    if len(groups) == 1:
        return groups[0]
    chosen = np.random.default_rng(seed).choice(len(groups), steps, p=np.divide(weights, sum(weights)))
    taken = np.zeros(steps, int)
    for group in range(len(groups)):
        taken[chosen == group] = np.arange(np.sum(chosen == group))
    return grain.MapDataset.range(steps).map(lambda step: groups[chosen[step]][int(taken[step])])
