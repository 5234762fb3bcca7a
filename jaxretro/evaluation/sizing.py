"""How many members and frames an evaluation takes at once, with all its rows on the device together."""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import jax
import numpy as np

from jaxretro._util.devices import ABSENT
from jaxretro._util.errors import MemoryLimitError
from jaxretro._util.memory import (
    Choice,
    Fit,
    Program,
    Settings,
    bytes_per_device,
    fit,
    gigabytes,
    memory_limit,
    resident_bytes,
)
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.evaluation.measures import measure_forecast
from jaxretro.evaluation.plan import EvaluationPlan
from jaxretro.evaluation.questions import Questions
from jaxretro.evaluation.rows import Sampler
from jaxretro.forecast.programs import Rollout
from jaxretro.forecast.sizing import halvings, limited, remedies

_CHUNKS_IN_FLIGHT = 2


def fit_evaluation(
    sims: Mapping[str, Simulator],
    samplers: Mapping[str, Sampler],
    other_sizes: Sequence[int],
    plan: EvaluationPlan,
    histories: Sequence[Trajectory],
    questions: Questions,
    team: Sequence[jax.Device],
    memory_gb: float | None,
) -> Fit:
    """For the devices that work on one case. `other_sizes` are the members of the rows that are not rolled out."""
    kinds = [[_rollout(sims[row.model], row, history, team) for row in samplers.values()] for history in histories]
    rows, weights = kinds[0], bytes_per_device(list(sims.values()))
    sizes = [*other_sizes, *(row.members for row in rows)]
    # While one row works, the others keep their states and their last chunks.
    states = sum(row.members * bytes_per_device(row.history.fields) for row in rows)
    members, chunk_frame = (
        max(sizes),
        _CHUNKS_IN_FLIGHT * sum(sizes) * 4 * math.prod(plan.grid) * len(plan.binding.names),
    )
    limit = memory_limit(team, memory_gb, resident_bytes(list(sims.values()), team[0]))
    if memory_gb is None and chunk_frame > limit:  # the exact need, which takes long to find, would help nobody
        raise MemoryLimitError(
            f"one frame of {members} members needs {gigabytes(chunk_frame)} GB on each device, and the limit is "
            f"{gigabytes(limit)} GB; take fewer members"
        )

    def trace(settings: Settings) -> list[Program]:
        held = weights + states + settings["chunk"] * chunk_frame
        truth = jax.ShapeDtypeStruct((settings["chunk"], *plan.grid, len(plan.binding.names)), np.float32)
        sharding = next((row.member_sharding for row in rows if row.members == members), None)
        chunk = jax.ShapeDtypeStruct((members, *truth.shape), np.float32, sharding=sharding)
        traced = [measure_forecast.trace(chunk, truth, truth, plan.weights(histories[0]), None, questions)]
        for row in (row for kind in kinds for row in kind):
            frames = settings["chunk"] * plan.stride // row.sim.time_stride
            traced += [program.traced for program in limited(row, settings).trace_chunk(frames)]
        return [Program(each, held) for each in traced]

    def chunk_at(share: float) -> int:
        return max(int(share * plan.chunk) // plan.unit, 1) * plan.unit

    shares = [0.5**power for power in range(plan.chunk.bit_length())]
    choices = halvings(rows, chunk_at) if rows else [Choice({"chunk": chunk_at(x)}, size=x) for x in shares]
    with nullcontext() if ABSENT.value else jax.default_device(team[0]):  # as when they run, so that they compile once
        return fit(choices, trace, limit, f"score fewer models at once, or {remedies(memory_gb)}")


def one_of_each_kind(plan: EvaluationPlan, data: Sequence[Trajectory]) -> list[Trajectory]:
    """Histories. All have one grid, but boundaries, solid cells and a dataset's symmetries may change a program."""
    firsts = (data[cases[0].trajectory][: cases[0].start] for cases in plan.by_trajectory)
    return list({(each.boundaries, each.has_solid, each.dataset): each for each in firsts}.values())


def _rollout(sim: Simulator, row: Sampler, history: Trajectory, team: Sequence[jax.Device]) -> Rollout:
    offsets = None
    if row.perturbation:
        offsets = jax.ShapeDtypeStruct((row.members, *sim.binding.regrid(history).grid, len(sim.names)), np.float32)
    return row.prepare(sim, history, 1, None, team, offsets)
