"""Everything that needs a real GPU, most valuable first, in under 9 minutes. On a CPU it rehearses at toy sizes.

python scripts/gpu_check.py OUT [--only STAGE ...] [--upstream FAMILY=PATH ...]

Each result goes into OUT/results.jsonl as it comes, and all output into OUT/log.txt.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from workloads.measure import device, isolated

ROOT = Path(__file__).resolve().parents[1]
GPU_BUDGET_SECONDS = 520
STAGES = ["parity", "kernels", "demo", "memory", "benchmark"]


class Check(NamedTuple):
    """`share` of the time that is left when it starts, against the shares of those to come."""

    stage: str
    name: str
    share: float
    command: list[object]
    environment: Mapping[str, str] = {}


def checks(gpu: bool, scratch: Path, upstream: dict[str, str]) -> list[Check]:
    pytest = ["-m", "pytest", "-q", "-o", "addopts=", "--tb=short", *["-n", 6] * gpu]
    parity = [f"tests/backbones/test_{family}_parity.py" for family in ("walrus", "lola", "poseidon")]
    as_for_users = {"TEST_AS_USER": "1"}  # the tests would otherwise turn off TF32 and most of the optimiser
    probe = [ROOT / "scripts/gpu_probes.py"]
    steps = 300 if gpu else 4
    demo = [f"base.steps={steps}", f"retrofit.steps={steps}", "data.train=8", "data.valid=2", "data.test=4"]
    families = ["lola", "walrus", "poseidon"] if gpu else ["lola"]

    def benchmark(family: str) -> list[object]:
        against = ["--upstream", upstream[family]] if family in upstream else []
        size = [] if gpu else ["--tiny", "--only", "rollout_1"]
        return [
            ROOT / "scripts/benchmark.py",
            family,
            "--variants",
            "mixed",
            *["shipped"] * bool(against),
            *against,
            *size,
        ]

    return [
        Check(
            "parity", "upstream's references", 6, [*pytest, *parity, "-k", "rollout or gradient_norms"], as_for_users
        ),
        Check("kernels", "each at full width", 8, [*probe, "kernels", *families]),
        Check(
            "kernels", "whole steps and rollouts", 6, [*pytest, "tests/layers/test_fusion.py", "-k", "close or cudnn"]
        ),
        Check("demo", "shortened", 6, ["-m", "jaxretro", "demo", "--out", scratch / "demo", *demo]),
        Check("memory", "the released Walrus", 12, [*probe, "memory", "walrus"]),
        Check("memory", "Lola", 5, [*probe, "memory", "lola"]),
        *(Check("benchmark", family, 4, benchmark(family)) for family in families),
    ]


def run(check: Check, seconds: float | None, log: Path) -> dict[str, object]:
    """In a process of its own, so that a crash or a hang costs only this check."""
    start, offset = time.monotonic(), log.stat().st_size
    with log.open("ab") as output:
        process = subprocess.Popen(
            [sys.executable, "-u", *map(str, check.command)],
            stdout=output,
            stderr=output,
            cwd=ROOT,
            env=os.environ | check.environment,
            process_group=0,
        )
        try:
            outcome = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    tail = log.read_bytes()[offset:].decode(errors="replace").splitlines()[-30:]
    return {"outcome": outcome, "seconds": round(time.monotonic() - start), "output": tail}


def main() -> int:
    parser, start = (
        argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter),
        time.monotonic(),
    )
    parser.add_argument("out", type=Path, nargs="?", default=Path("gpu-check"))
    parser.add_argument("--only", nargs="+", choices=STAGES, default=STAGES, help="these stages get all the time")
    parser.add_argument("--upstream", nargs="+", default=[], metavar="FAMILY=PATH", help="for the benchmark's ratios")
    parser.add_argument("--budget", type=float, help=f"seconds in all (on a GPU: {GPU_BUDGET_SECONDS})")
    arguments = parser.parse_args()
    upstream = {family: str(Path(path).resolve()) for family, _, path in (x.partition("=") for x in arguments.upstream)}

    gpu, machine = isolated("spawn", float("inf"), device)
    budget = arguments.budget or (GPU_BUDGET_SECONDS if gpu else None)
    print(f"On {machine}" + ("" if gpu else ": a rehearsal, which says nothing of any GPU"), flush=True)
    arguments.out.mkdir(parents=True, exist_ok=True)
    (log := arguments.out / "log.txt").touch()
    passed = True
    with tempfile.TemporaryDirectory() as scratch:
        chosen = [check for check in checks(gpu, Path(scratch), upstream) if check.stage in arguments.only]
        for index, check in enumerate(chosen):
            # Half as much again as its share: if time runs short, the later checks lose it.
            share = min(1.5 * check.share / sum(later.share for later in chosen[index:]), 1)
            result = run(check, budget and max(budget - (time.monotonic() - start), 0) * share, log)
            with (arguments.out / "results.jsonl").open("a") as results:
                print(json.dumps({"machine": machine, "stage": check.stage, "name": check.name} | result), file=results)
            print(f"{check.stage}, {check.name}: {result['outcome']} in {result['seconds']} s", flush=True)
            passed &= result["outcome"] == "passed"
    return not passed


if __name__ == "__main__":
    sys.exit(main())
