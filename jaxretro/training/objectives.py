"""What training minimises: a pointwise loss, and its weighted mean over each sample."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Key

from jaxretro.data.windows import Batch, Tied
from jaxretro.members import MEMBERS, join_chunks, map_members, member_shards
from jaxretro.scores.crps import fair_crps
from jaxretro.simulator import Prediction, Simulator

Forecast = Float[Array, "member batch time *space channel"]
Frames = Float[Array, "batch time *space channel"]


def _absolute_error(forecast: Forecast, target: Frames) -> Frames:
    errors = forecast - target[None]
    return (jnp.sign(errors) * errors).mean(axis=0)  # slope 0 at 0, as in PyTorch


def _squared_error(forecast: Forecast, target: Frames) -> Frames:
    return ((forecast - target[None]) ** 2).mean(axis=0)


def _variance_scaled_error(forecast: Forecast, target: Frames) -> Frames:
    variance = target.var(axis=range(1, target.ndim - 1), ddof=1, keepdims=True)
    return _squared_error(forecast, target) / (variance + 0.01)


OBJECTIVES: dict[str, Callable[[Forecast, Frames], Frames]] = {
    "crps": fair_crps,
    "mae": _absolute_error,
    "mse": _squared_error,
    "vmse": _variance_scaled_error,
}


def score(objective: str, prediction: Prediction) -> Float[Array, " batch"]:
    """Each sample's own weighted mean, so that a batch can be split in any way."""
    forecast, target, weights, factor = prediction
    weights = jnp.broadcast_to(weights, target.shape).reshape(len(target), -1)
    losses = OBJECTIVES[objective](forecast, target).reshape(weights.shape)
    total = weights.sum(axis=1)
    return factor * (weights * losses).sum(axis=1) / jnp.where(total > 0, total, 1)


@dataclass(frozen=True)
class WindowLoss:
    """The loss of each window in a batch. All of a window's randomness comes from its own key."""

    objective: str
    members: int
    training: bool = True

    def __call__(self, sim: Simulator, batch: Batch, keys: Key[Array, " batch"]) -> Float[Array, " batch"]:
        sim, window = (sim.tied(batch.tie), batch.window) if isinstance(batch, Tied) else (sim, batch)
        noise_keys, other_keys = jax.vmap(jax.random.split, out_axes=1)(keys)

        def predict(members: int, _: None) -> Prediction:
            noise = jax.vmap(lambda key: sim.draw_noise(key, members))(noise_keys)
            return sim.predict(window, noise, other_keys, self.training)

        chunks = map_members(predict, self.members // member_shards(), None, sim.limits)
        forecast = join_chunks(chunks.forecast)
        forecast = jax.lax.all_gather(forecast, MEMBERS, tiled=True) if member_shards() > 1 else forecast
        return score(self.objective, Prediction(forecast, *(shared[0] for shared in chunks[1:])))
