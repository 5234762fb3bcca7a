"""The commands. Each imports what it needs when it runs, so that `--help` answers at once."""

import logging
from pathlib import Path
from typing import Annotated, Literal

import typer
from typer import Argument, Option

from jaxretro.cli import converting, evaluating, forecasting
from jaxretro.cli.options import (
    Assignments,
    Checkpoint,
    Command,
    Data,
    Device,
    Devices,
    Distributed,
    DryRun,
    Memory,
    Run,
    Seed,
    require_out,
    target,
)

app = typer.Typer(
    help="Retrofit deterministic PDE simulators into calibrated ensemble models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
command = app.command(cls=Command)


def _start_training(out: Path | None, dry_run: bool, distributed: bool) -> Path | None:
    """The folder to train in, or None for a dry run."""
    from jaxretro.training.hosts import is_first, join_processes

    out = require_out(out, dry_run, "run folder")
    join_processes(distributed)
    if not is_first():
        logging.getLogger("jaxretro").setLevel(logging.ERROR)
    return out


@command
def demo(
    assignments: Assignments = None,
    out: Annotated[Path, Option(help="The folder for data, runs and report.")] = Path("jaxretro-demo"),
    seed: Seed = 0,
    backbone: Annotated[
        Literal["lola", "walrus", "poseidon"] | None, Option(help="The model family. [default: lola]")
    ] = None,
) -> None:
    """Run the whole method on simulated turbulence.

    It takes a few minutes on a CPU, and downloads nothing. The same command again resumes.
    """
    from jaxretro.cli.demo import run_demo
    from jaxretro.cli.printing import print_summary

    evaluation = run_demo(out, seed, ([f"family={backbone}"] if backbone else []) + (assignments or []))
    print_summary(evaluation)
    print(f"Report: {out / 'report' / 'report.html'}")


command(converting.convert)
command(converting.export)


@command
def retrofit(
    checkpoint: Checkpoint,
    data: Data,
    assignments: Assignments = None,
    out: Run = None,
    dry_run: DryRun = False,
    device: Device = None,
    devices: Devices = None,
    distributed: Distributed = False,
    recipe: Annotated[str, Option(help="paper, or calibrated, which also trains on rollouts and spectra.")] = "paper",
    steps: Annotated[int | None, Option(help="Optimiser steps.")] = None,
    batch: Annotated[int | None, Option(help="Windows per step, over all devices.")] = None,
    members: Annotated[int | None, Option(help="Members per window.")] = None,
    seed: Annotated[int | None, Option()] = None,
    save_every: Annotated[int | None, Option(help="Steps between checkpoints.")] = None,
    memory_gb: Memory = None,
) -> None:
    """Add a noise branch and fine-tune on the fair CRPS.

    The defaults are the paper's for the checkpoint's family. The same command again resumes.
    """
    from jaxretro.training.recipe import run_retrofit

    options = {
        "steps": steps,
        "batch": batch,
        "members": members,
        "seed": seed,
        "save_every": save_every,
        "memory_gb": memory_gb,
    }
    given = [f"{key}={value}" for key, value in options.items() if value is not None]
    with target(dry_run, device, devices):
        folder = _start_training(out, dry_run, distributed)
        estimate = run_retrofit(checkpoint, data, folder, given + (assignments or []), recipe)
    print(estimate or f"Finished {out}")


@command
def train(
    config: Annotated[str, Argument(help="A YAML file, or the name of a shipped one such as adapt.")],
    assignments: Assignments = None,
    out: Run = None,
    dry_run: DryRun = False,
    device: Device = None,
    devices: Devices = None,
    distributed: Distributed = False,
    memory_gb: Memory = None,
) -> None:
    """Run any other training, from a checkpoint or from scratch.

    The same command again resumes.
    """
    from jaxretro.training.job import job_config, run_job

    given = [] if memory_gb is None else [f"memory_gb={memory_gb}"]
    with target(dry_run, device, devices):
        estimate = run_job(job_config(config, given + (assignments or [])), _start_training(out, dry_run, distributed))
    print(estimate or f"Finished {out}")


command(forecasting.calibrate)
command(forecasting.rollout)
command(evaluating.evaluate)


@command
def inspect(
    path: Annotated[Path, Argument(help="A checkpoint, a run folder, a dataset's folder, or one file.")],
    audit: Annotated[bool, Option(help="Read all frames for non-finite values, repeats and copies.")] = True,
) -> None:
    """Describe a checkpoint, or describe and audit a dataset. Exits with 1 if it finds problems."""
    from jaxretro.cli.inspection import Problem, inspect_path

    found = False
    for line in inspect_path(path, audit):
        print(line, flush=True)
        found |= isinstance(line, Problem)
    if found:
        raise typer.Exit(1)


@command
def simulate(
    name: Annotated[Literal["kolmogorov", "kuramoto_sivashinsky"], Argument(help="The system.")],
    out: Annotated[Path, Argument(help="The dataset folder to write.")],
    assignments: Assignments = None,
    seed: Annotated[int | None, Option(help="[default: 0]")] = None,
) -> None:
    """Generate a small dataset in The Well's format.

    Settings: train, valid and test (trajectories), frames, test_frames and grid.
    """
    from jaxretro._util.settings import override, parse
    from jaxretro.data import simulation

    given = [] if seed is None else [f"seed={seed}"]
    config = parse(simulation.SimulationConfig, override({}, given + (assignments or [])), name)
    simulation.simulate(name, out, config)
    print(f"Wrote {out}")
