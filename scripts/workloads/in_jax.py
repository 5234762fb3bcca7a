"""What our side of every family shares. Variants: `float32` and `mixed`."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import jax
import numpy as np

import jaxretro
import workloads as w
from jaxretro.converters.table import Row, from_torch, to_torch
from jaxretro.converters.torch_file import StoredTensor
from jaxretro.training.mesh import SAMPLES
from jaxretro.training.step import Loss, Trainer
from jaxretro.weights import named_arrays, with_arrays

wait = jax.block_until_ready
to_numpy = np.asarray


def peak_gpu_bytes() -> int:
    return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]


def filled(job: w.Job, sim: Any, rows: Iterable[Row]) -> Any:
    """With the stand-in weights for these rows, in the job's precision."""
    table = list(rows)
    shapes = jax.eval_shape(partial(to_torch, table), named_arrays(sim))
    state = {key: StoredTensor(like.shape, partial(w.weight, key, like.shape)) for key, like in shapes.items()}
    return with_arrays(sim, from_torch(table, state, "the stand-in weights")).with_precision(job.variant)


def silenced(sim: Any) -> Any:
    """With noise heads that cost as much as ever, and give zeros."""
    return with_arrays(sim, {name: 0 * array for name, array in named_arrays(sim).items() if "heads.output" in name})


def training(sim: Any, loss: Loss, batch: Any, groups: Any = None) -> w.Run:
    mesh = jax.sharding.Mesh(np.array(jax.local_devices()[:1]), (SAMPLES,))
    trainer = Trainer(sim, loss, jaxretro.TrainConfig(batch=len(jax.tree.leaves(batch)[0])), mesh, groups)
    state = trainer.initial_state(sim)

    def run() -> jax.Array:
        nonlocal state
        state, metrics = trainer.step(state, batch)
        return metrics.loss

    return run
