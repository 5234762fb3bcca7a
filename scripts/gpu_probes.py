"""Two of `gpu_check.py`'s checks, on a family's retrofit at full size; on a CPU, at the demo's.

python scripts/gpu_probes.py {kernels,memory} FAMILY...
"""

import logging
import sys
import time
from contextlib import ExitStack
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from full_size import EULER, RB
from plan_configs import demo, retrofit
from workloads import normal

from jaxretro._util.compilation import cache_compilations
from jaxretro._util.devices import default_device, on_cpu
from jaxretro.layers.accelerated import checks
from jaxretro.training import hosts
from jaxretro.training.plan import TrainingPlan, make_plan
from jaxretro.training.sizing import fit_plan


def planned(family: str) -> TrainingPlan:
    # Euler gives Walrus both an odd and an even number of tokens.
    config, data, sim = demo(family) if on_cpu() else retrofit(family, EULER if family == "walrus" else RB)
    return make_plan(sim, data, config, None)


def kernels(family: str) -> bool:
    """Tracing a step tries each accelerated path that it takes, and logs the errors and the times."""
    print(f"GPUs by the driver, which several processes would divide: {hosts._visible_gpus()}")
    logging.getLogger(checks.__name__).setLevel(logging.DEBUG)
    plan = planned(family).with_settings(remat="blocks")
    with ExitStack() as rehearsal:
        if on_cpu():  # in Pallas's interpreter, which is slow
            rehearsal.enter_context(mock.patch("jaxretro.layers.precision._has_recent_gpu", lambda: True))
            rehearsal.enter_context(mock.patch.multiple(checks, _can_try=lambda _: True, _SLOWER_BY=float("inf")))
        for batch in plan.batch_shapes():
            plan.trainer(plan.sim.with_precision("mixed")).trace(batch)
    return bool(checks.VERDICTS) and all(checks.VERDICTS.values())


def stand_in(like: jax.ShapeDtypeStruct) -> np.ndarray:
    """Not zeros, which a GPU multiplies faster."""
    values = normal("stand-in", 65521) / 50 if jnp.issubdtype(like.dtype, jnp.floating) else np.ones(1)
    return np.resize(values.astype(like.dtype), like.shape)


def memory(family: str) -> bool:
    """A few real steps. The peak must be within the margin that a plan leaves."""
    plan = planned(family)
    sim, batch = jax.tree.map(stand_in, (plan.sim.with_precision("mixed"), plan.batch_shapes()[0]))
    plan.windows.groups[1:] = []  # one kind of batch, and so one compilation
    _, trainer, fit = fit_plan(plan, sim)
    print(fit)
    state = trainer.initial_state(sim)
    for _ in range(3):
        start = time.perf_counter()
        state, metrics = jax.block_until_ready(trainer.step(state, batch))
        peak = (default_device().memory_stats() or {}).get("peak_bytes_in_use")
        real = f"the peak is {peak / fit.need.total:.0%} of the plan" if peak else "this device reports no peak"
        print(f"A step took {time.perf_counter() - start:.3f} s to a loss of {metrics.loss:.3g}, and {real}")
    return not peak or peak <= 1.05 * fit.need.total


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    cache_compilations()
    sys.exit(sum(not {"kernels": kernels, "memory": memory}[sys.argv[1]](family) for family in sys.argv[2:]))
