"""The workloads that are alike for every family.

Our side of a family gives them `simulator`, `draws` and `write_original`; upstream's gives `forecaster`, and
`field_crps` if it has a CRPS.
"""

from typing import Any

import numpy as np

from workloads import FIELDS, CommonSizes, Job, Workload, normal
from workloads.shared.layouts import LAYOUTS

PRODUCT = Workload("product", "Large matrix product")

#: The name of the file in each folder of data.
FILE = "flow.hdf5"
ENSEMBLE = 16
CRPS_MEMBERS = (2, 4, 16, 64, 256)
LOADER_FRAMES, LOADER_BATCH = 7, 8

_ONE_PRECISION = ("float32", "shipped")


def for_a_model(model: str, sizes: CommonSizes) -> list[Workload]:
    frames = sizes.rollout_frames
    evaluation = f"{model} evaluation, {ENSEMBLE} members, per trajectory of {frames}"
    return [
        Workload("step", f"{model} CRPS step, {sizes.step_batch} x {sizes.step_members}", random=True),
        Workload("rollout_1", f"{model} rollout, 1 member, per frame of {frames}", frames),
        Workload(
            f"rollout_{ENSEMBLE}", f"{model} rollout, {ENSEMBLE} members, per frame of {frames}", frames, ENSEMBLE
        ),
        Workload("evaluation", evaluation, members=ENSEMBLE, files=("dataset",), random=True),
        Workload("convert", f"{model} conversion", variants=("float32",), files=("original",), on_host=True),
        *(
            Workload(name, f"{model} {name}", variants=_ONE_PRECISION, files=("checkpoint", "original"), on_host=True)
            for name in ("save", "load")
        ),
    ]


def without_a_model(sizes: Any) -> list[Workload]:
    loader, windows = f"Loader, per window of {LOADER_FRAMES} frames", sizes.loader_batches * LOADER_BATCH
    return [
        Workload("loader", loader, windows, variants=_ONE_PRECISION, files=("long_trajectories",), on_host=True),
        *(
            Workload(
                f"{kind}_{layout}",
                f"Loader, {title}{size}",
                windows,
                variants=variants,
                files=(f"in_layout/{kind}_{layout}",),
                on_host=True,
                paper_only=True,
            )
            for layout, (title, _) in LAYOUTS.items()
            for kind, size, variants in [
                ("layout", "", _ONE_PRECISION),
                ("tenfold", ", 10 times the data", ("float32",)),
            ]
        ),
        *(
            Workload(
                f"crps_{members}",
                f"Fair CRPS and gradient, {members} x {_crps_side(sizes, members) ** 2:,}",
                members=members,
                variants=(*_ONE_PRECISION, "compiled"),
            )
            for members in CRPS_MEMBERS
        ),
    ]


def factors(job: Job) -> np.ndarray:
    side = 8192 if job.gpu else 2048
    return normal("factors", 2, side, side)


def history(job: Job) -> np.ndarray:
    return normal("history", job.sizes.history, *job.sizes.grid, len(FIELDS))


def crps_inputs(job: Job) -> tuple[np.ndarray, np.ndarray]:
    grid = (_crps_side(job.sizes, job.workload.members),) * 2
    return normal("forecast", job.workload.members, *grid), normal("truth", *grid)


def _crps_side(sizes: Any, members: int) -> int:
    """Larger ensembles get fewer points, so that upstream's array of all pairs grows no further."""
    return sizes.crps_side * ENSEMBLE // max(members, ENSEMBLE)
