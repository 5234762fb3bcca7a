"""What workloads read from the disk. Each function writes the scratch folder of its name."""

from pathlib import Path

import numpy as np

import jaxretro
from jaxretro.core.trajectory import Boundary
from jaxretro.data.writer import write_well_file
from workloads import BOUNDARIES, SCALARS, Job, family_module, normal
from workloads.shared import FILE
from workloads.shared.layouts import FRAMES, LAYOUTS, NAMES, TRAJECTORIES


def dataset(job: Job, folder: Path) -> None:
    _write_flow(job, folder / "train", 2, job.sizes.train_frames)
    _write_flow(job, folder / "test", 1, job.sizes.history + job.sizes.rollout_frames)


def long_trajectories(job: Job, folder: Path) -> None:
    _write_flow(job, folder, 4, 40)


def in_layout(job: Job, folder: Path) -> None:
    """Its values are rounded, so that they compress to about half, as smooth fields do."""
    (kind, layout), side = folder.name.split("_"), min(job.sizes.grid)
    values = np.round(normal("flow", FRAMES, len(NAMES), side, side) * 256) / 256
    folder.mkdir(parents=True)
    LAYOUTS[layout][1](folder, TRAJECTORIES * (10 if kind == "tenfold" else 1), lambda index: values + index)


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
