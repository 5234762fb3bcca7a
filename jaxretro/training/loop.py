"""The training loop."""

import dataclasses
import logging
import math
import os
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxretro.compilation import cache_compilations
from jaxretro.data.batches import Windows, batches
from jaxretro.errors import DivergenceError, InputError
from jaxretro.layers.precision import Precision, on_cpu
from jaxretro.progress import progress_bar
from jaxretro.simulator import Observation, Simulator
from jaxretro.training.auto_precision import choose_precision
from jaxretro.training.config import DEFAULT_MEMBERS, TrainConfig, as_config
from jaxretro.training.objectives import WindowLoss
from jaxretro.training.optimizer import groups_for_data
from jaxretro.training.run_folder import RunFolder
from jaxretro.training.step import Metrics, Trainer, TrainState, make_mesh
from jaxretro.trajectory import Trajectory
from jaxretro.weights import Group, require_plain, with_arrays

log = logging.getLogger(__name__)

# Metrics are read this many steps late, so the device always has work queued.
_STEPS_IN_FLIGHT = 2
_MOST_SKIPPED_IN_A_ROW = 20
_PRECISION_PROBES = 4
_ADAPTATION_STREAM = 2**32 - 1  # steps fold their own numbers into the seed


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
        data: trajectories, such as `open_well` gives.
        config: a `TrainConfig`, or a mapping of its settings.
        validation: trajectories on which to report the loss.
        out: a run folder for metrics and checkpoints. The same call again resumes from its latest checkpoint.
    """
    config = _resolve(as_config(config), sim)
    require_plain(sim)
    data = list(data)
    if not data:
        raise InputError("there are no trajectories to train on")
    given, sim = sim, sim.adapt(data, jax.random.fold_in(jax.random.key(config.seed), _ADAPTATION_STREAM))
    windows = Windows(sim, data)
    held_out = None if validation is None else Windows(sim, validation)
    if held_out is not None:
        for _ in _validation_batches(held_out, config):
            pass  # a bad frame is found now, and not after hundreds of steps
    cache_compilations()
    with nullcontext() if out is None else RunFolder(Path(out), config, given, sim, data) as folder:
        return _train(sim, groups_for_data(given, sim, windows.trajectories[0]), config, windows, held_out, folder)


def _train(
    sim: Simulator,
    groups: Mapping[str, Group],
    config: TrainConfig,
    windows: Windows,
    held_out: Windows | None,
    folder: RunFolder | None,
) -> Simulator:
    loss = WindowLoss(str(config.objective), config.members or 1)
    done = folder.step if folder else 0
    if folder and done:
        sim = folder.load_latest()
        log.info("%s has done %d of %d steps", folder.path, done, config.steps)
        if done == config.steps:
            return sim
    else:
        sim = sim.with_precision(_precision(sim, loss, windows, config))
    trainer = Trainer(sim, loss, config, make_mesh(config), groups)
    state = trainer.initial_state(sim)
    if folder:
        folder.begin(sim)
        state = folder.restore_optimizer(trainer, state) if done else state
    log.info(
        "Training on %s in %s: %d windows, batch %d x %d members, on %d of %d devices",
        *(loss.objective, sim.precision, len(windows), config.batch, loss.members),
        *(trainer.mesh.size, jax.local_device_count()),
    )
    state = _run(trainer, state, range(done, config.steps), windows, held_out, folder)
    # Through the host, so that the result is tied to no mesh.
    return with_arrays(sim, {name: jnp.asarray(np.asarray(array)) for name, array in state.parameters.items()})


def _resolve(config: TrainConfig, sim: Simulator) -> TrainConfig:
    members = config.members or (DEFAULT_MEMBERS if sim.is_probabilistic else 1)
    objective = config.objective or ("crps" if sim.is_probabilistic else sim.deterministic_objective)
    if members > 1 and not sim.is_probabilistic:
        raise InputError(f"a deterministic simulator has one member, not {members}; retrofit it to train an ensemble")
    if members == 1 and sim.is_probabilistic and objective == "crps":
        raise InputError("members must be at least 2: with one, the CRPS is the absolute error and teaches no spread")
    return dataclasses.replace(config, members=members, objective=objective)  # type: ignore[arg-type]


def _precision(sim: Simulator, loss: WindowLoss, windows: Windows, config: TrainConfig) -> Precision:
    if config.precision != "auto":
        return config.precision
    if on_cpu():
        return sim.precision
    share = config.batch // config.accumulation // make_mesh(config).size
    probes = batches(windows, share, config.seed, range(_PRECISION_PROBES))
    return choose_precision(sim, dataclasses.replace(loss, training=False), probes)


def _run(
    trainer: Trainer,
    state: TrainState,
    steps: range,
    windows: Windows,
    held_out: Windows | None,
    folder: RunFolder | None,
) -> TrainState:
    config = trainer.config
    pending: deque[tuple[int, Metrics, dict[str, float]]] = deque()
    skipped = 0

    def record(leaving: int) -> None:
        nonlocal skipped
        while len(pending) > leaving:
            line = _line(*pending.popleft())
            if folder:
                folder.log(line)
            skipped = _count_skipped(line, skipped, config)
            progress.update(bar, advance=1, description=f"loss {line['loss']:<9.4g}")

    def save() -> None:
        record(leaving=0)
        if folder and int(state.step) > folder.step:
            folder.save(trainer, state)

    with progress_bar() as progress:
        bar = progress.add_task("compiling", total=config.steps, completed=steps.start)
        try:
            for step, batch in enumerate(batches(windows, config.batch, config.seed, steps), steps.start + 1):
                state, metrics = trainer.step(state, batch)
                extra: dict[str, float] = {}
                pending.append((step, metrics, extra))
                if held_out is not None and (step == config.steps or step % config.validate_every == 0):
                    extra["validation_loss"] = _validate(trainer, state, held_out)
                    log.info("Step %d: validation loss %.5g", step, extra["validation_loss"])
                record(leaving=_STEPS_IN_FLIGHT)
                if folder and step % config.save_every == 0:
                    save()
        except InputError:  # a frame that cannot be read must not cost the steps before it
            save()
            raise
        save()
    return state


def _line(step: int, metrics: Metrics, extra: dict[str, float]) -> dict[str, float]:
    return {"step": step, **{name: float(value) for name, value in metrics._asdict().items()}, **extra}


def _count_skipped(line: dict[str, float], skipped: int, config: TrainConfig) -> int:
    if math.isfinite(line["grad_norm"]):
        return 0
    log.warning("Step %d has a non-finite gradient and was skipped", line["step"])
    if skipped + 1 >= min(_MOST_SKIPPED_IN_A_ROW, config.steps):
        raise DivergenceError(
            f"training stopped at step {line['step']} after {skipped + 1} non-finite gradients in a row; "
            "lower the rates, set precision=float32, or check the data"
        )
    return skipped + 1


def _validate(trainer: Trainer, state: TrainState, windows: Windows) -> float:
    """The loss without dropout, on the same windows and draws every time."""
    loss = dataclasses.replace(trainer.loss, training=False)  # type: ignore[type-var]
    chosen = enumerate(_validation_batches(windows, trainer.config))
    return float(np.mean([trainer.mean_loss(loss, state, batch, index) for index, batch in chosen]))


def _validation_batches(windows: Windows, config: TrainConfig) -> Iterable[Observation]:
    count = min(config.validation_batches, -(-len(windows) // config.batch))
    return batches(windows, config.batch, config.seed, range(count))
