"""Solves two-dimensional Rayleigh-Benard convection with Dedalus, for a small dataset.

python scripts/rayleigh_benard.py datasets/convection

It needs Dedalus, and not jaxretro. Each run is a folder of the solver's own files, and a stopped command resumes.
"""

import argparse
import json
import logging
import os
import shutil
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
FRAMES_PER_SET = 20
SPLITS = {"train": 28, "valid": 4, "test": 8}
#: What the solver's files do not say.
DESCRIPTION = f"""\
boundaries: [periodic, wall]
scalars: {{Rayleigh: {RAYLEIGH}, Prandtl: {PRANDTL}}}
symmetries: {{rolls: [x], flips: [x]}}
"""


def solve(folder: Path, seed: list[int], frames: int) -> None:
    """One run, between no-slip plates with buoyancy 1 below and 0 above."""
    import dedalus.public as dedalus

    logging.getLogger().setLevel(logging.WARNING)  # Dedalus reports on every matrix that it builds
    plane = dedalus.CartesianCoordinates("x", "z")
    domain = dedalus.Distributor(plane, dtype=np.float64)
    along = dedalus.RealFourier(plane["x"], MODES[0], (0, WIDTH), dealias=1.5)
    across = dedalus.ChebyshevT(plane["z"], MODES[1], (0, 1), dealias=1.5)
    # `heat` is the buoyancy less that of pure conduction, 1 - z, so all boundary values are zero.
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
            problem.add_equation((field(z=plate), 0))
    # On a grid this small, one matrix for all wavenumbers is faster than a matrix for each.
    solver = problem.build_solver(dedalus.SBDF2, matrix_coupling=[True, True])

    _, z = domain.local_grids(along, across)
    heat["g"] = 0.02 * np.sin(np.pi * z) * np.random.default_rng(seed).standard_normal(MODES)
    at_rest = domain.Field(bases=across)
    at_rest["g"] = 1 - z

    def advance(steps: int) -> None:
        for _ in range(steps):
            solver.step(INTERVAL / STEPS_PER_FRAME)

    advance(round(SPIN_UP / INTERVAL) * STEPS_PER_FRAME)
    snapshots = solver.evaluator.add_file_handler(folder, iter=STEPS_PER_FRAME, max_writes=FRAMES_PER_SET)
    for name, task in {"buoyancy": heat + at_rest, "pressure": pressure, "velocity": flow}.items():
        snapshots.add_task(task, name=name)
    advance((frames - 1) * STEPS_PER_FRAME + 1)  # a frame is written at the start of a step
    if not np.isfinite(flow["g"]).all():
        sys.exit(f"{folder.name} has blown up; raise STEPS_PER_FRAME or MODES")


def claim(out: Path, settings: dict[str, object]) -> None:
    """Refuses a folder that holds something else, or runs of other settings."""
    record, text = out / "settings.json", json.dumps(settings)
    if not record.exists():
        if out.exists() and (out.is_file() or any(out.iterdir())):
            sys.exit(f"{out} exists already; choose another OUT")
        out.mkdir(parents=True, exist_ok=True)
        (out / "dataset.yaml").write_text(DESCRIPTION)
        record.write_text(text)
    elif record.read_text() != text:
        sys.exit(f"{out} was solved with other settings, {record.read_text()}; repeat them, or choose another OUT")


def solve_missing(out: Path, counts: dict[str, int], seed: int, frames: int) -> None:
    unfinished = out / ".unfinished"  # hidden, so that no reader takes half a run
    for number, (split, count) in enumerate(counts.items()):
        for index in range(count):
            if (run := out / split / f"run_{index:03}").exists():
                continue
            shutil.rmtree(unfinished, ignore_errors=True)
            solve(unfinished / run.name, [seed, number, index], frames)
            run.parent.mkdir(exist_ok=True)
            (unfinished / run.name).rename(run)
            unfinished.rmdir()
            print(f"Solved {split}/{run.name} ({index + 1} of {count})", flush=True)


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
    if not find_spec("dedalus"):
        sys.exit("solving needs Dedalus: run this command where it is installed (conda-forge has `dedalus`)")
    physics = [RAYLEIGH, PRANDTL, WIDTH, SPIN_UP, INTERVAL, STEPS_PER_FRAME, *MODES]
    claim(arguments.out, {"seed": arguments.seed, "frames": arguments.frames, "physics": physics})
    solve_missing(arguments.out, counts, arguments.seed, arguments.frames)


if __name__ == "__main__":
    main()
