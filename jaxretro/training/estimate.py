"""A dry run: how training would fit the devices and what a step would cost, from compiling it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from jaxretro._util.memory import Fit, bytes_per_device, gigabytes
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.training.config import TrainConfig
from jaxretro.training.mesh import describe_mesh
from jaxretro.training.plan import make_plan
from jaxretro.training.sizing import fit_plan


class Estimate(NamedTuple):
    """Of several datasets or stages, `fit` has the most that any kind of batch takes."""

    layout: str
    precision: str
    fit: Fit
    given_bytes: int
    network_calls: int

    def __str__(self) -> str:
        return (
            f"One step in {self.precision} on {self.layout}\n{self.fit}\n"
            f"On the host: {gigabytes(self.given_bytes)} GB for the starting weights\n"
            f"FLOPs of matmuls, over all devices: {self.fit.flops:.3g}\n"
            f"Network calls in the whole run: {self.network_calls:,}"
        )


def estimate(sim: Simulator, data: Sequence[Trajectory], config: TrainConfig | Mapping[str, Any]) -> Estimate:
    """Takes `train`'s arguments. On a GPU it supposes that `precision=auto` will find mixed precision good enough."""
    plan = make_plan(sim, data, config, validation=None)
    precision = plan.expected_precision
    plan, _, fit = fit_plan(plan, plan.sim.with_precision(precision))
    layout = describe_mesh(plan.mesh, plan.config.fsdp)
    return Estimate(layout, precision, fit, bytes_per_device(sim), plan.config.network_calls())
