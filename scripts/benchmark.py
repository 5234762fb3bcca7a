"""Checks and times jaxretro, beside the paper's PyTorch code if you have a copy. See docs/performance.md.

python scripts/benchmark.py lola --upstream ~/lola_crps
"""

import argparse
import dataclasses
import importlib
import sys
import tempfile
import time
from pathlib import Path
from types import ModuleType

import numpy as np
from workloads import Job, Workload
from workloads.measure import OURS, UPSTREAM, Measurement, device, isolated, measure, prepare_loader

FAMILIES = ["lola", "walrus", "poseidon"]
GPU_BUDGET_SECONDS = 450
COLUMNS = [
    "Workload",
    "Variant",
    "Time",
    "Range",
    "TFLOP/s",
    "Peak memory",
    "Compile",
    "vs shipped",
    "vs compiled",
    "Error",
]


def tolerance(job: Job) -> float:
    """The relative L2 error allowed against the reference."""
    if job.variant in ("mixed", "compiled"):
        return 5e-2
    return (
        1e-2 if job.gpu or job.workload.endswith("step") else 1e-4
    )  # TF32; each side draws its own dropout and jitter


def error(result: Measurement, results: dict[str, Measurement]) -> float | None:
    reference = results.get("shipped") or results.get("float32")
    if reference is None or reference is result or result.sample is None:
        return None
    return float(np.linalg.norm(result.sample - reference.sample) / np.linalg.norm(reference.sample))


def row(job: Job, workload: Workload, results: dict[str, Measurement]) -> list[str]:
    result = results[job.variant]
    low, middle, high = np.percentile(result.seconds, [0, 50, 100]) * 1000 / workload.units
    ratios = [
        results[name].median / result.median if name in results and job.variant in OURS else None for name in UPSTREAM
    ]
    difference = error(result, results)
    return [
        workload.title,
        f"ours, {job.variant}" if job.variant in OURS else f"upstream, {job.variant}",
        f"{middle:,.1f} ms",
        f"{low:,.1f} to {high:,.1f}",
        f"{workload.tflop / result.median:.3g}" if workload.tflop else "",
        f"{result.peak_bytes / 1e9:.2f} GB",
        f"{result.compile_seconds:.1f} s",
        *("" if ratio is None else f"{ratio:.2f}x" for ratio in ratios),
        "" if difference is None else f"{difference:.0e}",
    ]


def plan(arguments: argparse.Namespace, family: ModuleType, gpu: bool, scratch: Path) -> list[Job]:
    sizes = family.TINY_SIZES if arguments.tiny else family.GPU_SIZES if gpu else family.CPU_SIZES
    variants = ["mixed", "shipped", "float32", "compiled"] if arguments.upstream else list(OURS)
    jobs = [
        Job(arguments.family, workload, variant, sizes, gpu, scratch, arguments.upstream)
        for workload in arguments.only or (family.GPU_WORKLOADS if gpu else family.CPU_WORKLOADS)
        for variant in variants
        if (variant != "compiled" or gpu or arguments.compiled)
        and (workload, variant) not in [("crps", "mixed"), ("loader", "mixed"), ("loader", "compiled")]
    ]
    # What the device's targets do not mention comes last, so that running out of time loses the least.
    last = "float32" if gpu else "compiled"
    return sorted(jobs, key=lambda job: job.variant == last)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", nargs="?", choices=FAMILIES, default="lola")
    parser.add_argument(
        "--upstream", type=Path, help="your copy of the family's PyTorch code, with its dependencies installed"
    )
    parser.add_argument("--only", nargs="+", help="the workloads to run")
    parser.add_argument("--compiled", action="store_true", help="time upstream under torch.compile on a CPU too")
    parser.add_argument("--budget", type=float, help=f"stop after so many seconds (on a GPU: {GPU_BUDGET_SECONDS})")
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to try the script")
    arguments = parser.parse_args()
    family = importlib.import_module(f"workloads.{arguments.family}")
    if arguments.upstream and not (arguments.upstream / family.MARKER).is_file():
        parser.error(f"{arguments.upstream} is not a copy of {family.UPSTREAM}")
    if not set(arguments.only or ()) <= set(known := family.describe(family.GPU_SIZES)):
        parser.error(f"the workloads of {arguments.family} are {', '.join(known)}")

    start = time.monotonic()
    gpu, machine = isolated(device)
    budget = arguments.budget or (GPU_BUDGET_SECONDS if gpu else None)
    results: dict[str, dict[str, Measurement]] = {}
    problems = []
    with tempfile.TemporaryDirectory() as scratch:
        jobs = plan(arguments, family, gpu, Path(scratch))
        if any(job.workload == "loader" for job in jobs):
            isolated(prepare_loader, jobs[0])
        for job in jobs:
            print(f"{job.workload}, {job.variant}", file=sys.stderr)
            left = None if budget is None else max(start + budget - time.monotonic(), 0)
            try:
                results.setdefault(job.workload, {})[job.variant] = isolated(measure, job, timeout=left)
            except (TimeoutError, EOFError) as failure:
                reason = "out of time" if isinstance(failure, TimeoutError) else "failed"
                problems.append(f"{job.workload}, {job.variant}: {reason}")

    rows = [COLUMNS, ["---"] * len(COLUMNS)]
    for name, measured in results.items():
        for variant in (variant for variant in UPSTREAM + OURS if variant in measured):
            job = dataclasses.replace(jobs[0], workload=name, variant=variant)
            workload = family.describe(job.sizes)[name]
            rows.append(row(job, workload._replace(tflop=None) if arguments.tiny else workload, measured))
            difference = error(measured[variant], measured)
            if difference is not None and not difference <= tolerance(job):
                problems.append(f"{name}, {variant}: differs from the reference by more than {tolerance(job):g}")
    print(machine, "", *(f"| {' | '.join(cells)} |" for cells in rows), "", *problems, sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
