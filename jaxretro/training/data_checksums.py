"""Telling whether data is still what a run began with, wherever it has been moved."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxretro._util.errors import InputError
from jaxretro.core.trajectory import Trajectory
from jaxretro.core.weights import checksum

_BLOCK_VALUES = 2**18
_MOST_VALUES = 2**28

#: A trajectory's number, and a frame's.
Place = list[int]


def checksum_data(data: Sequence[Trajectory], left_out: Sequence[Place]) -> tuple[str, list[Place]]:
    """Of each trajectory's description, and of all frames, or in large data 1 GB of them from all parts.

    Also gives the frames that were `left_out` or could not be read. Mending those later must not cost the run.
    """
    unreadable = list(left_out)

    def frames(number: int, block: range) -> Iterator[np.ndarray]:
        if not any([number, frame] in left_out for frame in block):
            try:
                yield np.asarray(data[number][block.start : block.stop].fields)
                return
            except InputError:
                if len(block) == 1:
                    unreadable.append([number, block.start])
        for frame in block if len(block) > 1 else ():
            yield from frames(number, range(frame, frame + 1))

    def parts() -> Iterator[np.ndarray]:
        for trajectory in data:
            yield from _description(trajectory)
        for number, blocks in _chosen_blocks(data).items():
            if data[number].has_solid:
                yield np.asarray(data[number].solid)
            if (constants := data[number].constant_fields) is not None:
                yield np.asarray(constants)
            for block in blocks:
                yield from frames(number, block)

    return checksum(parts()), unreadable


def _description(trajectory: Trajectory) -> Iterator[np.ndarray]:
    ends = [int(end) for pair in trajectory.boundaries or () for end in pair]
    series = {**trajectory.scalars, **trajectory.varying_scalars}
    yield np.frombuffer(
        repr((trajectory.shape, trajectory.names, trajectory.constant_names, ends, *series)).encode(), "u1"
    )
    for values in (*series.values(), () if trajectory.time is None else trajectory.time):
        yield np.array(values, np.float64, ndmin=1)


def _chosen_blocks(data: Sequence[Trajectory]) -> dict[int, list[range]]:
    """By trajectory. They are evenly spread."""
    sizes = [int(np.prod(trajectory.shape[1:])) for trajectory in data]
    blocks = []
    for number, (trajectory, size) in enumerate(zip(data, sizes, strict=True)):
        frames, length = range(len(trajectory)), max(_BLOCK_VALUES // size, 1)
        blocks += [(number, frames[start : start + length]) for start in frames[::length]]
    values = sum(len(trajectory) * size for trajectory, size in zip(data, sizes, strict=True))
    count = min(len(blocks), len(blocks) * _MOST_VALUES // values + 1)
    chosen: dict[int, list[range]] = {}
    for index in np.linspace(0, len(blocks) - 1, count).round().astype(int):
        chosen.setdefault(blocks[index][0], []).append(blocks[index][1])
    return chosen
