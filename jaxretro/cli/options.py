"""Arguments and options that several commands take, and how they are read."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option
from typer.core import TyperCommand, TyperOption

from jaxretro._util.errors import InputError

Checkpoint = Annotated[Path, Argument(help="A checkpoint, or a run folder for its latest.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier result.")]
Data = Annotated[Path, Argument(help="A dataset's folder, or one file.")]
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

FORECAST_REMEDIES = "set --memory-gb below the plan's figure, or pass --member-chunk 1 and --frame-chunk 1"


def target(dry_run: bool, device: str | None, devices: int | None) -> AbstractContextManager[None]:
    """The context in which a command works: this machine's devices, or those that its dry run names."""
    if device is None:
        if devices is not None:
            raise InputError("--devices counts the GPUs of a dry run; name their kind with --device")
        return nullcontext()
    if not dry_run:
        raise InputError("--device is for --dry-run; a real run takes the devices that JAX finds")
    from jaxretro._util.offline import compiling_for

    return compiling_for(device, devices or 1)


def require_out(out: Path | None, dry_run: bool, what: str) -> Path | None:
    """Where to write, or None for a dry run."""
    if out is None and not dry_run:
        raise InputError(f"name the {what} with --out")
    return None if dry_run else out


class Command(TyperCommand):
    """Refuses a repeated option, of which the last would otherwise win in silence."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            if not isinstance(option, TyperOption) or option.multiple or (option.is_flag and not option.secondary_opts):
                continue  # each counts, or all say the same
            if given.count(option) > 1:
                raise InputError(f"{'/'.join([*option.opts, *option.secondary_opts])} is given twice; give it once")
        return super().parse_args(ctx, args)
