"""Training as several processes, on one machine or many. They must share a file system."""

import os
from collections.abc import Callable

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxretro.errors import InputError


def join_processes(distributed: bool) -> None:
    """By the cluster's own variables, or by `JAX_COORDINATOR_ADDRESS`, `JAX_NUM_PROCESSES` and `JAX_PROCESS_ID`."""
    if not distributed and "JAX_COORDINATOR_ADDRESS" not in os.environ:
        return
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM, which we handle
    try:
        given = {name.lower(): os.environ.get(f"JAX_{name}") for name in ("NUM_PROCESSES", "PROCESS_ID")}
        jax.distributed.initialize(**{name: int(value) for name, value in given.items() if value})  # type: ignore[arg-type]
    except ValueError as error:
        raise InputError(
            f"cannot find the other processes ({error}); start under srun, or set JAX_COORDINATOR_ADDRESS, "
            "JAX_NUM_PROCESSES and JAX_PROCESS_ID"
        ) from None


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
