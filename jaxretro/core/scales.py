"""The scale of each field, and of its change from one frame to the next."""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Float

from jaxretro._util.errors import InputError, listing
from jaxretro.core.binding import Binding, Channel
from jaxretro.core.origins import Opened
from jaxretro.core.spans import frames_per_read
from jaxretro.core.trajectory import PLAIN, Measure, Origin, Statistics, Trajectory

#: Constant fields have no deltas.
KINDS = ("mean", "std", "rms", "mean_delta", "std_delta", "rms_delta")
FILE = "stats.yaml"
_STILL = 1e-4  # what does not vary has no scale of its own, and takes this share of its size
_ROUNDING = float(np.finfo(np.float32).eps)


def training_statistics(
    data: Sequence[Trajectory], measure_of: Callable[[Trajectory], Measure] = lambda _: PLAIN
) -> Statistics:
    """Those of the datasets that the trajectories come from. What is not known is computed from them."""
    names, constant_names = data[0].names or (), data[0].constant_names or ()
    binding, datasets = _unscaled(data[0]), defaultdict[Origin, list[Trajectory]](list)
    for trajectory in data:
        binding.locate(trajectory)  # now, and not after a pass over the datasets before it
        binding.locate_constants(trajectory)
        datasets[trajectory.dataset].append(trajectory)
    parts = []
    for dataset, trajectories in datasets.items():
        measure = measure_of(trajectories[0])
        known = dataset.measured(measure) or {}
        parts.append(known if is_complete(known, names, constant_names) else completed(known, trajectories, measure))
    frames = [sum(map(len, trajectories)) for trajectories in datasets.values()]
    return parts[0] if len(parts) == 1 else _pooled(parts, frames, names, constant_names)


def _pooled(
    parts: Sequence[Statistics], weights: Sequence[int], names: Sequence[str], constant_names: Sequence[str]
) -> Statistics:
    pooled: Statistics = {kind: {} for kind in KINDS}
    for suffix, name in [*itertools.product(("", "_delta"), names), *itertools.product([""], constant_names)]:
        means, stds = (np.array([part[kind + suffix][name] for part in parts]) for kind in ("mean", "std"))
        mean = np.average(means, weights=weights)
        variance = np.average(stds**2 + (means - mean) ** 2, weights=weights)
        for kind, value in {"mean": mean, "std": variance**0.5, "rms": (variance + mean**2) ** 0.5}.items():
            pooled[kind + suffix][name] = float(value)
    return pooled


def is_complete(statistics: Statistics, names: Sequence[str], constant_names: Sequence[str]) -> bool:
    wanted = {kind: {*names, *(() if kind.endswith("delta") else constant_names)} for kind in KINDS}
    return all(kind in statistics and wanted[kind] <= set(statistics[kind]) for kind in KINDS)


def completed(statistics: Statistics, data: Sequence[Trajectory], measure: Measure = PLAIN) -> Statistics:
    compute = data[0].dataset.computed if isinstance(data[0].dataset, Opened) else compute_statistics
    return {kind: values | statistics.get(kind, {}) for kind, values in compute(data, measure).items()}


def still_valid(statistics: Statistics, measure: Measure) -> Statistics:
    """Those of the raw fields' statistics that the transforms and the stride leave as they are."""
    return {
        kind: {name: value for name, value in values.items() if name not in dict(measure.transforms)}
        for kind, values in statistics.items()
        if measure.stride == 1 or not kind.endswith("delta")
    }


def standardising_binding(
    data: Sequence[Trajectory], *, names: Sequence[str] | None = None, constant_names: Sequence[str] | None = None
) -> Binding:
    """A binding which gives the data's fields and their changes mean 0 and variance 1, at the data's interval.

    Args:
        data: the trajectories to take the scales from.
        names: the channels in the network's order. By default all in the data's, which in a Well dataset is scalars,
            vectors, tensors, whatever order they were written in.
        constant_names: the same for the constant channels.
    """
    names = _chosen("names", names, data[0].names or ())
    constant_names = _chosen("constant_names", constant_names, data[0].constant_names or ())
    statistics = training_statistics(data)

    def constant(name: str) -> Channel:
        mean = statistics["mean"][name]
        return Channel(name=name, mean=mean, std=usable_scale(statistics["std"][name], abs(mean)))

    def varying(name: str) -> Channel:
        mean, std, delta_mean, delta_std = (statistics[x][name] for x in ("mean", "std", "mean_delta", "std_delta"))
        delta_std = usable_scale(delta_std, math.hypot(mean, std), std)
        return dataclasses.replace(constant(name), delta_mean=delta_mean, delta_std=delta_std)

    return Binding(channels=tuple(map(varying, names)), constants=tuple(map(constant, constant_names))).timed_by(data)


def usable_scale(scale: float, size: float, spread: float = 0.0) -> float:
    """`scale`, unless it is lost in the rounding of values of this `size`. The result is in their units either way."""
    if scale > _ROUNDING * size:
        return scale
    return max(scale, _STILL * (spread if spread > _ROUNDING * size else size)) or _STILL


def _chosen(argument: str, wanted: Sequence[str] | None, present: Sequence[str]) -> Sequence[str]:
    if wanted is None:
        return present
    if isinstance(wanted, str) or len(set(wanted) & set(present)) < len(wanted):
        raise InputError(f"{argument} must list different channels among {listing(present)}; got {wanted!r}")
    return wanted


def compute_statistics(data: Sequence[Trajectory], measure: Measure = PLAIN) -> Statistics:
    """Unweighted over points, with the population variance, in one pass of bounded memory."""
    sums: dict[tuple[str, tuple[str, ...]], np.ndarray] = {}
    origins: dict[tuple[str, tuple[str, ...]], np.ndarray] = {}
    for suffix, names, values in _pieces(data, measure):
        points = values.reshape(-1, len(names))
        if not len(points):
            continue
        if (suffix, names) not in origins:  # the squares of values far from zero would swamp their variance
            origins[suffix, names] = np.where(np.abs(points[0]) > 1e3 * points.std(axis=0), points[0], 0)
        points = points - origins[suffix, names]
        moments = np.stack([np.full(len(names), len(points)), points.sum(axis=0), (points**2).sum(axis=0)])
        sums[suffix, names] = sums.get((suffix, names), 0) + moments
    statistics: Statistics = {kind: {} for kind in KINDS}
    for (suffix, names), (count, total, squares) in sums.items():
        mean, power = total / count, squares / count
        origin, variance = origins[suffix, names], (power - mean**2).clip(0)
        mean, power = mean + origin, power + origin * (origin + 2 * mean)
        for kind, values in {"mean": mean, "std": np.sqrt(variance), "rms": np.sqrt(power.clip(0))}.items():
            statistics[kind + suffix] |= dict(zip(names, values.tolist(), strict=True))
    for kind in KINDS[3:]:  # lone frames have no changes
        statistics[kind] = statistics[kind] or dict.fromkeys(data[0].names or (), 0.0)
    return statistics


def _unscaled(trajectory: Trajectory, measure: Measure = PLAIN) -> Binding:
    if trajectory.names is None:
        raise InputError(f"{trajectory.source} has no field names; pass names=")

    def channels(names: Sequence[str]) -> tuple[Channel, ...]:
        return tuple(Channel(name=name, transform=dict(measure.transforms).get(name, "identity")) for name in names)

    return Binding(channels=channels(trajectory.names), constants=channels(trajectory.constant_names or ()))


def _pieces(
    data: Sequence[Trajectory], measure: Measure
) -> Iterator[tuple[str, tuple[str, ...], Float[np.ndarray, "... channel"]]]:
    binding, stride = _unscaled(data[0], measure), measure.stride
    constants = binding.of_constants
    for trajectory in data:
        size, solid = frames_per_read(trajectory), trajectory.solid
        if constants.names:
            values = constants.transformed(np.asarray(binding.read_constants(trajectory), np.float64))
            stored = np.asarray(trajectory.constant_fields)[..., binding.locate_constants(trajectory)]
            for channel, name in enumerate(constants.names):  # one that has values in solid cells varies by them
                yield "", (name,), values[..., channel][~np.isnan(stored[..., channel])]
        for start, stop in ((start, each.stop) for each in trajectory.stretches for start in each[::size]):
            frames = np.asarray(binding.select(trajectory[start : min(start + size + stride, stop)]), np.float64)
            if binding.takes_logarithms:
                binding.check_values(frames, trajectory.source)
            frames = binding.transformed(frames if solid is None else frames[:, ~solid])
            yield "", binding.names, frames[:size]
            yield "_delta", binding.names, frames[stride:] - frames[:-stride]
