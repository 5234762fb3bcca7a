"""What our side of every family shares. Variants: `float32` and `mixed`."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxretro
import workloads as w
from jaxretro._util.costs import count_flops
from jaxretro.converters.table import Row, our_arrays, their_tensors
from jaxretro.converters.torch_file import StoredTensor
from jaxretro.core.binding import Channel
from jaxretro.core.weights import named_arrays, with_arrays
from jaxretro.training.mesh import SAMPLES
from jaxretro.training.step import Loss, Trainer

jax.config.update("jax_enable_compilation_cache", False)

wait = jax.block_until_ready
to_numpy = np.asarray


def peak_gpu_bytes() -> int:
    return jax.local_devices()[0].memory_stats()["peak_bytes_in_use"]


def filled(job: w.Job, sim: Any, rows: Iterable[Row]) -> Any:
    """With the stand-in weights for these rows, in the job's precision."""
    table = list(rows)
    shapes = jax.eval_shape(partial(their_tensors, table), named_arrays(sim))
    state = {key: StoredTensor(like.shape, partial(w.weight, key, like.shape)) for key, like in shapes.items()}
    return with_arrays(sim, our_arrays(table, state, "the stand-in weights")).with_precision(job.variant)


def silenced(sim: Any) -> Any:
    """With noise heads that cost as much as ever, and give zeros."""
    return with_arrays(sim, {name: 0 * array for name, array in named_arrays(sim).items() if "heads.output" in name})


def channels(names: Sequence[str] = w.FIELDS) -> tuple[Channel, ...]:
    return tuple(Channel(name=name) for name in names)


def trajectory(frames: np.ndarray, names: Sequence[str] = w.FIELDS) -> jaxretro.Trajectory:
    return jaxretro.Trajectory(frames, names=names, boundaries=w.BOUNDARIES, scalars=w.SCALARS)


def write_state_dict(path: Path, sim: Any, rows: Iterable[Row]) -> None:
    import torch  # only conversion needs it

    state = their_tensors(list(rows), jax.device_get(named_arrays(sim)))
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({key: torch.from_numpy(np.array(array, order="C")) for key, array in state.items()}, path)


def flops(function: Callable[..., Any], *arguments: Any) -> float:
    return count_flops(jax.make_jaxpr(function)(*arguments).jaxpr)


def counted(run: Callable[[], Any]) -> w.Work:
    return w.Work(run, partial(flops, run))


def training(sim: Any, loss: Loss, batch: Any, groups: Any = None) -> w.Work:
    mesh, size = jax.sharding.Mesh(np.array(jax.local_devices()[:1]), (SAMPLES,)), len(jax.tree.leaves(batch)[0])
    trainer = Trainer(sim, loss, jaxretro.TrainConfig(batch=size), mesh, groups)
    state = trainer.initial_state(sim)

    def run() -> jax.Array:
        nonlocal state
        state, metrics = trainer.step(state, batch)
        return metrics.loss

    # Three forward passes, so that what a step recomputes earns it nothing.
    return w.Work(run, lambda: 3 * flops(loss, trainer.skeleton, batch, jax.random.split(trainer.key, size)))
