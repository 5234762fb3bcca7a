"""Choosing between float32 and mixed precision for a training run."""

import logging
from collections.abc import Iterable

import jax
import numpy as np

from jaxretro._util.compilation import OPTIONS
from jaxretro.core.simulator import Simulator
from jaxretro.core.tuning import Precision
from jaxretro.training.step import Loss
from jaxretro.training.windows import Batch

log = logging.getLogger(__name__)

TOLERANCE = 0.01


def choose_precision(sim: Simulator, loss: Loss, batches: Iterable[Batch]) -> Precision:
    """`mixed` if it keeps the loss within 1% of float32's. In a slow flow the signal is a small difference between
    frames, which bfloat16 can erase."""
    measure = jax.jit(loss, compiler_options=OPTIONS)
    losses = []
    for index, batch in enumerate(batches):
        keys = jax.random.split(jax.random.key(index), len(jax.tree.leaves(batch)[0]))
        losses.append([measure(sim.with_precision(precision), batch, keys) for precision in ("float32", "mixed")])
    exact, mixed = np.mean(losses, axis=(0, 2))
    choice: Precision = "mixed" if abs(mixed - exact) <= TOLERANCE * abs(exact) else "float32"
    log.info("Loss %.5g in float32 and %.5g in mixed precision: training in %s", exact, mixed, choice)
    return choice
