"""Training on rollouts: each member goes on from its own forecasts, and the gradient flows through all of them."""

from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float, Key, PyTree

from jaxretro._util.devices import on_cpu
from jaxretro._util.errors import InputError
from jaxretro.core.family import nearest_family
from jaxretro.core.observation import Observation, holding_solid
from jaxretro.core.prediction import Prediction, predict_with
from jaxretro.core.purity import purely
from jaxretro.core.simulator import Simulator


def predict_unrolled(sim: Simulator, window: Observation, keys: Key[Array, " batch"], members: int) -> Prediction:
    """Forecasts the rest of each window from its history, as `rollout` does from that key, in the loss's units."""
    calls = (window.fields.shape[1] - sim.history_length) // sim.frames_per_call
    return predict_with(sim, partial(_forecast, sim, members=members, calls=calls), window, keys, members)


def require_known_weights(sim: Simulator) -> None:
    """Unrolled steps never call `predict`, so they would drop what a user's own does to the loss."""
    own, inherited = type(sim), nearest_family(sim).simulator
    if own.predict is not inherited.predict and own.loss_weights is Simulator.loss_weights:
        raise InputError(
            f"{type(sim).__name__} has its own `predict`, whose masks and weights unrolled steps cannot see. Define "
            "`loss_weights` to give them (1.0 for none) and `loss_units` for any scaling, or leave unroll out"
        )


def _forecast(
    sim: Simulator, context: PyTree, states: PyTree, key: Key[Array, ""], solid: Array | None, members: int, calls: int
) -> Float[Array, "member time *latent"]:
    # On a CPU, gradients of convolutions are 30 times slower in a loop.
    inlined = on_cpu() and nearest_family(sim).convolves

    @partial(jax.checkpoint, prevent_cse=inlined)  # the gradient keeps each call's state, not its activations
    def advance(states: PyTree, call: Array) -> tuple[PyTree, Array]:
        new, frames = purely(sim, "advance")(context, states, sim.draw_noise(jax.random.fold_in(key, call), members))
        return holding_solid(sim, solid, states, new), frames

    _, frames = jax.lax.scan(advance, states, jnp.arange(calls), unroll=inlined)
    return rearrange(frames, "call member frame ... -> member (call frame) ...")
