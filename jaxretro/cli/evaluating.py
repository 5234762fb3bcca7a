"""The command that scores forecasts."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from jaxretro._util.errors import MOST_MEMBERS, naming_remedies
from jaxretro.cli.options import (
    FORECAST_REMEDIES,
    Device,
    Devices,
    DryRun,
    FrameChunk,
    MemberChunk,
    Memory,
    Overwrite,
    Precision,
    Seed,
    Split,
    Start,
    Steps,
    require_out,
    target,
)


@naming_remedies(FORECAST_REMEDIES)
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

    if out := require_out(out, dry_run, "report folder"):
        require_writable(out, overwrite)
    limits = {"member_chunk": member_chunk, "frame_chunk": frame_chunk}
    options: dict[str, Any] = {"members": members, "start": start, "steps": steps, "memory_gb": memory_gb}
    options |= {"perturbation": perturbation, "conventions": conventions}
    with target(dry_run, device, devices):
        inputs = open_inputs(checkpoints, data, split, trajectories, baseline, precision, limits)
        if out is None:
            fit = estimate_evaluation(inputs, **options)
            print(f"{fit}\nFLOPs of matmuls in the largest row's chunk: {fit.flops:.3g}")
            return
    evaluation = run_evaluation(inputs, out, overwrite=overwrite, seed=seed, **options)
    print_summary(evaluation)
    print(f"Report: {out / 'report.html'}")
