"""What workloads read from the disk. Each function writes the scratch folder of its name."""

from pathlib import Path

import numpy as np

import jaxretro
from jaxretro.core.trajectory import Boundary
from jaxretro.data.writer import write_well_file
from workloads import BOUNDARIES, SCALARS, Job, family_module, normal
from workloads.shared import FILE


def dataset(job: Job, folder: Path) -> None:
    _write_flow(job, folder / "train", 2, job.sizes.train_frames)
    _write_flow(job, folder / "test", 1, job.sizes.history + job.sizes.rollout_frames)


def long_trajectories(job: Job, folder: Path) -> None:
    _write_flow(job, folder, 4, 40)


def checkpoint(job: Job, folder: Path) -> None:
    jaxretro.save(family_module(job.family, "ours").simulator(job), folder)


def original(job: Job, folder: Path) -> None:
    """The same model as a PyTorch checkpoint."""
    family_module(job.family, "ours").write_original(job, folder)


def _write_flow(job: Job, folder: Path, trajectories: int, frames: int) -> None:
    shape = (trajectories, frames, *job.sizes.grid)
    write_well_file(
        folder / FILE,
        "flow",
        {"buoyancy": normal("b", *shape), "pressure": normal("p", *shape), "velocity": normal("v", *shape, 2)},
        time=np.arange(frames),
        coordinates={axis: np.arange(size) for axis, size in zip("xy", job.sizes.grid, strict=True)},
        boundaries=tuple((Boundary(low), Boundary(high)) for low, high in BOUNDARIES),
        scalars=SCALARS,
    )
