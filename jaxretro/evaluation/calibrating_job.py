"""Calibrating a checkpoint on a dataset's validation split, and storing the result without harm to either."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxretro import checkpoint
from jaxretro._util.compilation import cache_compilations
from jaxretro._util.errors import InputError
from jaxretro._util.files import require_place, require_space, staged
from jaxretro.core.calibration import Calibration
from jaxretro.core.weights import named_arrays
from jaxretro.data.dataset import find_splits, open_data
from jaxretro.evaluation.calibrating import calibrate


def run_calibration(
    source: Path, data: Path, out: Path, overwrite: bool, limits: Mapping[str, Any], **options: Any
) -> Calibration:
    """Where `out` is the checkpoint itself, only its description is replaced, in one step."""
    folder = checkpoint.find_checkpoint(source)
    _require_no_run(out)
    in_place = out.exists() and out.samefile(folder)
    description = checkpoint.read_description(path := folder / checkpoint.DESCRIPTION)
    if in_place and description.calibration and not overwrite:
        raise InputError(f"{out} is calibrated already; choose another path, or pass --overwrite")
    if in_place:
        require_place(out)
    earlier = [path] if in_place else checkpoint.require_writable(out, overwrite)
    if "valid" not in find_splits(data):
        raise InputError(
            f"{data} has no validation split, and a calibration is fitted on no other: training data would make it too "
            "narrow, and test data would flatter its scores. Add a folder named valid, or splits to its dataset.yaml"
        )
    validation, sim = open_data(data, "valid"), checkpoint.load_on_host(folder)
    if not in_place:
        require_space(out, sum(array.nbytes for array in named_arrays(sim).values()))
    cache_compilations()
    with staged(path if in_place else out, earlier) as draft:
        calibration = calibrate(sim.with_limits(**limits), validation, **options).calibration
        assert calibration is not None
        if in_place:
            checkpoint.write_description(dataclasses.replace(description, calibration=calibration), draft)
        else:
            checkpoint.write_simulator(sim.with_calibration(calibration), draft)
    return calibration


def _require_no_run(out: Path) -> None:
    """Training resumes from a run's checkpoints, and prunes them."""
    path = out.resolve()
    runs = [
        path,
        *(each.parent for each in (path, *path.parents) if each.name in (checkpoint.CHECKPOINTS, checkpoint.BEST)),
    ]
    for run in runs:
        if checkpoint.step_folders(run) and (run / "config.yaml").is_file():
            raise InputError(
                f"{out} is {'a' if run == path else 'part of a'} run folder, which only training writes to; "
                f"name a new checkpoint, such as --out {run}-calibrated"
            )
