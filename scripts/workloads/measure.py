"""Timing one job in a process of its own, so that memory is its own and nothing is compiled already."""

import importlib
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from workloads import Job

OURS = ("float32", "mixed")
UPSTREAM = ("shipped", "compiled")

_SECONDS_OF_REPEATS, _FEWEST_REPEATS, _MOST_REPEATS = 3, 3, 30
_COMPARED_VALUES = 100_003


@dataclass(frozen=True)
class Measurement:
    seconds: list[float]
    compile_seconds: float
    peak_bytes: int
    sample: np.ndarray | None

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))


def isolated(function: Callable[..., Any], *arguments: Any, timeout: float | None = None) -> Any:
    """Raises TimeoutError if the process takes too long, and EOFError if it fails."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_result, args=(sender, function, *arguments))
    process.start()
    sender.close()
    try:
        if not receiver.poll(timeout):
            process.kill()
            raise TimeoutError
        return receiver.recv()
    finally:
        process.join()


def _send_result(sender: Connection, function: Callable[..., Any], *arguments: Any) -> None:
    sender.send(function(*arguments))


def device() -> tuple[bool, str]:
    """Whether JAX has a GPU, and a description of what it runs on."""
    import jax

    return jax.default_backend() == "gpu", f"{jax.local_devices()[0].device_kind}, jax {jax.__version__}"


def prepare_loader(job: Job) -> None:
    importlib.import_module("workloads.lola.ours").write_loader_data(job)


def measure(job: Job) -> Measurement:
    if job.upstream is not None:
        sys.path.insert(0, str(job.upstream))
    side = importlib.import_module("workloads.in_jax" if job.variant in OURS else "workloads.in_torch")
    functions = importlib.import_module(f"workloads.{job.family}.{'ours' if job.variant in OURS else 'upstream'}")
    after_imports = _peak_host_bytes()
    run = getattr(functions, job.workload)(job)

    def timed() -> tuple[float, Any]:
        start = time.perf_counter()
        result = run()
        side.wait(result)
        return time.perf_counter() - start, result

    first, result = timed()
    sample = None if result is None else side.to_numpy(result).ravel()
    sample = None if sample is None else sample[np.linspace(0, len(sample) - 1, _COMPARED_VALUES, dtype=int)]
    del result
    seconds: list[float] = []
    while len(seconds) < _FEWEST_REPEATS or (sum(seconds) < _SECONDS_OF_REPEATS and len(seconds) < _MOST_REPEATS):
        seconds.append(timed()[0])
    on_gpu = job.gpu and job.workload != "loader"
    peak = side.peak_gpu_bytes() if on_gpu else _peak_host_bytes() - after_imports
    return Measurement(seconds, max(first - float(np.median(seconds)), 0), peak, sample)


def _peak_host_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
