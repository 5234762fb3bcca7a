"""A dry run: what one training step will cost, from compiling it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params

from jaxretro.simulator import Simulator
from jaxretro.training.config import TrainConfig
from jaxretro.training.mesh import describe_mesh
from jaxretro.training.plan import make_plan
from jaxretro.trajectory import Trajectory
from jaxretro.weights import named_arrays

# Products of scores' size in cuDNN's fused attention: two forward, and five backward, where it redoes the first.
_ATTENTION_PRODUCTS = {"dot_product_attention_fwd_wrapper": 2, "dot_product_attention_bwd_wrapper": 5}


class Estimate(NamedTuple):
    """Bytes are per device. The simulator that was given, of `given_bytes`, also stays where it is."""

    layout: str
    precision: str
    state_bytes: int
    working_bytes: int
    given_bytes: int
    flops: float
    network_calls: int

    def __str__(self) -> str:
        state, working, given = (size / 1e9 for size in (self.state_bytes, self.working_bytes, self.given_bytes))
        return (
            f"One step in {self.precision} on {self.layout}\n"
            f"Memory per device, by the compiler's estimate: {state + working:.3g} GB ({state:.3g} for "
            f"weights, optimiser and batch; {working:.3g} to work in), "
            f"and on the host {given:.3g} GB for the starting weights\n"
            f"FLOPs of matrix products, over all devices: {self.flops:.3g}\n"
            f"Network calls in the whole run: {self.network_calls:,}"
        )


def estimate(sim: Simulator, data: Sequence[Trajectory], config: TrainConfig | Mapping[str, Any]) -> Estimate:
    """Takes `train`'s arguments. With `precision=auto` it keeps the checkpoint's, as mixed would need less."""
    plan = make_plan(sim, data, config, validation=None)
    precision = plan.sim.precision if plan.config.precision == "auto" else plan.config.precision
    trainer = plan.trainer(plan.sim.with_precision(precision))
    # Of several datasets or stages, the most that any kind of batch takes.
    steps: list[Any] = [
        (step, step.lower().compile().memory_analysis()) for step in map(trainer.trace, plan.batch_shapes())
    ]
    memory = max((memory for _, memory in steps), key=lambda memory: memory.temp_size_in_bytes)
    return Estimate(
        layout=describe_mesh(trainer.mesh, plan.config.fsdp),
        precision=precision,
        state_bytes=memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes,
        working_bytes=memory.temp_size_in_bytes,
        given_bytes=sum(array.size * array.dtype.itemsize for array in named_arrays(sim).values()),
        flops=max(count_flops(traced.jaxpr.jaxpr) for traced, _ in steps),
        network_calls=plan.config.network_calls(),
    )


def count_flops(jaxpr: Jaxpr) -> float:
    """XLA's own count takes the body of a loop only once."""
    total = 0.0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        repeats = params["length"] if name == "scan" else params["mesh"].size if name == "shard_map" else 1
        total += _product_flops(equation) + repeats * sum(map(count_flops, jaxprs_in_params(params)))
    return total


def _product_flops(equation: JaxprEqn) -> float:
    name, params = equation.primitive.name, equation.params
    if name not in ("dot_general", "conv_general_dilated", *_ATTENTION_PRODUCTS):
        return 0
    left, right, result = (var.aval.shape for var in (*equation.invars[:2], equation.outvars[0]))  # type: ignore[attr-defined]
    if name == "dot_general":
        return 2 * math.prod(result) * math.prod(left[axis] for axis in params["dimension_numbers"][0][0])
    if name == "conv_general_dilated":
        return 2 * math.prod(result) * math.prod(right) / right[params["dimension_numbers"].rhs_spec[0]]
    return 2 * _ATTENTION_PRODUCTS[name] * math.prod(left) * right[1]
