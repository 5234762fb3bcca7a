"""Timing one job in a process of its own, so that memory is its own and nothing is compiled already."""

import dataclasses
import math
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing.connection import Connection
from types import ModuleType
from typing import Any

import numpy as np

from workloads import Job, family_module

_SECONDS_OF_REPEATS, _FEWEST_REPEATS, _MOST_REPEATS = 1.5, 3, 30
_COMPARED_VALUES = 100_003


@dataclasses.dataclass(frozen=True)
class Measurement:
    """`seconds` has an entry for each repeat. They and `flops` are for one of the units that `title` names."""

    job: Job
    title: str
    seconds: list[float]
    peak_bytes: int
    compile_seconds: float = 0
    flops: float = 0
    sample: np.ndarray | None = None
    remark: str = ""
    #: For a command, the repeats of the same work with nothing around it.
    bare_seconds: list[float] | None = None

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))


class Workers(ExitStack):
    """A process for each side, which imports it once and starts a child for each job."""

    def __init__(self, deadline: float) -> None:
        super().__init__()
        self.deadline, context = deadline, multiprocessing.get_context("spawn")
        self.pools = {side: self.enter_context(ProcessPoolExecutor(1, context)) for side in ("ours", "upstream")}

    def write_files(self, job: Job) -> None:
        for name in job.workload.files:
            if not (job.scratch / name).exists():
                ours = dataclasses.replace(job, variant="float32")
                self.pools["ours"].submit(_in_a_child, self.deadline, _write, ours, name).result()

    def measure(self, job: Job) -> Measurement:
        return self.pools[job.side].submit(_in_a_child, self.deadline, _measure, job).result()


def isolated(method: str, deadline: float, function: Callable[..., Any], *arguments: Any) -> Any:
    """Raises TimeoutError once `time.monotonic` passes the deadline, and ChildProcessError if the process fails."""
    context = multiprocessing.get_context(method)
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_send_result, args=(sender, function, *arguments))
    process.start()
    sender.close()
    try:
        if not receiver.poll(None if math.isinf(deadline) else max(deadline - time.monotonic(), 0)):
            process.kill()
            raise TimeoutError("out of time")
        return receiver.recv()
    except EOFError:
        raise ChildProcessError("failed") from None
    finally:
        process.join()


def device() -> tuple[bool, str]:
    """Whether JAX has a GPU, and a description of what it runs on."""
    import jax

    return jax.default_backend() == "gpu", f"{jax.local_devices()[0].device_kind}, jax {jax.__version__}"


def peak_host_bytes(usage: resource.struct_rusage | None = None) -> int:
    usage = usage or resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _send_result(sender: Connection, function: Callable[..., Any], *arguments: Any) -> None:
    sender.send(function(*arguments))


def _in_a_child(deadline: float, function: Callable[..., Any], job: Job, *arguments: Any) -> Any:
    # A fork saves seconds of imports, but CUDA and macOS's libraries do not survive one.
    if job.gpu or sys.platform != "linux":
        return isolated("spawn", deadline, function, job, *arguments)
    _import_side(job)
    return isolated("fork", deadline, function, job, *arguments)


def _import_side(job: Job) -> tuple[ModuleType, ModuleType, ModuleType]:
    if job.side == "upstream" and job.upstream and str(job.upstream) not in sys.path:
        sys.path.insert(0, str(job.upstream))
    framework = family_module("in_jax" if job.side == "ours" else "in_torch")
    family = "shared" if job.workload.function == "layout_loader" else job.family  # which needs only PyTorch
    return framework, family_module(family, job.side), family_module("shared", job.side)


def _write(job: Job, name: str) -> None:
    getattr(family_module("files"), name.partition("/")[0])(job, job.scratch / name)


def _repeat(timed: Callable[[], tuple[float, Any]]) -> list[float]:
    seconds: list[float] = []
    while len(seconds) < _FEWEST_REPEATS or (sum(seconds) < _SECONDS_OF_REPEATS and len(seconds) < _MOST_REPEATS):
        seconds.append(timed()[0])
    return seconds


def _measure(job: Job) -> Measurement:
    (framework, own, shared), workload = _import_side(job), job.workload
    after_imports = peak_host_bytes()
    work = getattr(own if hasattr(own, workload.function) else shared, workload.function)(job)

    def timed() -> tuple[float, Any]:
        start = time.perf_counter()
        result = work.run()
        framework.wait(result)
        return time.perf_counter() - start, result

    first, result = timed()
    sample = None if result is None else framework.to_numpy(result).ravel()
    sample = None if sample is None else sample[np.linspace(0, len(sample) - 1, _COMPARED_VALUES, dtype=int)]
    del result
    if job.variant == "compiled":  # what the first run caches in a module makes the second compile again
        first += timed()[0]
    seconds = _repeat(timed)
    return Measurement(
        job,
        workload.title,
        [each / workload.units for each in seconds],
        framework.peak_gpu_bytes() if job.gpu and not workload.on_host else peak_host_bytes() - after_imports,
        compile_seconds=max(first - float(np.median(seconds)), 0),
        flops=work.flops() / workload.units,
        sample=None if sample is None else sample.astype(np.float32),
        remark=work.remark(),
    )
