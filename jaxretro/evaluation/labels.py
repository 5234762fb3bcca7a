"""The coordinates and attributes that say what an evaluation's scores are of, and how they were made."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from jaxretro._util.errors import by, listing
from jaxretro.core.cells import cell_widths
from jaxretro.core.trajectory import Trajectory
from jaxretro.evaluation.measures import LEVEL
from jaxretro.evaluation.results import BOTH, FREE_ENSEMBLES, PERTURBED
from jaxretro.evaluation.samples import runs_differ
from jaxretro.evaluation.setting_up import Setup
from jaxretro.scores.bootstrap import RESAMPLES
from jaxretro.scores.conventions import find_conventions

_AMPLITUDES = {PERTURBED: "perturbation", BOTH: "perturbation_with_symmetries"}


def label(
    scores: xr.Dataset,
    setup: Setup,
    data: Sequence[Trajectory],
    regimes: Sequence[str],
    originals: Sequence[Trajectory | None],
) -> xr.Dataset:
    """With one start in each trajectory, there is no such axis."""
    plan = setup.plan
    given, blocks = np.full((2, scores.sizes["trajectory"], scores.sizes["start"]), -1)
    for cases in plan.by_trajectory:
        given[cases[0].trajectory, : len(cases)] = [case.start for case in cases]
    blocks[given >= 0] = plan.blocks()
    if runs_differ(scores["scaled_crps"].mean(["lead", "field"]).values, blocks):
        blocks = np.where(given >= 0, np.arange(len(blocks))[:, None], -1)
    rows = [setup.samplers.get(name) for name in setup.rows]
    history = data[0][: plan.start]
    scores = scores.assign_coords(
        source=("trajectory", [_printable(trajectory.source) for trajectory in data]),
        regime=("trajectory", [_printable(str(regime)) for regime in regimes]),
        copy_of=(
            "trajectory",
            ["" if each is None else _printable(each.source) or "a trajectory" for each in originals],
        ),
        frames_given=(("trajectory", "start"), given),
        calibrated=("model", [bool(row and row.calibration(setup.sims[row.model], history)) for row in rows]),
        outside=("model", [name in setup.outside for name in setup.rows]),
    )
    if scores.sizes["start"] == 1:
        return scores.isel(start=0).drop_vars("start")
    scores = scores.assign_coords(block=(("trajectory", "start"), blocks))
    return scores.assign_coords(start=given[0]) if (given == given[0]).all() else scores


def describe_method(
    setup: Setup, example: Trajectory, seed: int, conventions: str, has_climate: bool, chosen_on: str
) -> dict[str, Any]:
    plan, free = setup.plan, {name: row for name, row in setup.samplers.items() if name in FREE_ENSEMBLES}
    amplitudes = {key: free[name].perturbation for name, key in _AMPLITUDES.items() if name in free}
    uneven = [widths is not None for widths in cell_widths(plan.binding.regrid(example))]
    return {
        "grid": by(plan.grid),
        "uneven_axes": listing(axis for axis, is_uneven in zip(example.axes, uneven, strict=True) if is_uneven),
        "start": plan.start,
        "starts": max(map(len, plan.by_trajectory)),
        **({"interval": example.interval} if example.interval else {}),
        "seed": seed,
        "precision": listing(dict.fromkeys(sim.precision for sim in setup.sims.values())),
        "climate": "training" if has_climate else "scored",
        **({"perturbed_model": next(iter(free.values())).model} if free else {}),
        **amplitudes,
        **({"perturbation_chosen_on": chosen_on} if amplitudes else {}),
        "conventions": conventions,
        **find_conventions(conventions)._asdict(),
        "level": LEVEL,
        "resamples": RESAMPLES,
    }


def _printable(name: str) -> str:
    """A file's name need not be UTF-8, and the report must."""
    return name.encode(errors="backslashreplace").decode()
