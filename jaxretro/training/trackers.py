"""Copies of a run's metrics for TensorBoard and Weights & Biases."""

import uuid
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from jaxretro._util.extras import import_extra
from jaxretro._util.files import staged
from jaxretro.training.config import TrainConfig

Tracker = Callable[[Mapping[str, float]], None]


def require_trackers(config: TrainConfig) -> None:
    if config.tensorboard:
        import_extra("tensorboardX", "tensorboard")
    if config.wandb:
        import_extra("wandb", "wandb")


def open_trackers(config: TrainConfig, run: Path, record: dict[str, Any], done: int, stack: ExitStack) -> list[Tracker]:
    """Each takes a line of metrics, and is closed with `stack`."""
    trackers = [_tensorboard(run, done, stack)] if config.tensorboard else []
    return [*trackers, _wandb(config.wandb, run, record, stack)] if config.wandb else trackers


def _tensorboard(run: Path, done: int, stack: ExitStack) -> Tracker:
    # Steps past the checkpoint are about to be done again, so viewers are told to drop them.
    writer = import_extra("tensorboardX").SummaryWriter(
        str(run / "tensorboard"), purge_step=done + 1 if done else None, filename_suffix=f".{uuid.uuid4().hex[:8]}"
    )
    stack.enter_context(writer)

    def log(line: Mapping[str, float]) -> None:
        for name in line.keys() - {"step"}:
            writer.add_scalar(name, line[name], line["step"])

    return log


def _wandb(project: str, run: Path, record: dict[str, Any], stack: ExitStack) -> Tracker:
    identity = run / "wandb_id"
    if not identity.is_file():
        with staged(identity) as draft:
            draft.write_text(uuid.uuid4().hex, encoding="utf-8")
    options = {"id": identity.read_text(encoding="utf-8"), "resume": "allow", "name": run.resolve().name}
    tracked = stack.enter_context(import_extra("wandb").init(project=project, dir=run, config=record, **options))
    tracked.define_metric("*", step_metric="step")  # its own counter cannot go back after a resume
    return lambda line: tracked.log(dict(line))
