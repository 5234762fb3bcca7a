"""The commands that make and calibrate forecasts."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from jaxretro._util.errors import MOST_MEMBERS, InputError, naming_remedies
from jaxretro.cli.options import (
    FORECAST_REMEDIES,
    Checkpoint,
    Data,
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

_STARTS = "Forecasts in each trajectory, evenly spaced."
_PERTURBATION = "Perturb each member's start by this share of the data's standard deviation."
_SYMMETRIES = "Let each member draw one of the data's symmetries at every call."


@naming_remedies(FORECAST_REMEDIES)
def rollout(
    checkpoint: Checkpoint,
    data: Data,
    out: Annotated[Path | None, Option(help="The NetCDF file to write. [required, but for a dry run]")] = None,
    split: Split = None,
    trajectory: Annotated[
        list[int] | None, Option(min=0, help="Which trajectory to start from; repeat it for several. [default: 0]")
    ] = None,
    trajectories: Annotated[str | None, Option(metavar="N|all", help="Take the first so many, or all.")] = None,
    start: Start = None,
    starts: Annotated[int | None, Option(min=1, help=_STARTS)] = None,
    steps: Steps = None,
    members: Annotated[
        int | None, Option(min=1, max=MOST_MEMBERS, help="[default: 16, or 1 where they would not differ]")
    ] = None,
    perturbation: Annotated[float | None, Option(min=0, help=_PERTURBATION)] = None,
    symmetries: Annotated[bool, Option("--symmetries", help=_SYMMETRIES)] = False,
    truth: Annotated[bool, Option("--truth", help="Add the data's own frames.")] = False,
    mean: Annotated[bool, Option("--mean", help="Add the members' mean.")] = False,
    spread: Annotated[bool, Option("--spread", help="Add their standard deviation.")] = False,
    quantile: Annotated[list[float] | None, Option(help="Add a quantile, such as 0.95. It repeats.")] = None,
    interval: Annotated[list[float] | None, Option(help="Add a central interval, such as 0.9. It repeats.")] = None,
    threshold: Annotated[
        list[str] | None, Option(metavar="FIELD=VALUE", help="Add the probability of exceeding this. It repeats.")
    ] = None,
    no_members: Annotated[bool, Option("--no-members", help="Keep only the statistics.")] = False,
    no_calibration: Annotated[bool, Option("--no-calibration", help="Ignore the checkpoint's calibration.")] = False,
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
    """Write ensemble forecasts that xarray opens."""
    from jaxretro._util.compilation import cache_compilations
    from jaxretro.checkpoint import load_on_host
    from jaxretro.data.dataset import open_preferring
    from jaxretro.forecast.collection import collect
    from jaxretro.forecast.netcdf import estimate_forecast, require_writable, write_collection

    if out := require_out(out, dry_run, "NetCDF file"):
        require_writable(out, overwrite)
    dataset = open_preferring(data, split, default="test")
    options: dict[str, Any] = {
        "trajectory": _chosen(trajectory, trajectories, len(dataset)),
        **{"start": start, "starts": starts, "steps": steps, "members": members, "seed": seed, "memory_gb": memory_gb},
        **{"perturbation": perturbation, "symmetries": symmetries or None},
        **{"keep_members": not no_members, "truth": truth, "mean": mean, "spread": spread},
        **{"quantiles": quantile or (), "intervals": interval or None, "thresholds": _thresholds(threshold or [])},
    }
    with target(dry_run, device, devices):
        sim = load_on_host(checkpoint).with_limits(member_chunk=member_chunk, frame_chunk=frame_chunk)
        sim = sim.with_precision(precision or sim.precision).with_calibration(
            None if no_calibration else sim.calibration
        )
        if out is None:
            fit = estimate_forecast(sim, dataset, **options)
            print(f"{fit}\nFLOPs of matmuls in a chunk, over all devices: {fit.flops:.3g}")
            return
    cache_compilations()
    write_collection(forecasts := collect(sim, dataset, **options), out, overwrite)
    several = f"{len(forecasts)} forecasts, " if len(forecasts) > 1 else ""
    calibrated = ", calibrated" if forecasts.sources[0].calibration else ""
    print(f"Wrote {out}: {several}{forecasts.members} members, {forecasts.steps} frames{calibrated}")


@naming_remedies(FORECAST_REMEDIES)
def calibrate(
    checkpoint: Checkpoint,
    data: Data,
    out: Annotated[Path, Option(help="The checkpoint to write: a new one, or the same.")],
    members: Annotated[int, Option(min=2, max=MOST_MEMBERS, help="The size of each ensemble.")] = 16,
    start: Start = None,
    starts: Annotated[int, Option(min=1, help=_STARTS)] = 1,
    steps: Steps = None,
    level: Annotated[list[float] | None, Option(help="An interval besides 0.5, 0.8, 0.9 and 0.95. It repeats.")] = None,
    perturbation: Annotated[float, Option(min=0, help=_PERTURBATION)] = 0.0,
    symmetries: Annotated[bool, Option("--symmetries", help=_SYMMETRIES)] = False,
    seed: Seed = 0,
    memory_gb: Memory = None,
    member_chunk: MemberChunk = None,
    frame_chunk: FrameChunk = None,
    overwrite: Overwrite = False,
) -> None:
    """Correct the spread and fit conformal intervals, on the validation split."""
    from jaxretro.evaluation.calibrating_job import run_calibration

    limits = {"member_chunk": member_chunk, "frame_chunk": frame_chunk}
    options: dict[str, Any] = {"members": members, "start": start, "starts": starts, "steps": steps, "seed": seed}
    options |= {"levels": level or (), "perturbation": perturbation, "symmetries": symmetries, "memory_gb": memory_gb}
    print(f"Wrote {out}: {run_calibration(checkpoint, data, out, overwrite, limits, **options)}")


def _chosen(numbers: list[int] | None, first: str | None, count: int) -> int | list[int]:
    if first is None:
        return numbers if numbers and len(numbers) > 1 else (numbers or [0])[0]
    if numbers:
        raise InputError("give either --trajectory or --trajectories")
    if first != "all" and not (first.isdecimal() and int(first)):
        raise InputError(f"--trajectories takes how many, or all; got {first!r}")
    return list(range(count if first == "all" else min(int(first), count)))


def _thresholds(assignments: list[str]) -> dict[str, list[float]]:
    thresholds: dict[str, list[float]] = {}
    for assignment in assignments:
        name, value = assignment.rsplit("=", 1) if "=" in assignment else ("", "")
        try:
            thresholds.setdefault(name.strip(), []).append(float(value))
        except ValueError:
            raise InputError(f"--threshold takes FIELD=VALUE, such as buoyancy=0.8; got {assignment!r}") from None
    return thresholds
