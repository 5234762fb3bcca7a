"""Rolling models out over whole trajectories and scoring them, chunk by chunk, on the device."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jaxtyping import Array, Float

from jaxretro.binding import Binding
from jaxretro.errors import InputError, by, listing
from jaxretro.evaluation import forecasters
from jaxretro.evaluation.forecasters import Chunk
from jaxretro.evaluation.results import METRICS, REFERENCES, Evaluation
from jaxretro.progress import progress_bar
from jaxretro.scores.metrics import crps, spread_skill_ratio, vrmse
from jaxretro.simulator import Simulator
from jaxretro.trajectory import Trajectory, require_one_grid

_SNAPSHOTS = 5


def evaluate(
    models: Mapping[str, Simulator],
    data: Sequence[Trajectory],
    *,
    climate: Sequence[Trajectory] | None = None,
    members: int = 16,
    start: int | None = None,
    steps: int | None = None,
    seed: int = 0,
    devices: Sequence[jax.Device] | None = None,
) -> Evaluation:
    """Scores every model, persistence and climatology on the same frames, in physical units.

    Args:
        models: simulators of the same fields, by name.
        data: the test trajectories.
        climate: the trajectories that climatology draws from, usually the train split; `data` by default.
        members: the size of each ensemble.
        start: how many frames are given; by default, as few as all models can start from.
        steps: at most this many frames are scored; by default, all to the end of each trajectory.
        seed: draws the noise, afresh for each trajectory.
        devices: those that share the work; all of this host's by default.
    """
    data, pool = list(data), list(data if climate is None else climate)
    if not data or not pool:
        raise InputError("there are no trajectories to score")
    models = {name: sim.bind(data[0]) for name, sim in models.items()}
    for sim in models.values():
        sim.binding.require_adapted(data[0])
    binding = _shared_fields(models)
    if members < 2 or (steps is not None and steps < 1) or (start is not None and start < 1):
        raise InputError(f"members must be at least 2, and start and steps at least 1; got {members}, {start}, {steps}")
    start = start or max(sim.span(sim.history_length) for sim in models.values())
    stride = math.lcm(*(sim.time_stride for sim in models.values()))
    targets = [range(start - 1 + stride, len(trajectory), stride)[:steps] for trajectory in data]
    _check(models, binding, data, pool, start, stride)

    # Devices share the trajectories, and where there are more devices than those, the members too.
    devices = jax.local_devices() if devices is None else list(devices)
    teams = [devices[first :: min(len(data), len(devices))] for first in range(min(len(data), len(devices)))]
    references = {
        "persistence": forecasters.persistence(binding),
        "climatology": forecasters.climatology(binding, pool, members),
    }
    rows_by_team = [
        {name: forecasters.simulator(sim, binding, members, team) for name, sim in models.items()} | references
        for team in teams
    ]
    rows = rows_by_team[0]
    leads = stride * np.arange(1, max(map(len, targets)) + 1)
    scores = np.full((len(METRICS), len(rows), len(data), len(leads), len(binding.names)), np.nan, np.float32)
    pictured = np.unique(np.geomspace(1, len(targets[0]), _SNAPSHOTS).round().astype(int)) - 1
    snapshots: dict[str, dict[int, np.ndarray]] = {}

    def score_trajectory(index: int) -> None:
        trajectory, frames, key = data[index], targets[index], jax.random.fold_in(jax.random.key(seed), index)
        for row, (name, forecaster) in enumerate(rows_by_team[index % len(teams)].items()):
            chunks = forecaster.chunks(trajectory[:start], frames, key)
            for part, chunk, truth in _with_truth(chunks, trajectory, frames, binding):
                scores[:, row, index, part.start : part.stop] = _score(chunk, truth)
                for step in (step for step in pictured if step in part and index == 0 and name in models):
                    for label, frame in _views(name, chunk[:, step - part.start], truth[step - part.start]).items():
                        snapshots.setdefault(label, {})[int(leads[step])] = np.array(frame)

    with progress_bar() as progress, ThreadPoolExecutor(len(teams)) as threads:
        for first in progress.track(range(0, len(data), len(teams)), description="evaluating"):
            indices = range(first, len(data))[: len(teams)]
            # A single team stays in this thread, which holds the caller's JAX settings.
            list((threads.map if len(teams) > 1 else map)(score_trajectory, indices))  # type: ignore[operator]

    dataset = xr.Dataset(
        {
            metric: (("model", "trajectory", "lead", "field"), values)
            for metric, values in zip(METRICS, scores, strict=True)
        },
        coords={
            "model": list(rows),
            "members": ("model", [forecaster.members for forecaster in rows.values()]),
            "source": ("trajectory", [trajectory.source for trajectory in data]),
            "lead": leads,
            "field": list(binding.names),
        },
        attrs={
            "grid": by(binding.grid or data[0].grid),
            "start": start,
            "seed": seed,
            "climate": "scored" if climate is None else "training",
        },
    )
    return Evaluation(dataset, snapshots)


def _shared_fields(models: Mapping[str, Simulator]) -> Binding:
    if not models:
        raise InputError("there are no models to score")
    first, binding = next((name, sim.binding) for name, sim in models.items())
    for name, sim in models.items():
        if name in REFERENCES:
            raise InputError(f"a model cannot be named {name}, like a reference row")
        if set(sim.names) != set(binding.names):
            raise InputError(f"{first} forecasts {listing(binding.names)}, but {name} forecasts {listing(sim.names)}")
    # Scores on different grids do not compare, so all rows take the coarsest.
    grids = [sim.binding.grid for sim in models.values() if sim.binding.grid]
    return dataclasses.replace(binding, grid=tuple(map(min, zip(*grids, strict=True))) or None)


def _check(
    models: Mapping[str, Simulator],
    binding: Binding,
    data: list[Trajectory],
    pool: list[Trajectory],
    start: int,
    stride: int,
) -> None:
    for trajectory in data:
        if len(trajectory) < start + stride:
            raise InputError(
                f"{trajectory.source} has {len(trajectory)} frames, but scoring one takes {start + stride}"
            )
        for sim in models.values():
            sim.check(trajectory[:start], sim.history_length)
    for trajectory in data + pool:
        binding.locate(trajectory)
    require_one_grid([binding.regrid(trajectory) for trajectory in data + pool])


def _with_truth(
    chunks: Iterator[Chunk], trajectory: Trajectory, frames: range, binding: Binding
) -> Iterator[tuple[range, Chunk, np.ndarray | Array]]:
    """Each chunk with its place among `frames` and its true frames, which are read while the device computes it."""
    part = range(0)
    for chunk in chunks:
        part = range(part.stop, part.stop + chunk.shape[1])
        wanted = frames[part.start : part.stop]
        yield part, chunk, binding.select(trajectory[wanted.start : wanted.stop : wanted.step])


@jax.jit
def _score(forecast: Chunk, truth: Float[Array, "frame *space channel"]) -> Float[Array, "metric frame channel"]:
    scores = jnp.stack([crps(forecast, truth), vrmse(forecast, truth), spread_skill_ratio(forecast, truth)])
    # Infinity, not NaN: means skip NaN, and a member that diverged must not be averaged away.
    return jnp.where(jnp.isfinite(scores[:2]).all(axis=0, keepdims=True), scores, jnp.inf)


def _views(name: str, members: Array, truth: np.ndarray | Array) -> dict[str, np.ndarray | Array]:
    if len(members) == 1:
        return {"Truth": truth, f"{name}\nforecast": members[0]}
    return {"Truth": truth, **{f"{name}\nmember {k + 1}": members[k] for k in (0, 1)}, f"{name}\nmean": members.mean(0)}
