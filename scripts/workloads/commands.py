"""Timing the real command line, from a checkpoint and files on the disk."""

import itertools
import math
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from workloads import OURS, CommonSizes, Job, Workload
from workloads.measure import Measurement, peak_host_bytes
from workloads.shared import ENSEMBLE, FILE

_POLL_SECONDS = 0.01
_HELP_REPEATS = 5
# The log lags the device by two steps, so its first lines do not come at the device's pace.
_UNTIMED_STEPS, _STRETCHES, _SECONDS_OF_A_STRETCH = 3, 3, 2
_SECONDS_OF_EVALUATION, _MOST_TRAJECTORIES = 10, 500


class Ended(NamedTuple):
    seconds: float
    peak_bytes: int


def describe(sizes: CommonSizes) -> list[Workload]:
    needs = {"variants": OURS, "files": ("checkpoint", "dataset")}
    return [
        Workload("cli_help", "`jaxretro --help`", variants=OURS),
        Workload("cli_retrofit", "`jaxretro retrofit`", bare="step", **needs),
        Workload("cli_evaluate", "`jaxretro evaluate`", sizes.rollout_frames, bare=f"rollout_{ENSEMBLE}", **needs),
    ]


def measure(job: Job, bare: Measurement | None, deadline: float) -> list[Measurement]:
    folder = Path(tempfile.mkdtemp(dir=job.scratch))
    run = partial(_run, folder, deadline)
    if job.workload.bare is None:
        runs = [run(["--help"]) for _ in range(_HELP_REPEATS)]
        return [Measurement(job, job.workload.title, [each.seconds for each in runs], runs[0].peak_bytes)]
    if bare is None:
        raise ChildProcessError(f"it needs the time of {job.workload.bare}")
    return {"cli_retrofit": _retrofit, "cli_evaluate": _evaluate}[job.workload.name](job, bare, folder, run)


def _retrofit(job: Job, bare: Measurement, folder: Path, run: Callable[..., Ended]) -> list[Measurement]:
    """Twice with one cache. Each run is killed when it has shown enough, and the second gives the rate too."""
    sizes, title = job.sizes, job.workload.title
    settings = [f"batch={sizes.step_batch}", f"members={sizes.step_members}", f"precision={job.variant}"]
    settings += [f"cache={folder / 'latents'}"] if job.family == "lola" else []
    command = ["retrofit", job.scratch / "checkpoint", job.scratch / "dataset", *settings]

    def watch(cache: str, steps: int) -> tuple[list[float], Measurement]:
        log, logged_at, start = folder / cache / "metrics.jsonl", [], time.monotonic()

        def enough() -> bool:
            lines = log.read_bytes().count(b"\n") if log.exists() else 0
            logged_at.extend([time.monotonic() - start] * (lines - len(logged_at)))
            return lines >= steps

        ended = run([*command, "--out", log.parent], enough)
        # The first step has ended when its line appears, so it began at least a step earlier.
        began = [logged_at[0] - bare.median]
        return logged_at, Measurement(job, f"{title}, to the first step, {cache} cache", began, ended.peak_bytes)

    stretch = math.ceil(_SECONDS_OF_A_STRETCH / bare.median)
    _, cold = watch("cold", 1)
    logged_at, warm = watch("warm", _UNTIMED_STEPS + _STRETCHES * stretch)
    seconds = [(end - begin) / stretch for begin, end in itertools.pairwise(logged_at[_UNTIMED_STEPS - 1 :: stretch])]
    return [cold, warm, Measurement(job, f"{title}, per step", seconds, warm.peak_bytes, bare_seconds=bare.seconds)]


def _evaluate(job: Job, bare: Measurement, folder: Path, run: Callable[..., Ended]) -> list[Measurement]:
    """Start-up and the report cancel in the difference between one trajectory and many."""
    bare_seconds = [job.workload.units * each for each in bare.seconds]
    more = min(math.ceil(_SECONDS_OF_EVALUATION / np.median(bare_seconds)), _MOST_TRAJECTORIES)
    data = folder / "dataset"
    (data / "test").mkdir(parents=True)
    (data / "train").symlink_to(job.scratch / "dataset" / "train")
    for index in range(1 + more):
        (data / "test" / f"{index}_{FILE}").hardlink_to(job.scratch / "dataset" / "test" / FILE)
    command = ["evaluate", job.scratch / "checkpoint", "--data", data, "--out", folder / "report", "--overwrite"]
    command += ["--members", ENSEMBLE, "--precision", job.variant]
    _warming_the_cache, one, many = (run([*command, "--trajectories", count]) for count in (1, 1, 1 + more))
    seconds, title = [(many.seconds - one.seconds) / more], f"{job.workload.title}, per trajectory"
    remark = f"the command took {one.seconds:.1f} s for one, and {many.seconds:.1f} s for {1 + more}"
    return [Measurement(job, title, seconds, many.peak_bytes, remark=remark, bare_seconds=bare_seconds)]


def _run(folder: Path, deadline: float, arguments: Sequence[object], enough: Callable[[], bool] = bool) -> Ended:
    """Runs a command to its end, or until there is `enough`. `subprocess` would not tell its memory."""
    command = [sys.executable, "-m", "jaxretro", *map(str, arguments)]
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")}
    with tempfile.TemporaryFile("w+") as output:
        redirections = [(os.POSIX_SPAWN_DUP2, output.fileno(), stream) for stream in (1, 2)]
        start, ended = time.monotonic(), 0
        process = os.posix_spawn(sys.executable, command, environment, file_actions=redirections)
        try:
            while not ended and not enough():
                if time.monotonic() > deadline:
                    raise TimeoutError("out of time")
                time.sleep(_POLL_SECONDS)
                ended, status, usage = os.wait4(process, os.WNOHANG)
        finally:
            if not ended:
                os.kill(process, signal.SIGKILL)
                *_, usage = os.wait4(process, 0)
        if ended and status:
            output.seek(0)
            raise ChildProcessError(f"failed: {output.read()[-1000:]}")
    return Ended(time.monotonic() - start, peak_host_bytes(usage))
