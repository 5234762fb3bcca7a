"""The training loop."""

import dataclasses
import logging
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jax
import psutil

from jaxretro._util.compilation import cache_compilations
from jaxretro._util.devices import default_device, on_cpu
from jaxretro._util.errors import InputError, MemoryLimitError, naming_remedies
from jaxretro._util.progress import progress_bar
from jaxretro._util.settings import parse
from jaxretro.checkpoint import saved_steps
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.core.weights import with_arrays
from jaxretro.training.auto_precision import choose_precision
from jaxretro.training.batches import batches
from jaxretro.training.config import TrainConfig, as_config
from jaxretro.training.hosts import decided_by_first
from jaxretro.training.latents import LatentCache
from jaxretro.training.ledger import Ledger
from jaxretro.training.mesh import describe_mesh, to_host
from jaxretro.training.plan import TrainingPlan, make_plan
from jaxretro.training.run_folder import RunFolder, Snapshot, read_record
from jaxretro.training.signals import StopRequest, exit_as_for
from jaxretro.training.sizing import fit_plan
from jaxretro.training.step import Trainer, TrainState
from jaxretro.training.trackers import require_trackers
from jaxretro.training.validation import validate

log = logging.getLogger(__name__)

# Metrics are read this many steps late, so the device always has work queued.
_STEPS_IN_FLIGHT = 2
_PRECISION_WINDOWS = 16
_REMEDIES = "set memory_gb below the plan's figure, or set accumulation, remat=blocks or member_chunk yourself"


def train(
    sim: Simulator,
    data: Sequence[Trajectory],
    config: TrainConfig | Mapping[str, Any],
    *,
    validation: Sequence[Trajectory] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Simulator:
    """Returns a trained copy of `sim`: on the fair CRPS if it has a noise branch, otherwise on its family's loss.

    Args:
        sim: the simulator to start from; it is left as it was.
        data: trajectories, such as `open_data` gives.
        config: a `TrainConfig`, or a mapping of its settings.
        validation: trajectories on which to report the loss, and the scores of a few rollouts.
        out: a run folder for metrics and checkpoints. The same call again resumes from its latest checkpoint.
            With one, SIGTERM and Ctrl-C save before they exit.
    """
    cache_compilations()
    config = _for_folder(as_config(config), None if out is None else Path(out))
    _require_readable_batch(sim, validation or [], config.batch)
    plan = make_plan(sim, data, config, validation)
    context = nullcontext() if out is None else RunFolder(Path(out), plan.config, sim, plan.sim, data, validation)
    with context as folder, naming_remedies(_REMEDIES):
        # From the host, so that the result is tied to no mesh.
        return jax.device_put(_train(plan, folder))


def _require_readable_batch(sim: Simulator, validation: Sequence[Trajectory], batch: int) -> None:
    """Validation batches are read before any memory is planned."""
    for trajectory in validation[:1]:
        frame = 4 * math.prod(sim.binding.grid or trajectory.grid) * (len(sim.names) or trajectory.shape[-1])
        if (size := batch // jax.process_count() * sim.window_length * frame) > psutil.virtual_memory().total:
            raise MemoryLimitError(f"a batch of {batch:,} windows takes {size / 1e9:,.0f} GB on the host; lower batch")


def _for_folder(config: TrainConfig, out: Path | None) -> TrainConfig:
    require_trackers(config)
    if out is None:
        if config.tensorboard or config.wandb or config.cache is True:
            raise InputError("tensorboard, wandb and cache=true write into the run folder; name one with out=")
    elif saved_steps(out) and (record := read_record(out)):
        stored = parse(TrainConfig, {key: record[key] for key in ("augment", "weighting")}, out)
        return dataclasses.replace(
            config, augment=config.augment or stored.augment, weighting=config.weighting or stored.weighting
        )
    return config


def _train(plan: TrainingPlan, folder: RunFolder | None) -> Simulator:
    config, done = plan.config, folder.step if folder else 0
    if folder:
        folder.require_same_run()
    if folder and done:
        sim = folder.load_latest()
        log.info("%s has done %d of %d steps", folder.path, done, config.steps)
        if done == config.steps:
            folder.begin(sim, read_record(folder.path).get("planned", {}))
            return sim
    else:
        sim = plan.sim.with_precision(plan.expected_precision)
    cache = config.cache if isinstance(config.cache, Path) else folder and folder.path / "latents"
    cache = cache if plan.wants_cache else None
    # The likely precision is planned first, so that what cannot fit is refused before anything runs.
    fitted, trainer, fit = fit_plan(plan, sim, may_cache=bool(cache))
    if not done and config.precision == "auto" and not on_cpu() and not _mixed_will_do(fitted):
        sim = sim.with_precision("float32")
        fitted, trainer, fit = fit_plan(plan, sim, may_cache=bool(cache))
    log.info("%s", fit)
    plan, config = fitted, fitted.config
    ledger = Ledger(config, folder, folder.begin(sim, fit.settings) if folder else [])
    if cache:
        plan.read_from(LatentCache(cache, plan.limited(sim)))
    if done < config.single_steps < config.steps:
        _try_unrolled_steps(plan, trainer, sim)
    moments = folder.read_moments(trainer.state_shapes.moments) if folder and done else None
    state = trainer.initial_state(sim, done, moments)
    del moments
    log.info(
        "Training on %s in %s: %d windows, batch %d x %d members, on %s",
        *(config.objective, sim.precision, len(plan.windows), config.batch, config.members),
        describe_mesh(plan.mesh, config.fsdp),
    )
    log.info("Augmentation: %s", plan.windows.augmentations)
    if config.unroll > 1:
        log.info("From step %d on, each window is unrolled over %d calls", config.single_steps + 1, config.unroll)
    state = _run(plan, trainer, state, ledger, range(done + 1, config.steps + 1))
    return with_arrays(sim, jax.tree.map(to_host, state.weights))


def _try_unrolled_steps(plan: TrainingPlan, trainer: Trainer, sim: Simulator) -> None:
    """Takes each kind of unrolled step on a state that is thrown away: one that will not compile or fit fails now."""
    log.info("Trying the unrolled step")
    state = trainer.initial_state(sim)
    for batch in plan.last_stage_batches():
        state, _ = jax.block_until_ready(trainer.step(state, batch))


def _mixed_will_do(plan: TrainingPlan) -> bool:
    def decide() -> int:
        # One window at a time: that fits wherever a step does, and no memory setting can change the choice.
        probes = batches(plan.windows, 1, plan.config.seed, range(_PRECISION_WINDOWS))
        loss = dataclasses.replace(plan.loss, training=False)
        return choose_precision(jax.device_put(plan.limited(plan.sim), default_device()), loss, probes) == "mixed"

    return bool(decided_by_first(decide))


def _run(plan: TrainingPlan, trainer: Trainer, state: TrainState, ledger: Ledger, steps: range) -> TrainState:
    config = plan.config
    with StopRequest(listen=ledger.folder is not None) as stop, progress_bar() as progress:
        bar = progress.add_task("compiling", total=config.steps, completed=steps.start - 1)
        try:
            for step, batch in zip(steps, plan.batches(range(steps.start - 1, config.steps)), strict=True):
                state, metrics = trainer.step(state, batch)
                validation: dict[str, float] = {}
                try:
                    validation = validate(plan, trainer, state, step)
                finally:  # the step is done, and gets its line even if validation cannot read a frame
                    best = ledger.add(step, metrics, validation, trainer.largest(stop.signal))
                if (best or step % config.save_every == 0) and step < config.steps:
                    ledger.propose(lambda state=state: _snapshot(trainer, state))  # type: ignore[misc]
                if step == config.single_steps < config.steps:  # the next one needs more memory
                    ledger.secure(lambda state=state: _snapshot(trainer, state))  # type: ignore[misc]
                ledger.settle(leaving=_STEPS_IN_FLIGHT)
                progress.update(bar, completed=ledger.step, description=f"loss {ledger.loss:<9.4g}")
                if ledger.signal:
                    break
        except InputError:  # a frame that cannot be read must not cost the steps before it
            if jax.process_count() == 1:
                ledger.close(lambda: _snapshot(trainer, state))
            raise
        ledger.close(lambda: _snapshot(trainer, state))
    if number := ledger.signal or int(trainer.largest(stop.signal)):
        log.info("Stopped and saved at step %d; the same command resumes", ledger.step)
        exit_as_for(number)
    return state


def _snapshot(trainer: Trainer, state: TrainState) -> Snapshot:
    weights, moments = jax.tree.map(to_host, (trainer.frozen | state.weights, state.moments))
    return Snapshot(int(state.step), with_arrays(trainer.skeleton, weights), moments)
