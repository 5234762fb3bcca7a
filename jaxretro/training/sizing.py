"""The memory settings that a training run leaves open, from the fastest to the leanest."""

import dataclasses
import functools
import itertools
import math
from contextlib import suppress

import jax

from jaxretro._util.devices import local_devices
from jaxretro._util.errors import InputError
from jaxretro._util.memory import Choice, Fit, Program, Settings, fit, memory_limit
from jaxretro.core.members import MEMBERS, divisors
from jaxretro.core.simulator import Simulator
from jaxretro.core.tuning import Precision
from jaxretro.training.config import MEMORY_SETTINGS
from jaxretro.training.hosts import decided_by_first
from jaxretro.training.mesh import make_mesh
from jaxretro.training.plan import TrainingPlan
from jaxretro.training.step import Trainer


def fit_plan(plan: TrainingPlan, sim: Simulator, may_cache: bool = True) -> tuple[TrainingPlan, Trainer, Fit]:
    """The plan with its memory settings filled in, and the trainer of `sim`, whose steps are compiled.

    `may_cache` says whether there is a folder for a cache of latents.
    """
    batches = plan.batch_shapes(may_cache)

    @functools.cache
    def trainer_with(**settings: object) -> Trainer:
        return plan.with_settings(**settings).trainer(sim)

    def trace(settings: Settings) -> list[Program]:
        trainer = trainer_with(**settings)
        return [Program(trainer.trace(batch), trainer.held_bytes(batch)) for batch in batches]

    found = fit(_choices(plan), trace, _limit(plan), _remedies(plan, sim.precision))
    return plan.with_settings(**found.settings), trainer_with(**found.settings), found


def _choices(plan: TrainingPlan) -> list[Choice]:
    """Accumulation costs little, FSDP some traffic, and `remat=blocks` and member chunks each a forward pass."""
    config, meshes = plan.config, {}
    for accumulation in [config.accumulation] if config.accumulation else divisors(config.batch):
        with suppress(InputError):
            meshes[accumulation] = make_mesh(dataclasses.replace(config, accumulation=accumulation))
    meshes = {accumulation: mesh for accumulation, mesh in meshes.items() if mesh.size == plan.mesh.size}
    remats = [config.remat] if config.remat else ["products", "blocks"]
    shardings = [config.fsdp] if config.fsdp is not None else [False, True] if plan.mesh.size > 1 else [False]
    chunks = {"member_chunk": config.member_chunk, "frame_chunk": config.frame_chunk}
    choices = [
        Choice({"accumulation": parts, "remat": remat, "fsdp": fsdp} | chunks, (remat, fsdp), 1 / parts)
        for remat, fsdp, parts in itertools.product(remats, shardings, meshes)
    ]
    # Where weights outweigh activations, the gradient's further copy costs more than accumulation saves.
    choices[-len(meshes)] = choices[-len(meshes)]._replace(may_be_leanest=True)
    if config.member_chunk is None:
        members = (config.members or 1) // meshes[max(meshes)].shape[MEMBERS]
        for count in divisors(members)[-2::-1]:
            choices.append(Choice({**choices[-1].settings, "member_chunk": count}, "members", count))
    if config.frame_chunk is None:
        choices.append(Choice({**choices[-1].settings, "frame_chunk": 1}, "frames"))
    return choices


def _limit(plan: TrainingPlan) -> float:
    devices = [device for device in local_devices() if device in plan.mesh.devices]
    limit = memory_limit(devices, plan.config.memory_gb)
    if jax.process_count() == 1:
        return limit
    return 1e6 * decided_by_first(lambda: math.ceil(min(limit / 1e6, 2**30)))  # all must choose alike


def _remedies(plan: TrainingPlan, precision: Precision) -> str:
    config = plan.config
    given = [key for key in MEMORY_SETTINGS if getattr(config, key) is not None]
    remedies = [
        *[f"leave {', '.join(given)} to the planner"] * bool(given),
        *["raise memory_gb"] * bool(config.memory_gb),
        *["set precision=mixed"] * (precision != "mixed"),
        *["set noise_only=true"] * (plan.sim.noise_config is not None and not config.noise_only),
    ]
    return ", or ".join([*remedies, "use more devices or larger ones"])
