"""How many members and frames an evaluation takes at once, with all its rows on the device together."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import jax
import numpy as np

from jaxretro._util.devices import ABSENT
from jaxretro._util.errors import MemoryLimitError
from jaxretro._util.memory import Fit, Program, Settings, bytes_per_device, fit, gigabytes, memory_limit, resident_bytes
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.evaluation.measures import measure_forecast
from jaxretro.evaluation.plan import EvaluationPlan
from jaxretro.evaluation.results import FREE_BASELINES
from jaxretro.forecast.ensembles import prepare
from jaxretro.forecast.programs import Rollout
from jaxretro.forecast.sizing import halvings, limited, remedies

_CHUNKS_IN_FLIGHT = 2


def fit_evaluation(
    models: Mapping[str, Simulator],
    perturbed: str | None,
    plan: EvaluationPlan,
    data: Sequence[Trajectory],
    members: int,
    conventions: str,
    team: Sequence[jax.Device],
    memory_gb: float | None,
) -> Fit:
    """For the devices that work on one trajectory. `perturbed` names the model of that row."""
    kinds = [_rows(models, perturbed, each[: plan.start], members, team) for each in one_of_each_kind(data)]
    rows, weights = kinds[0], bytes_per_device(list(models.values()))
    # While one row works, the others keep their states and their last chunks.
    states = sum(row.members * bytes_per_device(row.history.fields) for row in rows)
    frame_bytes = 4 * math.prod(plan.grid) * len(plan.binding.names)
    chunk_frame = _CHUNKS_IN_FLIGHT * (len(models) + len(FREE_BASELINES)) * members * frame_bytes
    limit = memory_limit(team, memory_gb, resident_bytes(list(models.values()), team[0]))
    if memory_gb is None and chunk_frame > limit:  # the exact need, which takes long to find, would help nobody
        raise MemoryLimitError(
            f"one frame of {members} members needs {gigabytes(chunk_frame)} GB on each device, and the limit is "
            f"{gigabytes(limit)} GB; take fewer members"
        )

    def trace(settings: Settings) -> list[Program]:
        held = weights + states + settings["chunk"] * chunk_frame
        truth = jax.ShapeDtypeStruct((settings["chunk"], *plan.grid, len(plan.binding.names)), np.float32)
        sharding = max(rows, key=lambda row: row.members).member_sharding
        chunk = jax.ShapeDtypeStruct((members, *truth.shape), np.float32, sharding=sharding)
        traced = [measure_forecast.trace(chunk, truth, truth, conventions)]
        for row in (row for kind in kinds for row in kind):
            frames = settings["chunk"] * plan.stride // row.sim.time_stride
            traced += [program.traced for program in limited(row, settings).trace_chunk(frames)]
        return [Program(each, held) for each in traced]

    choices = halvings(rows, lambda share: max(int(share * plan.chunk) // plan.unit, 1) * plan.unit)
    with nullcontext() if ABSENT.value else jax.default_device(team[0]):  # as when they run, so that they compile once
        return fit(choices, trace, limit, f"score fewer models at once, or {remedies(memory_gb)}")


def one_of_each_kind(data: Sequence[Trajectory]) -> list[Trajectory]:
    """All have one grid, but boundaries may change a program."""
    return list({trajectory.boundaries: trajectory for trajectory in data}.values())


def _rows(
    models: Mapping[str, Simulator],
    perturbed: str | None,
    history: Trajectory,
    members: int,
    team: Sequence[jax.Device],
) -> list[Rollout]:
    rows = {
        name: prepare(sim, history, 1, members if sim.is_probabilistic else 1, devices=team)
        for name, sim in models.items()
    }
    if perturbed is None:
        return list(rows.values())
    shape = jax.ShapeDtypeStruct((members, *rows[perturbed].history.fields.shape[1:]), np.float32)
    return [*rows.values(), dataclasses.replace(rows[perturbed], members=members, perturbations=shape)]  # type: ignore[arg-type]
