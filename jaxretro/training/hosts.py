"""Training as several processes, on one machine or many. They must share a file system."""

import ctypes
import os
from collections.abc import Callable, Sequence
from importlib.util import find_spec

import jax
import numpy as np
from jax._src.distributed import global_state
from jax.experimental import multihost_utils

from jaxretro._util.errors import InputError

# JAX does not read the first of each pair, and finds the processes of Open MPI 5 only through mpi4py, if at all.
_COUNT = ("JAX_NUM_PROCESSES", "OMPI_COMM_WORLD_SIZE")
_RANK = ("JAX_PROCESS_ID", "OMPI_COMM_WORLD_RANK")
_WAIT_MS = 300_000


def join_processes(distributed: bool = True) -> None:
    """By the cluster's own variables, or by `JAX_COORDINATOR_ADDRESS`, `JAX_NUM_PROCESSES` and `JAX_PROCESS_ID`."""
    addressed = "JAX_COORDINATOR_ADDRESS" in os.environ
    if not distributed and not addressed:
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM, which we handle
    chosen_by_user = os.environ.get("JAX_LOCAL_DEVICE_IDS") or jax.config.read("jax_cuda_visible_devices") != "all"
    count, rank = (os.environ.get(ours) or os.environ.get(mpi) for ours, mpi in (_COUNT, _RANK))
    try:
        jax.distributed.initialize(
            num_processes=int(count) if count else None,
            process_id=int(rank) if rank else None,
            cluster_detection_method="deactivate" if count and rank and addressed else None,
        )
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"cannot find the other processes ({error}); start under srun, or set JAX_COORDINATOR_ADDRESS, "
            "JAX_NUM_PROCESSES and JAX_PROCESS_ID (under mpirun, only the first)"
        ) from None
    # JAX's cluster detection chooses the one GPU numbered as the local rank, but no backend has read that yet.
    gpus = _visible_gpus()
    everyones = _exchange(gpus)
    if gpus and not chosen_by_user:
        own = share_of_gpus(everyones, global_state.process_id)
        jax.config.update("jax_cuda_visible_devices", ",".join(map(str, own)))


def share_of_gpus(visible: Sequence[Sequence[str]], process: int) -> list[int]:
    """Processes that see the same GPUs divide them. Gives this one's, by their places among those that it sees."""
    gpus = visible[process]
    peers = [other for other, theirs in enumerate(visible) if set(theirs) & set(gpus)]
    if any(set(visible[peer]) != set(gpus) for peer in peers):
        raise InputError(
            f"processes {peers} have only some of their GPUs in common; let them see the same GPUs or separate ones, "
            "or choose each one's with JAX_LOCAL_DEVICE_IDS"
        )
    if len(gpus) % len(peers):
        raise InputError(
            f"{len(peers)} processes cannot share {len(gpus)} GPU(s) equally; start one per machine or one per GPU, "
            "or choose each one's with JAX_LOCAL_DEVICE_IDS"
        )
    count = len(gpus) // len(peers)
    start = peers.index(process) * count
    return sorted(gpus.index(gpu) for gpu in visible[peers[0]][start : start + count])


def _visible_gpus() -> list[str]:
    """The UUIDs of the NVIDIA GPUs that JAX could use. Their numbers would not do: a bound task's all start at 0."""
    platforms = set((jax.config.jax_platforms or "cuda").split(","))  # type: ignore[attr-defined]
    if not platforms & {"cuda", "gpu"} or not any(find_spec(f"jax_cuda{major}_plugin") for major in (12, 13)):
        return []
    try:
        driver = ctypes.CDLL("libcuda.so.1")  # asking JAX would start its backend on all of them
    except OSError:
        return []
    count, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.pointer(count)):
        return []
    gpus = []
    for index in range(count.value):
        if driver.cuDeviceGet(ctypes.pointer(device), index) or driver.cuDeviceGetUuid_v2(uuid, device):
            return []
        gpus.append(uuid.raw.hex())
    return gpus


def _exchange(gpus: Sequence[str]) -> list[list[str]]:
    """Every process's list, through the coordinator's store, since JAX's public collectives need a backend."""
    store = global_state.client
    assert store is not None
    store.key_value_set(f"jaxretro/gpus/{global_state.process_id}", " ".join(gpus))
    processes = range(global_state.num_processes)
    return [store.blocking_key_value_get(f"jaxretro/gpus/{process}", _WAIT_MS).split() for process in processes]


def is_first() -> bool:
    """Only the first process writes."""
    return jax.process_index() == 0


def decided_by_first(decide: Callable[[], int]) -> int:
    """The first process's number, on all. If it refuses, so do the others, which would otherwise wait for ever."""
    if jax.process_count() == 1:
        return decide()
    number = -1
    try:
        number = decide() if is_first() else -1
    finally:
        number = int(multihost_utils.broadcast_one_to_all(np.int32(number)))
    if number < 0:
        raise InputError("the first process could not go on; its message says why")
    return number
