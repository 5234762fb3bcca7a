"""Checks and times jaxretro, beside the paper's PyTorch code if you have a copy. See docs/performance.md.

python scripts/benchmark.py lola --size small --upstream ~/lola_crps
"""

import argparse
import math
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from workloads import OURS, UPSTREAM, Job, Workload, commands, family_module, report, shared
from workloads.measure import Measurement, Workers, device, isolated

FAMILIES = ["lola", "walrus", "poseidon", "imported"]
SIZES = ["paper", "small", "other", "tiny"]
GPU_BUDGET_SECONDS = 450


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("family", nargs="?", choices=FAMILIES, default="lola")
    parser.add_argument("--size", choices=SIZES, default="paper", help="other is the small model on another grid")
    parser.add_argument("--tiny", dest="size", action="store_const", const="tiny", help="toy sizes, to try the script")
    parser.add_argument("--only", nargs="+", help="workloads, groups of them (rollout, crps, cli), or all")
    parser.add_argument(
        "--upstream", type=Path, help="your copy of the family's PyTorch code, with its dependencies installed"
    )
    parser.add_argument("--compiled", action="store_true", help="time upstream under torch.compile on a CPU too")
    parser.add_argument("--variants", nargs="+", choices=OURS + UPSTREAM, help="run just these")
    parser.add_argument("--budget", type=float, help=f"stop after so many seconds (on a GPU: {GPU_BUDGET_SECONDS})")
    return parser


def select(wanted: Sequence[str], known: dict[str, Workload]) -> list[Workload]:
    """With those that they are held against."""
    names = set()
    for word in wanted:
        if not (found := {name for name in known if word in ("all", name, name.rpartition("_")[0])}):
            raise ValueError(f"there is no workload {word}; the choices are {', '.join(known)}")
        names |= found
    names |= {known[name].bare or name for name in names}
    if any("mixed" in known[name].variants and not known[name].is_command for name in names):
        names.add(shared.PRODUCT.name)
    return [workload for name, workload in known.items() if name in names]


def plan(arguments: argparse.Namespace, gpu: bool, scratch: Path) -> Iterator[Job]:
    family = family_module(arguments.family)
    sizes = family.GPU_SIZES if gpu and arguments.size == "paper" else family.SIZES[arguments.size]
    workloads = shared.PRODUCT, *family.describe(sizes), *(commands.describe(sizes) if family.UPSTREAM else ())
    known = {workload.name: workload for workload in workloads}
    on_paper = family.GPU_WORKLOADS if gpu else family.CPU_WORKLOADS
    usual = on_paper if arguments.size == "paper" else [name for name in known if not known[name].paper_only]
    lacks_code = family.UPSTREAM and not arguments.upstream
    upstream = () if lacks_code else UPSTREAM if gpu or arguments.compiled else ("shipped",)
    variants = arguments.variants or OURS + upstream
    # A command takes long, so it runs in one precision: the device's usual one, if that is asked for.
    precisions = [name for name in (OURS[::-1] if gpu else OURS) if name in variants]
    for workload in select(arguments.only or usual, known):
        possible = [name for name in (precisions if workload.is_command else variants) if name in workload.variants]
        for variant in possible[:1] if workload.is_command else possible:
            yield Job(arguments.family, workload, variant, sizes, gpu, scratch, arguments.upstream)


def run(jobs: list[Job], deadline: float, results: report.Results) -> list[str]:
    """Fills `results`, and returns what went wrong."""
    problems = []
    with Workers(deadline) as workers:
        for job in jobs:
            try:
                workers.write_files(job)
                measured: list[Measurement] = (
                    commands.measure(job, report.bare(job, results), deadline)
                    if job.workload.is_command
                    else [workers.measure(job)]
                )
            except (TimeoutError, ChildProcessError) as failure:
                problems.append(f"{job.workload.name}, {job.variant}: {failure}")
                print(problems[-1], file=sys.stderr)
            except KeyboardInterrupt:
                return [*problems, "interrupted"]
            else:
                results += measured
                print(*map(report.line, measured), sep="\n", file=sys.stderr)
    return problems


def main() -> int:
    parser, start = command_line(), time.monotonic()
    arguments = parser.parse_args()
    family = family_module(arguments.family)
    if arguments.upstream and not family.UPSTREAM:
        parser.error(f"{arguments.family} brings its own PyTorch modules, and takes no --upstream")
    if arguments.upstream and not (arguments.upstream / family.MARKER).is_file():
        parser.error(f"{arguments.upstream} is not a copy of {family.UPSTREAM}")
    needs_copy = family.UPSTREAM and not all(word.startswith(("layout", "tenfold")) for word in arguments.only or [""])
    if needs_copy and not arguments.upstream and (arguments.compiled or set(arguments.variants or ()) & set(UPSTREAM)):
        parser.error("upstream's variants need --upstream")

    gpu, machine = isolated("spawn", math.inf, device)
    results: report.Results = []
    with tempfile.TemporaryDirectory() as scratch:
        try:
            planned = list(plan(arguments, gpu, Path(scratch)))
        except ValueError as error:
            parser.error(str(error))
        # What the device's targets do not mention comes last, so that running out of time loses the least.
        last = "float32" if gpu else "compiled"
        jobs = sorted(planned, key=lambda job: job.variant == last)
        problems = run(jobs, start + (arguments.budget or (GPU_BUDGET_SECONDS if gpu else math.inf)), results)
    results.sort(key=lambda result: planned.index(result.job))
    problems += report.disagreements(results)
    print(f"{arguments.family}, {arguments.size} size, on {machine}", *report.markdown(results), *problems, sep="\n\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
