"""Whether the data's statistics contradict a symmetry that it is said to have.

If a symmetry holds, a trajectory and its image are equally likely, so any statistic of the two differs only by chance.
The statistics are each channel's mean and mean square in the blocks of a coarse grid.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float
from scipy import stats

from jaxretro.core.averaging import average_down
from jaxretro.core.trajectory import Trajectory
from jaxretro.data.augmentation import augmentation_for
from jaxretro.data.symmetry import Symmetry

_TRAJECTORIES, _FRAMES, _BLOCKS = 64, 8, 8
_FEWEST = 4  # trajectories; of fewer, each is cut into parts
_FALSE_ALARMS = 1e-3
#: Smaller differences, as a share of a channel's variance or its root, do no harm.
_NEGLIGIBLE = 0.1


def contradictions(data: Sequence[Trajectory]) -> Iterator[str]:
    """A line for each flip, roll or swap that the data clearly breaks. No line is no proof."""
    first = data[0]
    # An image with other boundaries than the data's has nothing to be compared with.
    tried = dict(augmentation_for("symmetries", first).within(first, None).generators(first))
    if not tried or first.names is None:
        return
    chosen = (data[index] for index in np.unique(np.linspace(0, len(data) - 1, _TRAJECTORIES).astype(int)))
    alike = [each for each in chosen if (each.names, each.boundaries) == (first.names, first.boundaries)]
    samples = [part for each in alike for part in _parts(each, 1 if len(alike) >= _FEWEST else 2 * _FEWEST)]
    if len(samples) < 2:
        return
    centre = np.asarray(np.nanmean(samples[0].fields, axis=tuple(range(len(first.grid) + 1)), dtype=np.float64))
    plain, *changes = np.array([list(_summaries(each, list(tried.values()), centre)) for each in samples]).swapaxes(
        0, 1
    )
    over = (0, *range(1, plain.ndim - 2))
    variance = (plain[..., 1, :].mean(over) - plain[..., 0, :].mean(over) ** 2).clip(0)
    for name, change in zip(tried, changes, strict=True):
        differences = change.reshape(len(plain), -1, 2, len(first.names))
        size, error = np.abs(differences.mean(axis=0)), differences.std(axis=0, ddof=1) / len(plain) ** 0.5
        clear = size > stats.t.isf(_FALSE_ALARMS / (2 * size.size * len(tried)), len(plain) - 1) * error
        # Parts of one run share its slow patterns, so only what is as large as the field itself counts there.
        least = (_NEGLIGIBLE if len(alike) >= _FEWEST else 1) * np.stack([variance**0.5, variance])
        if broken := [first.names[channel] for channel in np.flatnonzero((clear & (size > least)).any(axis=(0, 1)))]:
            yield (
                f"the data contradicts its symmetry under {name}, which changes the statistics of {', '.join(broken)}. "
                "Remove it, or declare the pseudoscalars, vectors or periods that it needs"
            )


def _parts(trajectory: Trajectory, count: int) -> Iterator[Trajectory]:
    for frames in np.array_split(np.arange(len(trajectory)), min(count, len(trajectory))):
        yield trajectory[frames[0] : frames[-1] + 1 : -(-len(frames) // _FRAMES)]


def _summaries(
    trajectory: Trajectory, symmetries: list[Symmetry], centre: Float[np.ndarray, " channel"]
) -> Iterator[Float[np.ndarray, "*block 2 channel"]]:
    """Of the frames, and then how each image changes them, in the cells that are solid in neither."""

    def moments(frames: np.ndarray) -> np.ndarray:
        values = frames - centre
        return np.stack([values.mean(axis=0), (values**2).mean(axis=0)], axis=-2)

    frames, blocks = np.ascontiguousarray(trajectory.fields), [min(size, _BLOCKS) for size in trajectory.grid]
    plain, image = moments(frames), np.empty_like(frames)
    yield average_down(np.nan_to_num(plain), blocks, 0)
    for symmetry in symmetries:
        symmetry.move(frames, trajectory.names or (), trajectory.axes, image)
        yield average_down(np.nan_to_num(moments(image) - plain), blocks, 0)
