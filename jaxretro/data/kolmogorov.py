"""Two-dimensional Kolmogorov flow, solved on a fine grid and stored on a coarse one.

The stored frames lack the small scales that steer the flow, so their future is uncertain however good a model is.
"""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import exponax
import jax
import numpy as np
from einops import reduce
from jaxtyping import Array, Float, Key
from pydantic import NonNegativeInt, PositiveInt

from jaxretro.data.statistics import FILE, compute_statistics, write_statistics
from jaxretro.data.well import open_well
from jaxretro.data.writer import write_well_file
from jaxretro.files import require_free, staged
from jaxretro.progress import progress_bar
from jaxretro.settings import Seed, settings
from jaxretro.trajectory import Boundary

EXTENT = 2 * math.pi
REYNOLDS = 100.0
SOLVER_POINTS = 64
SOLVER_STEP = 0.02
FRAME_INTERVAL = 0.5
SPIN_UP_FRAMES = 20
_TRAJECTORIES_PER_FILE = 16


@settings
class KolmogorovConfig:
    """The number of trajectories in each split, their length, and the side of the stored grid."""

    train: PositiveInt = 32
    valid: NonNegativeInt = 8
    test: NonNegativeInt = 32
    frames: PositiveInt = 160
    test_frames: PositiveInt = 21
    grid: PositiveInt = 32
    seed: Seed = 0

    def __post_init__(self) -> None:
        if self.grid not in (4, 8, 16, 32):
            raise ValueError(f"grid must be 4, 8, 16 or 32, to coarsen the solver's {SOLVER_POINTS}; got {self.grid}")


def simulate_kolmogorov(path: Path, config: KolmogorovConfig) -> None:
    """Writes a dataset of vorticity with its statistics. Every trajectory has its own random start."""
    require_free(path)
    points = (np.arange(SOLVER_POINTS) * EXTENT / SOLVER_POINTS).reshape(config.grid, -1).mean(axis=1)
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
            for first in range(0, trajectories, _TRAJECTORIES_PER_FILE):
                indices = range(trajectories)[first : first + _TRAJECTORIES_PER_FILE]
                vorticity = np.stack(list(pool.map(partial(_trajectory, key, frames, config.grid), indices)))
                write_well_file(
                    draft / "data" / split / f"kolmogorov_{first:05}.hdf5",
                    "kolmogorov",
                    {"vorticity": vorticity},
                    time=FRAME_INTERVAL * np.arange(frames),
                    coordinates={"x": points, "y": points},
                    boundaries=((Boundary.PERIODIC, Boundary.PERIODIC),) * 2,
                    scalars={"Reynolds": REYNOLDS},
                )
                progress.advance(bar, len(indices))
        data = open_well(draft, "train")
        write_statistics(draft / FILE, data.fields, compute_statistics(data))


def _trajectory(key: Key[Array, ""], frames: int, grid: int, index: int) -> Float[np.ndarray, "time x y"]:
    return np.asarray(_solve(jax.random.fold_in(key, index), frames, grid))


@partial(jax.jit, static_argnums=(1, 2))
def _solve(key: Key[Array, ""], frames: int, grid: int) -> Float[Array, "time x y"]:
    # Third order: at this step the second-order scheme blows up.
    stepper = exponax.stepper.KolmogorovFlowVorticity(
        2, EXTENT, SOLVER_POINTS, SOLVER_STEP, diffusivity=1 / REYNOLDS, order=3
    )
    next_frame = exponax.RepeatedStepper(stepper, round(FRAME_INTERVAL / SOLVER_STEP))

    def advance(vorticity: Array, _: None) -> tuple[Array, Array]:
        vorticity = next_frame(vorticity)
        return vorticity, reduce(vorticity, "1 (x i) (y j) -> x y", "mean", x=grid, y=grid)

    start = exponax.ic.RandomTruncatedFourierSeries(2, cutoff=5)(SOLVER_POINTS, key=key)
    return jax.lax.scan(advance, start / start.std(), length=SPIN_UP_FRAMES + frames)[1][SPIN_UP_FRAMES:]
