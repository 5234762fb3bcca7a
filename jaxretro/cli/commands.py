"""The commands. Each imports what it needs when it runs, so that `--help` answers at once."""

import logging
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from jaxretro._util.errors import MOST_MEMBERS, InputError, naming_remedies
from jaxretro.cli import converting
from jaxretro.cli.options import Checkpoint, Command, Overwrite

app = typer.Typer(
    help="Retrofit deterministic PDE simulators into calibrated ensemble models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
command = app.command(cls=Command)

Data = Annotated[Path, Argument(help="A Well dataset's folder, or one file.")]
Assignments = Annotated[list[str] | None, Argument(metavar="[KEY=VALUE]...", help="Other settings.")]
Split = Annotated[str | None, Option(help="train, valid or test. [default: test, where there are splits]")]
Start = Annotated[int | None, Option(min=1, help="Frames given. [default: as few as possible]")]
Steps = Annotated[int | None, Option(min=1, max=10**9, help="Frames to predict. [default: to the trajectory's end]")]
Seed = Annotated[int, Option(min=0, max=10**8)]
Precision = Annotated[Literal["float32", "highest", "mixed"] | None, Option(help="[default: the checkpoint's]")]
Run = Annotated[Path | None, Option(help="The run folder. [required, but for a dry run]")]
DryRun = Annotated[bool, Option("--dry-run", help="Only plan and compile, and report the memory and FLOPs.")]
Device = Annotated[str | None, Option(help="h100 or a100: a dry run compiles for that GPU, without one.")]
Devices = Annotated[int | None, Option(min=1, max=4096, help="How many such GPUs. [default: 1]")]
Distributed = Annotated[bool, Option("--distributed", help="Join the other processes of a cluster job.")]
Memory = Annotated[float | None, Option(help="The GB to take on each device. [default: what it offers]")]
MemberChunk = Annotated[int | None, Option(min=1, help="Members at once on a device. [default: as fit]")]
FrameChunk = Annotated[int | None, Option(min=1, help="Frames decoded at once. [default: as fit]")]

_FORECAST_REMEDIES = "set --memory-gb below the plan's figure, or pass --member-chunk 1 and --frame-chunk 1"


def _target(dry_run: bool, device: str | None, devices: int | None) -> AbstractContextManager[None]:
    """The context in which a command works: this machine's devices, or those that its dry run names."""
    if device is None:
        if devices is not None:
            raise InputError("--devices counts the GPUs of a dry run; name their kind with --device")
        return nullcontext()
    if not dry_run:
        raise InputError("--device is for --dry-run; a real run takes the devices that JAX finds")
    from jaxretro._util.offline import compiling_for

    return compiling_for(device, devices or 1)


def _require_out(out: Path | None, dry_run: bool, what: str) -> Path | None:
    """Where to write, or None for a dry run."""
    if out is None and not dry_run:
        raise InputError(f"name the {what} with --out")
    return None if dry_run else out


def _start_training(out: Path | None, dry_run: bool, distributed: bool) -> Path | None:
    """The folder to train in, or None for a dry run."""
    from jaxretro.training.hosts import is_first, join_processes

    out = _require_out(out, dry_run, "run folder")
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
    with _target(dry_run, device, devices):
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
    with _target(dry_run, device, devices):
        estimate = run_job(job_config(config, given + (assignments or [])), _start_training(out, dry_run, distributed))
    print(estimate or f"Finished {out}")


@command
@naming_remedies(_FORECAST_REMEDIES)
def rollout(
    checkpoint: Checkpoint,
    data: Data,
    out: Annotated[Path | None, Option(help="The NetCDF file to write. [required, but for a dry run]")] = None,
    split: Split = None,
    trajectory: Annotated[int, Option(min=0, help="Which trajectory to start from.")] = 0,
    start: Start = None,
    steps: Steps = None,
    members: Annotated[
        int | None, Option(min=1, max=MOST_MEMBERS, help="[default: 16, or 1 for a deterministic model]")
    ] = None,
    seed: Seed = 0,
    precision: Precision = None,
    memory_gb: Memory = None,
    member_chunk: MemberChunk = None,
    frame_chunk: FrameChunk = None,
    dry_run: DryRun = False,
    device: Device = None,
    devices: Devices = None,
    overwrite: Overwrite = False,
) -> None:
    """Write an ensemble forecast that xarray opens."""
    from jaxretro._util.compilation import cache_compilations
    from jaxretro.checkpoint import load_on_host
    from jaxretro.data.well import open_preferring
    from jaxretro.forecast.netcdf import estimate_forecast, require_writable, write_forecast

    if out := _require_out(out, dry_run, "NetCDF file"):
        require_writable(out, overwrite)
    dataset = open_preferring(data, split, default="test")
    if trajectory >= len(dataset):
        raise InputError(f"there is no trajectory {trajectory}: {data} has {len(dataset)}, counted from 0")
    options: dict[str, Any] = {"start": start, "steps": steps, "members": members, "memory_gb": memory_gb}
    with _target(dry_run, device, devices):
        sim = load_on_host(checkpoint).with_limits(member_chunk=member_chunk, frame_chunk=frame_chunk)
        sim = sim.with_precision(precision or sim.precision)
        if out is None:
            fit = estimate_forecast(sim, dataset[trajectory], **options)
            print(f"{fit}\nFLOPs of matmuls in a chunk, over all devices: {fit.flops:.3g}")
            return
    cache_compilations()
    members, steps = write_forecast(sim, dataset[trajectory], out, seed=seed, overwrite=overwrite, **options)
    print(f"Wrote {out}: {members} members, {steps} frames")


@command
@naming_remedies(_FORECAST_REMEDIES)
def evaluate(
    checkpoints: Annotated[list[Path], Argument(help="Checkpoints or run folders.")],
    data: Annotated[list[Path], Option(help="A Well dataset's folder, or one file. Repeat it to score several.")],
    out: Annotated[Path | None, Option(help="The report folder. [required, but for a dry run]")] = None,
    split: Split = None,
    trajectories: Annotated[int | None, Option(min=1, help="Score only the first so many of each.")] = None,
    start: Start = None,
    steps: Steps = None,
    members: Annotated[int, Option(min=2, max=MOST_MEMBERS, help="The size of each ensemble.")] = 16,
    baseline: Annotated[
        str | None, Option(help="The row that the verdict compares with. [default: the best deterministic model]")
    ] = None,
    perturbation: Annotated[
        float | None,
        Option(min=0, help="The perturbed row's initial spread, over the data's; 0 leaves it out. [default: 0.1]"),
    ] = None,
    conventions: Annotated[
        Literal["unit_free", "paper", "lola", "the_well"], Option(help="Whose VRMSE and spread-skill ratio.")
    ] = "unit_free",
    seed: Seed = 0,
    precision: Precision = None,
    memory_gb: Memory = None,
    member_chunk: MemberChunk = None,
    frame_chunk: FrameChunk = None,
    dry_run: DryRun = False,
    device: Device = None,
    devices: Devices = None,
    overwrite: Overwrite = False,
) -> None:
    """Score models beside baselines, and report whether one is better."""
    from jaxretro.cli.printing import print_summary
    from jaxretro.evaluation.job import estimate_evaluation, open_inputs, run_evaluation
    from jaxretro.evaluation.report import require_writable

    if out := _require_out(out, dry_run, "report folder"):
        require_writable(out, overwrite)
    limits = {"member_chunk": member_chunk, "frame_chunk": frame_chunk}
    options: dict[str, Any] = {"members": members, "start": start, "steps": steps, "memory_gb": memory_gb}
    options |= {"perturbation": perturbation, "conventions": conventions}
    with _target(dry_run, device, devices):
        inputs = open_inputs(checkpoints, data, split, trajectories, baseline, precision, limits)
        if out is None:
            fit = estimate_evaluation(inputs, **options)
            print(f"{fit}\nFLOPs of matmuls in the largest row's chunk: {fit.flops:.3g}")
            return
    evaluation = run_evaluation(inputs, out, overwrite=overwrite, seed=seed, **options)
    print_summary(evaluation)
    print(f"Report: {out / 'report.html'}")


@command
def inspect(
    path: Annotated[Path, Argument(help="A checkpoint, a run folder, a Well dataset's folder, or one file.")],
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
