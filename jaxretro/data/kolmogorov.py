"""Two-dimensional Kolmogorov flow, solved on a fine grid and stored on a coarse one.

The stored frames lack the small scales that steer the flow, so their future is uncertain however good a model is.
"""

import math
from functools import partial
from pathlib import Path

import exponax
import jax
import numpy as np
from einops import reduce
from jaxtyping import Array, Float, Key
from pydantic import NonNegativeInt, PositiveInt

from jaxretro.data.statistics import write_statistics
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
_TRAJECTORIES_PER_FILE = 8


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
    points = (np.arange(config.grid) + 0.5) * EXTENT / config.grid
    splits = {
        "train": (config.train, config.frames),
        "valid": (config.valid, config.test_frames),
        "test": (config.test, config.test_frames),
    }
    with staged(path) as draft, progress_bar() as progress:
        bar = progress.add_task("simulating", total=config.train + config.valid + config.test)
        for number, (split, (trajectories, frames)) in enumerate(splits.items()):
            keys = jax.random.split(jax.random.fold_in(jax.random.key(config.seed), number), trajectories)
            for first in range(0, trajectories, _TRAJECTORIES_PER_FILE):
                vorticity = _solve(keys[first : first + _TRAJECTORIES_PER_FILE], frames, config.grid)
                write_well_file(
                    draft / "data" / split / f"kolmogorov_{first:05}.hdf5",
                    "kolmogorov",
                    {"vorticity": np.asarray(vorticity)},
                    time=FRAME_INTERVAL * np.arange(frames),
                    coordinates={"x": points, "y": points},
                    boundaries=((Boundary.PERIODIC, Boundary.PERIODIC),) * 2,
                    scalars={"Reynolds": REYNOLDS},
                )
                progress.advance(bar, len(vorticity))
        write_statistics(draft)


@partial(jax.jit, static_argnums=(1, 2))
def _solve(keys: Key[Array, " trajectory"], frames: int, grid: int) -> Float[Array, "trajectory time x y"]:
    stepper = exponax.stepper.KolmogorovFlowVorticity(
        2, EXTENT, SOLVER_POINTS, SOLVER_STEP, diffusivity=1 / REYNOLDS, order=3
    )
    next_frame = exponax.RepeatedStepper(stepper, round(FRAME_INTERVAL / SOLVER_STEP))
    random_start = exponax.ic.RandomTruncatedFourierSeries(2, cutoff=5)

    def advance(vorticity: Array, _: None) -> tuple[Array, Array]:
        vorticity = next_frame(vorticity)
        return vorticity, reduce(vorticity, "1 (x i) (y j) -> x y", "mean", x=grid, y=grid)

    def solve(key: Array) -> Array:
        start = random_start(SOLVER_POINTS, key=key)
        return jax.lax.scan(advance, start / start.std(), length=SPIN_UP_FRAMES + frames)[1][SPIN_UP_FRAMES:]

    return jax.vmap(solve)(keys)
