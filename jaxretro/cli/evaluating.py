"""The command that scores forecasts."""

import runpy
import sys
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from jaxretro._util.errors import MOST_MEMBERS, InputError, naming_remedies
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
    checkpoints: Annotated[list[Path], Argument(help="Checkpoints, run folders or forecast files.")],
    data: Annotated[list[Path], Option(help="A dataset's folder, or one file. Repeat it to score several.")],
    out: Annotated[Path | None, Option(help="The report folder. [required, but for a dry run]")] = None,
    split: Split = None,
    trajectories: Annotated[int | None, Option(min=1, help="Score only the first so many of each.")] = None,
    start: Start = None,
    starts: Annotated[
        int | None, Option(min=1, help="Forecasts in each trajectory. [default: 1, or all of a forecast file's]")
    ] = None,
    steps: Steps = None,
    members: Annotated[int, Option(min=2, max=MOST_MEMBERS, help="The size of each ensemble.")] = 16,
    baseline: Annotated[
        str | None, Option(help="The row that the verdict compares with. [default: the best free ensemble]")
    ] = None,
    perturbation: Annotated[
        float | None,
        Option(
            min=0, help="The perturbed rows' initial spread; 0 leaves them out. [default: chosen on the valid split]"
        ),
    ] = None,
    symmetries: Annotated[
        bool | None,
        Option(help="Sample symmetries for the probabilistic models too, or for no row. [default: free ensembles]"),
    ] = None,
    threshold: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="Score whether a field or quantity exceeds this. Repeats.")
    ] = None,
    quantity: Annotated[
        list[str] | None, Option(metavar="[NAME=]FILE.py:FUNCTION", help="Score this function of a frame. Repeats.")
    ] = None,
    conventions: Annotated[
        Literal["unit_free", "paper", "lola", "the_well"],
        Option(help="All but the first weigh cells alike, and have their own VRMSE."),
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
    options |= {"perturbation": perturbation, "conventions": conventions, "starts": starts, "symmetries": symmetries}
    options |= {"thresholds": _thresholds(threshold or []), "quantities": _quantities(quantity or [])}
    with target(dry_run, device, devices):
        inputs = open_inputs(checkpoints, data, split, trajectories, baseline, precision, limits)
        if out is None:
            fit = estimate_evaluation(inputs, **options)
            print(f"{fit}\nFLOPs of matmuls in the largest row's chunk: {fit.flops:.3g}")
            return
    evaluation = run_evaluation(inputs, out, overwrite=overwrite, seed=seed, **options)
    print_summary(evaluation)
    print(f"Report: {out / 'report.html'}")


def _thresholds(given: list[str]) -> dict[str, list[float]]:
    thresholds: dict[str, list[float]] = {}
    for text in given:
        name, _, value = text.rpartition("=")
        try:
            thresholds.setdefault(name.strip(), []).append(float(value if name else ""))
        except ValueError:
            raise InputError(f"--threshold takes a name and one number, as in buoyancy=0.8; got {text!r}") from None
    return thresholds


def _quantities(given: list[str]) -> dict[str, Any]:
    """Runs the files that the user names, each once."""
    quantities: dict[str, Any] = {}
    modules: dict[str, dict[str, Any]] = {}
    for text in given:
        place, _, function = text.rpartition(":")
        name, _, file = ("", "", place) if Path(place).is_file() or "=" not in place else place.partition("=")
        if not (path := Path(file).expanduser()).is_file():
            raise InputError(
                f"--quantity takes a file and a function in it, as in Nu=physics.py:nusselt; {text!r} names no file"
            )
        if file not in modules:
            sys.path.append(str(path.resolve().parent))  # for the modules beside it
            try:
                modules[file] = runpy.run_path(str(path), run_name=path.stem)
            except Exception as error:
                raise InputError(f"{file} fails: {type(error).__name__}: {error}") from error
        if not callable(modules[file].get(function)):
            raise InputError(f"{file} has no function {function!r}")
        if (name := name.strip() or function) in quantities:
            raise InputError(f"two quantities are named {name}")
        quantities[name] = modules[file][function]
    return quantities
