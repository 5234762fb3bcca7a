"""Shuffled batches of training windows. Their order follows from the seed and the step, so resuming is a seek."""

import grain
import numpy as np
from jaxtyping import Int

from jaxretro.training.windows import Batch, Place, TrainingWindows

_PREFETCHED_BATCHES = 4


def batches(
    windows: TrainingWindows, size: int, seed: int, steps: range, rows: slice = slice(None), in_turn: bool = False
) -> grain.IterDataset[Batch]:
    """These `rows` of these steps' batches, read ahead on threads. Each pass over the windows has a new order.

    Each step takes the next batch of one group: drawn in proportion to its weight, or `in_turn`.
    """

    def shuffled(group: range) -> grain.MapDataset[list[int]]:
        passes = -(-steps.stop * size // len(group))
        return grain.MapDataset.range(group.start, group.stop).shuffle(seed).repeat(passes).batch(size, batch_fn=list)

    def read(step: int) -> Batch:
        return windows.stack(order[step][rows], Place(seed, step, rows.start or 0))

    groups, weights = [shuffled(group.indices) for group in windows.groups], [group.weight for group in windows.groups]
    if len(groups) == 1:
        order = groups[0]
    elif in_turn:
        order = _interleaved(groups, np.arange(steps.stop) % len(groups))
    else:
        shares = np.divide(weights, sum(weights))
        order = _interleaved(groups, np.random.default_rng(seed).choice(len(groups), steps.stop, p=shares))
    options = grain.ReadOptions(num_threads=_PREFETCHED_BATCHES, prefetch_buffer_size=_PREFETCHED_BATCHES)
    return grain.MapDataset.range(steps.start, steps.stop).map(read).to_iter_dataset(options)


def _interleaved(groups: list[grain.MapDataset], chosen: Int[np.ndarray, " step"]) -> grain.MapDataset:
    taken = np.zeros_like(chosen)
    for group in range(len(groups)):
        taken[chosen == group] = np.arange(np.sum(chosen == group))
    return grain.MapDataset.range(len(chosen)).map(lambda step: groups[chosen[step]][int(taken[step])])
