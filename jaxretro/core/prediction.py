"""What an objective compares, and making it with `encode` and `advance`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxretro.core.members import for_each_member
from jaxretro.core.observation import Encoded, Observation, window_latents
from jaxretro.core.purity import purely, require_shape

if TYPE_CHECKING:
    from jaxretro.core.simulator import Simulator


class Prediction(NamedTuple):
    """What an objective compares, in the units that the simulator is trained in.

    Attributes:
        forecast: `(member, batch, time, *space, channel)`.
        target: `(batch, time, *space, channel)`.
        weights: of each point in a sample's mean. They have the target's axes, and broadcast against it.
        factor: multiplies the loss.
    """

    forecast: Float[Array, "member batch time *space channel"]
    target: Float[Array, "batch time *space channel"]
    weights: Float[Array, "#batch #time ... #channel"]
    factor: float = 1.0


def predict_with(
    sim: "Simulator",
    forecaster: Callable[[PyTree, PyTree, PyTree, Array | None], Array],
    window: Observation,
    draws: PyTree,
    members: int,
) -> Prediction:
    """Sets `forecaster(context, states, a sample's draws, solid)` from each window's history against the rest."""
    latents, known = window_latents(sim, window), sim.history_length
    history = window if sim.encoder is None else Encoded(latents, *window[1:])

    def sample(history: Observation, target: Array, draws: PyTree) -> tuple[Array, Array, Array, float]:
        context, state = purely(sim, "encode")(history._replace(fields=history.fields[:known]))
        forecast = forecaster(context, for_each_member(state, members), draws, history.solid)
        if not sim._advances_in_latents:
            fields = jax.vmap(purely(sim, "decode"), (None, 0))(context, forecast)
            forecast = jax.vmap(purely(sim, "to_latent"))(fields)
        require_shape(
            forecast,
            (members, *target.shape),
            f"advance must give frames of shape (member, frame, ...) that fill a window after a history of {known}",
        )
        scale, factor = sim.loss_units(context, state)
        scale = jnp.broadcast_to(scale, target.shape)
        weights = jnp.array(sim.loss_weights(context, target), jnp.float32, ndmin=target.ndim)
        return scale[None] * forecast, scale * target, weights, factor

    return Prediction(*jax.vmap(sample, out_axes=(1, 0, 0, None))(history, latents[:, known:], draws))
