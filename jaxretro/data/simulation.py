"""Datasets of chaotic systems, solved on a fine grid and stored on a coarse one.

The stored frames lack the smallest scales, so their future is uncertain however good a model is.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated

import jax
import numpy as np
import psutil
from einops import reduce
from jaxtyping import Array, Float, Key
from pydantic import Field, NonNegativeInt, PositiveInt

from jaxretro._util.errors import InputError, MemoryLimitError, listing
from jaxretro._util.files import require_free, require_space, staged
from jaxretro._util.progress import progress_bar
from jaxretro._util.settings import Seed, settings
from jaxretro.core.trajectory import Boundary
from jaxretro.data.systems import SOLVER_POINTS, SYSTEMS, Scalars, State, System
from jaxretro.data.writer import add_statistics, chunk_path, write_well_file

_TRAJECTORIES_PER_FILE = 16
_AT_MOST = Field(le=10**5)
_SCALARS_STREAM = 2**32 - 1  # apart from the keys that exponax splits off for the start


@settings
class SimulationConfig:
    """The number of trajectories in each split, their length, and the side of the stored grid."""

    train: Annotated[PositiveInt, _AT_MOST] = 32
    valid: Annotated[NonNegativeInt, _AT_MOST] = 8
    test: Annotated[NonNegativeInt, _AT_MOST] = 32
    frames: Annotated[PositiveInt, _AT_MOST] = 160
    test_frames: Annotated[PositiveInt, _AT_MOST] = 21
    grid: PositiveInt = 32
    seed: Seed = 0

    def __post_init__(self) -> None:
        if self.grid not in (4, 8, 16, 32):
            raise ValueError(f"grid must be 4, 8, 16 or 32, to coarsen the solver's {SOLVER_POINTS}; got {self.grid}")


def simulate(name: str, path: Path, config: SimulationConfig) -> None:
    """Writes a dataset with its statistics. Every trajectory has its own random start and parameters."""
    if name not in SYSTEMS:
        raise InputError(f"there is no system {name!r}; the choices are {listing(SYSTEMS)}")
    require_free(path)
    require_room(path, config)
    system = SYSTEMS[name]
    points = (np.arange(SOLVER_POINTS) * system.extent / SOLVER_POINTS).reshape(config.grid, -1).mean(axis=1)
    splits = {
        "train": (config.train, config.frames),
        "valid": (config.valid, config.test_frames),
        "test": (config.test, config.test_frames),
    }
    total = config.train + config.valid + config.test
    # One solve keeps about one core busy, so several run at once.
    with staged(path) as draft, progress_bar() as progress, ThreadPoolExecutor(os.cpu_count()) as pool:
        bar = progress.add_task("simulating", total=total)
        for number, (split, (trajectories, frames)) in enumerate(splits.items()):
            key = jax.random.fold_in(jax.random.key(config.seed), number)
            solve = partial(_trajectory, system, key, frames, config.grid)
            for first in range(0, trajectories, _TRAJECTORIES_PER_FILE):
                indices = range(trajectories)[first : first + _TRAJECTORIES_PER_FILE]
                fields, scalars = jax.tree.map(lambda *parts: np.stack(parts), *pool.map(solve, indices))
                write_well_file(
                    chunk_path(draft, split, name, first),
                    name,
                    {system.field: fields},
                    time=system.frame_interval * np.arange(frames),
                    coordinates={"x": points, "y": points},
                    boundaries=((Boundary.PERIODIC, Boundary.PERIODIC),) * 2,
                    scalars=scalars,
                )
                progress.advance(bar, len(indices))
        add_statistics(draft)


def require_room(path: Path, config: SimulationConfig) -> None:
    frame = 4 * config.grid**2  # of one channel
    frames = config.train * config.frames + (config.valid + config.test) * config.test_frames
    require_space(path, frames * frame, f"{frames:,} frames", "; simulate fewer trajectories or frames")
    # A file's trajectories are held twice, as they come and stacked.
    splits = (config.train, config.frames), (max(config.valid, config.test), config.test_frames)
    held = 2 * frame * max(min(count, _TRAJECTORIES_PER_FILE) * length for count, length in splits)
    if held > psutil.virtual_memory().available:
        raise MemoryLimitError(f"trajectories this long need {held / 1e9:,.1f} GB of memory; simulate fewer frames")


def _trajectory(
    system: System, key: Key[Array, ""], frames: int, grid: int, index: int
) -> tuple[Float[np.ndarray, "time x y *component"], Scalars]:
    return jax.device_get(_solve(system, jax.random.fold_in(key, index), frames, grid))


@partial(jax.jit, static_argnums=(0, 2, 3))
def _solve(
    system: System, key: Key[Array, ""], frames: int, grid: int
) -> tuple[Float[Array, "time x y *component"], Scalars]:
    scalars = system.draw_scalars(jax.random.fold_in(key, _SCALARS_STREAM))
    next_frame = system.frame_stepper(scalars)

    def advance(state: State, _: None) -> tuple[State, Array]:
        state = next_frame(state)
        return state, reduce(system.observe(state), "(x i) (y j) ... -> x y ...", "mean", x=grid, y=grid)

    _, fields = jax.lax.scan(advance, system.start(key), length=system.spin_up_frames + frames)
    return fields[system.spin_up_frames :], scalars
