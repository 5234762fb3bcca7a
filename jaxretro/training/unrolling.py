"""Training on rollouts: each member goes on from its own forecasts, and the gradient flows through all of them."""

from functools import partial

import jax
import jax.numpy as jnp
from einops import rearrange
from jaxtyping import Array, Float, Key, PyTree

from jaxretro.layers.precision import on_cpu
from jaxretro.simulator import Encoded, Observation, Prediction, Simulator


def predict_unrolled(sim: Simulator, window: Observation, keys: Key[Array, " batch"], members: int) -> Prediction:
    """Forecasts the rest of each window from its history, as `rollout` does from that key, but decodes nothing."""
    latents, known = sim.window_latents(window), sim.history_length
    calls = (latents.shape[1] - known) // sim.frames_per_call
    history = (
        Observation(window.fields[:, :known], window.conditions)
        if sim.encoder is None
        else Encoded(latents[:, :known], window.conditions)
    )

    def sample(history: Observation, target: Array, key: Array) -> tuple[Array, Array, float]:
        context, state = sim.encode(history)
        scale, factor = sim.loss_units(context, state)
        scale = jnp.broadcast_to(scale, target.shape)
        # A loop's state must vary over the same devices at the start as later, even if it starts as a constant.
        everyone = partial(jnp.ones_like, target, bool)
        states = jax.tree.map(lambda leaf: jnp.where(everyone((members, *leaf.shape)), leaf[None], leaf[None]), state)
        return scale[None] * _forecast(sim, context, states, key, members, calls), scale * target, factor

    forecast, target, factor = jax.vmap(sample, out_axes=(1, 0, None))(history, latents[:, known:], keys)
    return Prediction(forecast, target, jnp.ones([1] * target.ndim), factor)


def _forecast(
    sim: Simulator, context: PyTree, states: PyTree, key: Key[Array, ""], members: int, calls: int
) -> Float[Array, "member time *latent"]:
    # On a CPU, gradients of convolutions are 30 times slower in a loop. The built-in networks' `advance` has none.
    inlined = on_cpu() and sim.family is None

    @partial(jax.checkpoint, prevent_cse=inlined)  # the gradient keeps each call's state, not its activations
    def advance(states: PyTree, call: Array) -> tuple[PyTree, Array]:
        return sim.advance(context, states, sim.draw_noise(jax.random.fold_in(key, call), members))

    _, frames = jax.lax.scan(advance, states, jnp.arange(calls), unroll=inlined)
    return rearrange(frames, "call member frame ... -> member (call frame) ...")
