"""What a simulator takes from a trajectory."""

from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PyTree

from jaxretro._util.errors import InputError
from jaxretro.core.cells import in_solid
from jaxretro.core.purity import purely
from jaxretro.core.trajectory import Trajectory

if TYPE_CHECKING:
    from jaxretro.core.simulator import Simulator


class Observation(NamedTuple):
    """What a simulator takes from a trajectory. Training adds a batch axis.

    Attributes:
        fields: `(time, *space, channel)`, in physical units.
        conditions: what `Simulator.conditions` gave.
        periodic: in training, which space axes are known to be periodic.
        solid: `(*space)`, if there are solid cells. `fields` holds there what the network sees as zero.
        weights: in training, `(*space)`: each cell's weight in the loss, unless all are equal.
    """

    fields: Float[Array, "... channel"]
    conditions: PyTree
    periodic: Bool[Array, "batch axis"] | None = None
    solid: Bool[Array, "..."] | None = None
    weights: Float[Array, "..."] | None = None


class Encoded(Observation):
    """Frames that have been through `to_latent` already. A simulator with an `encoder` gets them in training."""


def checked_conditions(sim: "Simulator", trajectory: Trajectory, frames: int) -> PyTree:
    """Refuses a trajectory that does not suit `sim`, or is too short to give `frames`."""
    binding = sim.binding
    binding.locate(trajectory)
    if (stride := binding.paced(trajectory).time_stride) != binding.time_stride:
        raise InputError(
            f"{trajectory.source} has frames {trajectory.interval:.4g} apart, and so needs a time stride of "
            f"{stride}, but the simulator is bound to data that needs {binding.time_stride}; take each on its own"
        )
    conditions = sim.conditions(binding.regrid(trajectory))
    if len(trajectory) < binding.span(frames):
        raise InputError(
            f"{trajectory.source} has {len(trajectory)} frames, but {binding.span(frames)} are needed "
            f"({frames} at a time stride of {binding.time_stride})"
        )
    return conditions


def observe(sim: "Simulator", trajectory: Trajectory, frames: int) -> Observation:
    """Reads the last `frames` frames at the simulator's time stride."""
    conditions, span = checked_conditions(sim, trajectory, frames), sim.binding.span(frames)
    if gaps := trajectory.gaps(range(len(trajectory))[-span:]):
        raise InputError(f"{trajectory.source} has a gap in the history: {gaps[-1]}; start at another frame")
    fields: Any = sim.binding.select(trajectory[-span :: sim.time_stride])
    return Observation(fields, conditions, solid=sim.binding.regrid(trajectory).solid)


def holding_solid(sim: "Simulator", solid: Bool[Array, "*space"] | None, old: PyTree, new: PyTree) -> PyTree:
    """The new state, in whose frames solid cells stay as they were. No loss trains them, so they would drift."""
    if solid is None or sim.encoder is not None:
        return new
    frame = (*solid.shape, len(sim.names))
    return jax.tree.map(
        lambda old, new: in_solid(solid, old, new) if new.shape[-len(frame) :] == frame else new, old, new
    )


def masked(solid: Bool[Array, "*space"] | None, fields: Float[Array, "... channel"]) -> Float[Array, "... channel"]:
    return fields if solid is None else in_solid(solid, jnp.float32(jnp.nan), fields)


def true_frames(sim: "Simulator", trajectory: Trajectory, start: int, steps: int) -> Float[Array, "steps ... channel"]:
    stride = sim.time_stride
    stop = start + steps * stride
    if start < 1 or steps < 1:
        raise InputError(f"start and steps must be at least 1; got {start} and {steps}")
    if stop > len(trajectory):
        raise InputError(
            f"{trajectory.source} has {len(trajectory)} frames, but {steps} steps from start={start} "
            f"at a time stride of {stride} need {stop}"
        )
    if gaps := trajectory.gaps(range(start - 1, stop)):
        raise InputError(f"{trajectory.source} has a gap within {steps} steps from start={start}: {gaps[0]}")
    frames = jnp.asarray(sim.binding.select(trajectory[start - 1 + stride : stop : stride]))
    return masked(sim.binding.regrid(trajectory).solid, frames)


def window_latents(sim: "Simulator", window: Observation) -> Float[Array, "batch time ... latent"]:
    if isinstance(window, Encoded):
        return jnp.asarray(window.fields)
    latents = purely(sim, "to_latent")(jnp.reshape(window.fields, (-1, *window.fields.shape[2:])))
    return latents.reshape(*window.fields.shape[:2], *latents.shape[1:])
