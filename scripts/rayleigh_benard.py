"""Makes a small dataset of two-dimensional Rayleigh-Benard convection with Dedalus.

python scripts/rayleigh_benard.py datasets/convection

Solving needs Dedalus, and writing the dataset needs jaxretro. If they are in different environments, run this command
in Dedalus's and then in jaxretro's. Solved trajectories are kept in OUT.solved, so a stopped run resumes.
"""

import argparse
import json
import logging
import os
import sys
from importlib.util import find_spec
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # threads slow Dedalus down, and NumPy reads this on import

import numpy as np

RAYLEIGH, PRANDTL = 1e6, 1.0
# Lengths are in heights of the layer, and times in free-fall times.
WIDTH = 3.0
SPIN_UP, INTERVAL, STEPS_PER_FRAME = 10.0, 0.5, 50
MODES = (64, 32)
# Frames hold the values at the centres of equal cells, since the models take evenly spaced points.
X, Y = (np.arange(64) + 0.5) * WIDTH / 64, (np.arange(32) + 0.5) / 32
NAMES = ["buoyancy", "pressure", "velocity_x", "velocity_y"]
SPLITS = {"train": 28, "valid": 4, "test": 8}


def solve(seed: list[int], frames: int) -> np.ndarray:
    """One trajectory, `(time, x, y, channel)`, between no-slip plates with buoyancy 1 below and 0 above."""
    import dedalus.public as dedalus

    logging.getLogger().setLevel(logging.WARNING)  # Dedalus reports on every matrix that it builds
    plane = dedalus.CartesianCoordinates("x", "y")
    domain = dedalus.Distributor(plane, dtype=np.float64)
    along = dedalus.RealFourier(plane["x"], MODES[0], (0, WIDTH), dealias=1.5)
    across = dedalus.ChebyshevT(plane["y"], MODES[1], (0, 1), dealias=1.5)
    # `heat` is the buoyancy less that of pure conduction, 1 - y, so all boundary values are zero.
    heat, pressure = (domain.Field(bases=(along, across)) for _ in range(2))
    flow = domain.VectorField(plane, bases=(along, across))
    _, up = plane.unit_vector_fields(domain)

    # The tau method: each boundary condition brings an unknown, which multiplies one of the highest polynomials.
    heat_taus = [domain.Field(bases=along) for _ in range(2)]
    flow_taus = [domain.VectorField(plane, bases=along) for _ in range(2)]
    gauge = domain.Field()

    def lifted(tau: object) -> object:
        return dedalus.Lift(tau, across.derivative_basis(1), -1)

    heat_gradient = dedalus.grad(heat) + up * lifted(heat_taus[0])
    flow_gradient = dedalus.grad(flow) + up * lifted(flow_taus[0])
    conduction = dedalus.div(heat_gradient) / np.sqrt(RAYLEIGH * PRANDTL) + lifted(heat_taus[1])
    friction = dedalus.div(flow_gradient) * np.sqrt(PRANDTL / RAYLEIGH) + lifted(flow_taus[1])
    force = friction - dedalus.grad(pressure) + heat * up

    problem = dedalus.IVP([pressure, heat, flow, gauge, *heat_taus, *flow_taus])
    # Dedalus steps the left sides implicitly, and the right sides explicitly.
    problem.add_equation((dedalus.TimeDerivative(heat) - conduction - up @ flow, -flow @ dedalus.grad(heat)))
    problem.add_equation((dedalus.TimeDerivative(flow) - force, -flow @ dedalus.grad(flow)))
    problem.add_equation((dedalus.trace(flow_gradient) + gauge, 0))
    problem.add_equation((dedalus.integ(pressure), 0))
    for field in (heat, flow):
        for plate in (0, 1):
            problem.add_equation((field(y=plate), 0))
    # On a grid this small, one matrix for all wavenumbers is faster than a matrix for each.
    solver = problem.build_solver(dedalus.SBDF2, matrix_coupling=[True, True])

    x, y = domain.local_grids(along, across)
    heat["g"] = 0.02 * np.sin(np.pi * y) * np.random.default_rng(seed).standard_normal(MODES)
    # Fourier and Chebyshev interpolation from the solver's points to the stored ones.
    waves = np.arange(1 - MODES[0] // 2, MODES[0] // 2) * 2 * np.pi / WIDTH
    to_x = np.cos((X[:, None] - x.ravel())[..., None] * waves).sum(-1) / MODES[0]
    stored, solved = (np.polynomial.chebyshev.chebvander(2 * points - 1, MODES[1] - 1) for points in (Y, y.ravel()))
    to_y = stored @ np.linalg.inv(solved)

    trajectory = []
    for index in range(1 - round(SPIN_UP / INTERVAL), frames):
        for _ in range(STEPS_PER_FRAME):
            solver.step(INTERVAL / STEPS_PER_FRAME)
        if index >= 0:
            for field in (heat, pressure, flow):
                field.change_scales(1)
            values = np.stack([heat["g"] + 1 - y, pressure["g"], *flow["g"]])
            trajectory.append(np.moveaxis(to_x @ values @ to_y.T, 0, -1))
    return np.asarray(trajectory, np.float32)


def claim(folder: Path, settings: dict[str, object]) -> None:
    """Refuses to mix trajectories of different settings."""
    folder.mkdir(parents=True, exist_ok=True)
    record, text = folder / "settings.json", json.dumps(settings)
    if not record.exists():
        record.write_text(text)
    elif record.read_text() != text:
        sys.exit(f"{folder} was solved with other settings, {record.read_text()}; repeat them, or choose another OUT")


def solve_missing(files: dict[str, list[Path]], seed: int, frames: int) -> None:
    for number, paths in enumerate(files.values()):
        for index, path in enumerate(paths):
            if path.exists():
                continue
            if not find_spec("dedalus"):
                sys.exit("solving needs Dedalus: run this command where it is installed (conda-forge has `dedalus`)")
            trajectory = solve([seed, number, index], frames)
            if not np.isfinite(trajectory).all():
                sys.exit(f"{path.stem} has blown up; raise STEPS_PER_FRAME or MODES")
            np.save(partial := path.with_suffix(".partial.npy"), trajectory)
            partial.rename(path)
            print(f"Solved {path.parent.name}/{path.stem} ({index + 1} of {len(paths)})", flush=True)


def write_dataset(out: Path, files: dict[str, list[Path]]) -> None:
    import jaxretro

    jaxretro.write_well(
        out,
        {split: [np.load(path, mmap_mode="r") for path in paths] for split, paths in files.items() if paths},
        names=NAMES,
        boundaries=["periodic", "wall"],
        scalars={"Rayleigh": RAYLEIGH, "Prandtl": PRANDTL},
        time=INTERVAL,
        coordinates={"x": X, "y": Y},
        dataset_name="rayleigh_benard_small",  # the start of the name selects the system's symmetries
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, metavar="OUT", help="the dataset's folder")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--frames", type=int, default=40, help="in each trajectory (default: %(default)s)")
    for split, count in SPLITS.items():
        parser.add_argument(f"--{split}", type=int, default=count, help="trajectories (default: %(default)s)")
    arguments = parser.parse_args()
    counts = {split: getattr(arguments, split) for split in SPLITS}
    if arguments.frames < 2 or arguments.train < 1 or min(arguments.seed, *counts.values()) < 0:
        parser.error("give at least 2 frames and 1 train trajectory, and no negative number")
    out = arguments.out.resolve()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        sys.exit(f"{out} exists already; remove it to write it again")

    solved = out.with_name(f"{out.name}.solved")
    physics = [RAYLEIGH, PRANDTL, WIDTH, SPIN_UP, INTERVAL, STEPS_PER_FRAME, *MODES]
    claim(solved, {"seed": arguments.seed, "frames": arguments.frames, "physics": physics})
    files = {split: [solved / f"{split}_{index:03}.npy" for index in range(count)] for split, count in counts.items()}
    solve_missing(files, arguments.seed, arguments.frames)
    if find_spec("jaxretro"):
        write_dataset(out, files)
        print(f"Wrote {out}. You can delete {solved}.")
    else:
        print("All are solved. To write the dataset, run the same command in jaxretro's environment.")


if __name__ == "__main__":
    main()
