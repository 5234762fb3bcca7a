"""Finding the scored trajectories that repeat training ones, from a few frames of each of those."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
from jaxtyping import Float

from jaxretro._util.errors import InputError
from jaxretro._util.progress import progress_bar
from jaxretro.core.binding import Binding
from jaxretro.core.spans import frames_per_read
from jaxretro.core.trajectory import Trajectory

#: A copy differs by less than this share of how much its frames change, which allows for half precision.
_ALIKE = 5e-3
#: Frames are looked for by so many of their cells, and are then compared in full if those are about this near.
_CELLS, _NEAR = 32, 0.03
#: Beyond one frame of each training trajectory, what may be read of them all; and of the scored ones.
_PROBES, _PROBED_VALUES, _SCORED_VALUES = 256, 2**24, 2**27
_TRIES = 4


def find_copies(data: Sequence[Trajectory], train: Sequence[Trajectory], binding: Binding) -> list[Trajectory | None]:
    """For each of `data`, the training trajectory that has the same frames, also in part, shifted or rounded.

    Trajectories that only share their start, or come to the same rest, are no copies.
    """
    if not train:
        return [None] * len(data)
    size = math.prod(data[0].shape[1:])
    most = max(min(_PROBES, _PROBED_VALUES // size) // len(train), 1)
    places = [(each, frame) for each in train for frame in _probes(len(each), min(map(len, data)), most)]
    with progress_bar() as progress:
        sampled = [
            _sample(each[frame : frame + 1], binding)
            for each, frame in progress.track(places, description="looking for copies")
        ]
    probes = np.concatenate(sampled)
    # Where the scored data is too large to read twice, only a copy that is not shifted is found.
    wanted = None if sum(map(len, data)) * size <= _SCORED_VALUES else sorted({frame for _, frame in places})

    def original(trajectory: Trajectory) -> Trajectory | None:
        frames = [frame for frame in wanted or range(len(trajectory)) if frame < len(trajectory)]
        step = 1 if wanted else frames_per_read(trajectory)
        samples = [_sample(trajectory[frame : frame + step], binding) for frame in frames[::step]]
        shifts: dict[tuple[int, int], float] = {}
        for own, probe, distance in _near(np.concatenate(samples), probes) if samples else ():
            shifts[probe, places[probe][1] - frames[own]] = distance
        tried = sorted(shifts, key=lambda key: (shifts[key], abs(key[1])))[:_TRIES]
        return next(
            (places[probe][0] for probe, shift in tried if _repeats(trajectory, places[probe][0], shift, binding)), None
        )

    return [original(trajectory) for trajectory in data]


def _probes(frames: int, shortest: int, most: int) -> list[int]:
    """If there may be enough, so close together that any half of a scored trajectory would hold one."""
    count = min(math.ceil(2 * frames / shortest), most, frames)
    return [int((place + 1 / 3) * frames / count) for place in range(count)]


def _sample(frames: Trajectory, binding: Binding) -> Float[np.ndarray, "frame cell channel"]:
    """NaN for frames that cannot be read, which are no concern here."""
    sample = np.full((len(frames), _CELLS, len(binding.names)), np.nan)
    with suppress(InputError):
        values = np.asarray(binding.select(frames)).reshape(len(frames), -1, len(binding.names))
        sample[...] = values[:, np.random.default_rng(0).integers(values.shape[1], size=_CELLS)]
    return sample


def _near(
    samples: Float[np.ndarray, "frame cell channel"], probes: Float[np.ndarray, "probe cell channel"]
) -> Iterator[tuple[int, int, float]]:
    """The nearest pairs of a frame and a probe, in units of each field's range."""
    low, high = np.fmin.reduce(samples, axis=(0, 1)), np.fmax.reduce(samples, axis=(0, 1))
    unit = np.where(high > low, high - low, np.fmax(abs(high), 1e-30)) * math.sqrt(samples[0].size)
    ours, theirs = (((each - low) / unit).reshape(len(each), -1) for each in (samples, probes))
    lengths, step = np.square(theirs).sum(axis=1), max(2**22 // len(theirs), 1)
    for first in range(0, len(ours), step):
        part = ours[first : first + step]
        squares = np.square(part).sum(axis=1, keepdims=True) + lengths - 2 * part @ theirs.T
        frames, near = np.nonzero(squares < _NEAR**2)
        for pair in np.argsort(squares[frames, near], kind="stable")[: 64 * _TRIES]:
            yield first + int(frames[pair]), int(near[pair]), round(float(squares[frames[pair], near[pair]]), 14)


def _repeats(trajectory: Trajectory, other: Trajectory, shift: int, binding: Binding) -> bool:
    """Whether its frames are those of `other` that come `shift` later, at the ends and the middle of their overlap."""
    first, last = max(-shift, 0), min(len(trajectory), len(other) - shift) - 1
    if last - first + 1 < max(min(len(trajectory), len(other)) // 4, 2):
        return False
    with suppress(InputError):
        ours, theirs = (
            np.array(
                [binding.select(each[frame + by :][:1]) for frame in (first, (first + last + 1) // 2, last)], float
            )
            for each, by in [(trajectory, 0), (other, shift)]
        )
        ours, theirs = (frames.reshape(3, -1, frames.shape[-1]) for frames in (ours, theirs))
        change = np.linalg.norm(ours - ours[:1], axis=1).max(axis=0)
        moving = change > 0
        errors = np.linalg.norm(ours - theirs, axis=1).max(axis=0)
        is_whole = (first, last, shift) == (0, len(trajectory) - 1, 0)
        return bool((errors <= _ALIKE * change)[moving].all() if moving.any() else is_whole and not errors.any())
    return False
