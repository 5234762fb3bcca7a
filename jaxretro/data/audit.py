"""Reading all of a dataset for what would spoil training or flatter a score."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from statistics import median_low

import numpy as np

from jaxretro._util.errors import InputError, listing
from jaxretro._util.progress import progress_bar
from jaxretro.core.clock import agree
from jaxretro.core.spans import frames_per_read
from jaxretro.core.trajectory import Trajectory


def audit(splits: Mapping[str, Sequence[Trajectory]]) -> Iterator[str]:
    """A line for each trajectory with non-finite values, repeated frames, odd times or frames from another split."""
    # Trajectories may share their start or come to the same rest, so only later steps that change something count.
    owners: dict[bytes, tuple[str, str]] = {}
    trajectories = [(split, trajectory) for split, data in splits.items() for trajectory in data]
    yield from _odd_times([trajectory for _, trajectory in trajectories])
    yield from _odd_names([trajectory for _, trajectory in trajectories])
    with progress_bar() as progress:
        for split, trajectory in progress.track(trajectories, description="auditing"):
            digests, problems = _digests(trajectory)
            yield from problems[:1]
            pairs = [(frame, old, new) for frame, (old, new) in enumerate(pairwise(digests), 1) if old and new]
            if repeats := [f"frame {frame} repeats frame {frame - 1}" for frame, old, new in pairs if old == new]:
                yield f"{trajectory.source}: {listing(repeats, 4)}"
            steps = [old + new for frame, old, new in pairs if old != new and (frame > 1 or len(digests) == 2)]
            shared = Counter(owners.setdefault(step, (split, trajectory.source)) for step in steps)
            for (other, source), count in shared.items():
                if other != split:
                    how = "is a copy of" if count == len(steps) else f"shares {count} steps with"
                    yield f"{trajectory.source} ({split}) {how} {source} ({other})"


def _odd_times(data: Sequence[Trajectory]) -> Iterator[str]:
    usual = median_low([each.interval for each in data if each.interval] or [0])
    for each in data:
        if each.interval is None and each.time is not None and len(each) > 1:
            yield f"{each.source}: the times do not rise from frame to frame, so its interval and gaps are unknown"
        elif each.interval and not agree(each.interval, usual):
            yield f"{each.source}: the interval between frames is {each.interval:.4g}, and elsewhere {usual:.4g}"
        if gaps := each.gaps():
            yield f"{each.source} has gaps or uneven steps in time: {listing(gaps, 4)}"


def _odd_names(data: Sequence[Trajectory]) -> Iterator[str]:
    def names(each: Trajectory) -> frozenset[str]:
        return frozenset([*(each.names or ()), *(each.constant_names or ()), *each.scalars, *each.varying_scalars])

    kinds = {names(each): each for each in reversed(data)}
    for own, each in kinds.items():
        for other in (other for other in kinds if other - own):
            yield f"{each.source} lacks {listing(sorted(other - own))}, which {kinds[other].source} has"


def _digests(trajectory: Trajectory) -> tuple[list[bytes], list[str]]:
    """Of each frame, empty where it cannot be read; and the reasons for that."""
    digests: list[bytes] = []
    problems, size = [], frames_per_read(trajectory)

    def read(part: Trajectory) -> None:
        try:
            digests.extend(hashlib.sha256(np.ascontiguousarray(frame).data).digest()[:12] for frame in part.fields)
        except InputError as error:
            problems.append(str(error))
            if len(part) == 1:
                digests.append(b"")
            for frame in range(len(part) if len(part) > 1 else 0):
                read(part[frame : frame + 1])

    for start in range(0, len(trajectory), size):
        read(trajectory[start : start + size])
    try:
        _ = trajectory.constant_fields
    except InputError as error:
        problems.append(str(error))
    values = trajectory.scalars | trajectory.varying_scalars
    if broken := [name for name, value in values.items() if not np.isfinite(value).all()]:
        problems.append(f"{trajectory.source} has non-finite values of {listing(broken)}")
    return digests, problems
