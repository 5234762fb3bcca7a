"""What training minimises: a pointwise loss, and its weighted mean over each sample."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Key

from jaxretro.core.family import is_built_in
from jaxretro.core.members import MEMBERS, join_chunks, map_members, member_shards
from jaxretro.core.prediction import Prediction
from jaxretro.core.purity import purely, require_shape
from jaxretro.core.simulator import Simulator
from jaxretro.scores.crps import almost_fair_crps
from jaxretro.scores.modes import to_modes
from jaxretro.training.unrolling import predict_unrolled
from jaxretro.training.windows import Batch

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


_ERRORS: dict[str, Callable[[Forecast, Frames], Frames]] = {
    "mae": _absolute_error,
    "mse": _squared_error,
    "vmse": _variance_scaled_error,
}


def score(objective: str, prediction: Prediction, fairness: float = 1.0) -> Float[Array, " batch"]:
    """Each sample's own weighted mean, so that a batch can be split in any way."""
    forecast, target, weights, factor = prediction
    if objective == "crps":
        return _mean(almost_fair_crps(forecast, target, weights, fairness=fairness), weights, factor)
    return _mean(jnp.broadcast_to(weights, target.shape) * _ERRORS[objective](forecast, target), weights, factor)


def spectral_score(
    prediction: Prediction, periodic: Bool[Array, "batch axis"] | None, fairness: float = 1.0
) -> Float[Array, " batch"]:
    """As `score` with the CRPS, for each frame's modes in place of its points."""
    forecast, target, weights, factor = prediction
    # The CRPS depends only on the errors and scales with them, so weights can go in while there still are points.
    weights = jnp.broadcast_to(weights, target.shape)
    errors = weights[None] * jnp.where(weights[None] != 0, forecast - target[None], 0)
    if periodic is None or periodic.shape[1] != target.ndim - 3:  # latents need not have the data's axes
        periodic = jnp.zeros((len(target), target.ndim - 3), bool)
    modes = jax.vmap(to_modes, (1, 0), 1)(errors, periodic)
    return _mean(almost_fair_crps(modes, jnp.zeros_like(target), fairness=fairness), weights, factor)


def _mean(weighted: Frames, weights: Float[Array, "..."], factor: float) -> Float[Array, " batch"]:
    total = jnp.broadcast_to(weights, weighted.shape).reshape(len(weighted), -1).sum(axis=1)
    return factor * weighted.reshape(len(weighted), -1).sum(axis=1) / jnp.where(total > 0, total, 1)


def _with_cell_weights(
    sim: Simulator, prediction: Prediction, cells: Float[Array, "batch *space"] | None
) -> Prediction:
    """Where the loss is taken on the data's grid. Latents have no cells."""
    on_grid = sim.encoder is None and (is_built_in(sim) or type(sim).to_latent is Simulator.to_latent)
    if cells is None or not on_grid or prediction.target.shape[2:-1] != cells.shape[1:]:
        return prediction
    return prediction._replace(weights=prediction.weights * cells[:, None, ..., None])


@dataclass(frozen=True)
class WindowLoss:
    """The loss of each window in a batch. All of a window's randomness comes from its own key."""

    objective: str
    members: int
    training: bool = True
    fairness: float = 1.0
    spectral: float = 0.0

    def __call__(self, sim: Simulator, batch: Batch, keys: Key[Array, " batch"]) -> Float[Array, " batch"]:
        sim, window = sim.with_binding(*batch.bound) if batch.bound else sim, batch.window
        noise_keys, other_keys = jax.vmap(jax.random.split, out_axes=1)(keys)

        def predict(members: int, _: None) -> Prediction:
            if batch.unrolled:
                return predict_unrolled(sim, window, noise_keys, members)
            noise = jax.vmap(lambda key: sim.draw_noise(key, members))(noise_keys)
            prediction = purely(sim, "predict")(window, noise, other_keys, self.training)
            shape = members, len(keys), *prediction.target.shape[1:]
            require_shape(prediction.forecast, shape, "predict must give a forecast of (member, batch, time, ...)")
            return prediction

        chunks = map_members(predict, self.members // member_shards(), None, sim.limits.member_chunk)
        forecast = join_chunks(chunks.forecast)
        forecast = jax.lax.all_gather(forecast, MEMBERS, tiled=True) if member_shards() > 1 else forecast
        prediction = Prediction(forecast, *(shared[0] for shared in chunks[1:]))
        prediction = _with_cell_weights(sim, prediction, window.weights)
        loss = score(self.objective, prediction, self.fairness)
        if self.spectral:
            loss += self.spectral * spectral_score(prediction, window.periodic, self.fairness)
        return loss
