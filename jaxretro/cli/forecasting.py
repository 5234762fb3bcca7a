"""The commands that make forecasts."""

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


@naming_remedies(FORECAST_REMEDIES)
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
    from jaxretro.data.dataset import open_preferring
    from jaxretro.forecast.netcdf import estimate_forecast, require_writable, write_forecast

    if out := require_out(out, dry_run, "NetCDF file"):
        require_writable(out, overwrite)
    dataset = open_preferring(data, split, default="test")
    if trajectory >= len(dataset):
        raise InputError(f"there is no trajectory {trajectory}: {data} has {len(dataset)}, counted from 0")
    options: dict[str, Any] = {"start": start, "steps": steps, "members": members, "memory_gb": memory_gb}
    with target(dry_run, device, devices):
        sim = load_on_host(checkpoint).with_limits(member_chunk=member_chunk, frame_chunk=frame_chunk)
        sim = sim.with_precision(precision or sim.precision)
        if out is None:
            fit = estimate_forecast(sim, dataset[trajectory], **options)
            print(f"{fit}\nFLOPs of matmuls in a chunk, over all devices: {fit.flops:.3g}")
            return
    cache_compilations()
    members, steps = write_forecast(sim, dataset[trajectory], out, seed=seed, overwrite=overwrite, **options)
    print(f"Wrote {out}: {members} members, {steps} frames")
