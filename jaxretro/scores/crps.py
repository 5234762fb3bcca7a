"""The fair CRPS of an ensemble (Ferro 2014; the paper's equation 1).

    CRPS = 1/M sum_j |x_j - y|  -  1/(2M(M-1)) sum_jk |x_j - x_k|

It is piecewise linear in the errors x_j - y, so it equals the sum of those errors times its own slopes, and each slope
is a sum of pairwise signs. One pass over the pairs thus gives the value and the gradient, and no M x M array is made.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from jaxretro._util.devices import on_cpu
from jaxretro._util.errors import InputError

# Members compared in one fused loop; more would only lengthen compilation.
_UNROLLED_MEMBERS = 16
# Every member is read M times, so a CPU works through blocks of this many values, which stay in its cache.
_CPU_BLOCK = 2**18


def fair_crps(
    forecast: Shaped[ArrayLike, "member ..."],
    truth: Shaped[ArrayLike, "..."],
    weights: Shaped[ArrayLike, "..."] | None = None,
) -> Float[Array, "..."]:
    """The fair CRPS at every point: unbiased for any ensemble size. For one member it is the absolute error.

    Args:
        forecast: members on axis 0.
        truth: the shape of one member.
        weights: multiply the result, and must broadcast to it. A point of weight 0 gives 0 and no gradient, whatever
            it holds.
    """
    forecast, truth = as_ensemble(forecast, truth)
    if weights is not None:
        weights = jnp.broadcast_to(weights, truth.shape).astype(truth.dtype)
        forecast, truth = jnp.where(weights[None] != 0, forecast, 0), jnp.where(weights != 0, truth, 0)
    crps = _crps(forecast, truth)
    return crps if weights is None else weights * crps


def almost_fair_crps(
    forecast: Shaped[ArrayLike, "member ..."],
    truth: Shaped[ArrayLike, "..."],
    weights: Shaped[ArrayLike, "..."] | None = None,
    *,
    fairness: float,
) -> Float[Array, "..."]:
    """`fairness` times the fair CRPS, plus the rest times the CRPS of the members' own distribution.

    The fair CRPS ignores how far off the outermost member is while the truth lies within the others; this does not.
    """
    forecast, truth = as_ensemble(forecast, truth)
    fair, share = fair_crps(forecast, truth, weights), (1 - fairness) / len(forecast)
    if not share:
        return fair
    # The two differ by 1/M of the spread term, which is the absolute error less the fair CRPS.
    errors = fair_crps(forecast[None], jnp.broadcast_to(truth, forecast.shape), weights)
    return (1 - share) * fair + share * errors.mean(axis=0)


def as_ensemble(forecast: ArrayLike, truth: ArrayLike) -> tuple[Array, Array]:
    """Both arrays in float32 or wider. Shapes must agree exactly, since swapped axes would broadcast silently."""
    forecast, truth = jnp.asarray(forecast), jnp.asarray(truth)
    if forecast.ndim == 0 or len(forecast) == 0 or forecast.shape[1:] != truth.shape:
        raise InputError(f"the forecast must be (member, *truth.shape); got {forecast.shape} and {truth.shape}")
    dtype = jnp.result_type(forecast, truth, jnp.float32)
    return forecast.astype(dtype), truth.astype(dtype)


@jax.custom_jvp
def _crps(forecast: Float[Array, "member *shape"], truth: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return _value_and_slopes(forecast, truth)[0]


@_crps.defjvp
def _crps_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    value, slopes = _value_and_slopes(*primals)
    unit = jnp.where(jnp.isnan(value), value, _slope_unit(len(slopes)))  # integer slopes cannot carry a NaN
    return value, unit * (slopes * (tangents[0] - tangents[1][None])).sum(axis=0)


def _slope_unit(members: int) -> float:
    """Slopes are whole multiples of this, so they are kept as small integers."""
    return 1 / max(members * (members - 1), 1)


def _value_and_slopes(
    forecast: Float[Array, "member *shape"], truth: Float[Array, "*shape"]
) -> tuple[Float[Array, "*shape"], Int[Array, "member *shape"]]:
    members, points = len(forecast), truth.size
    size = max(_CPU_BLOCK // members, 256)
    if points <= size or not on_cpu():
        return _score_block(forecast, truth)
    flat = forecast.reshape(members, points), truth.ravel()

    def fill(index: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        start = jnp.minimum(index * size, points - size)  # the last block overlaps the one before
        scored = _score_block(*(lax.dynamic_slice_in_dim(array, start, size, axis=-1) for array in flat))
        return jax.tree.map(partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=-1), results, scored)

    empty = jnp.zeros_like(flat[0][0]), jnp.zeros_like(flat[0], _slope_type(members))
    value, slopes = lax.fori_loop(0, -(-points // size), fill, empty)
    return value.reshape(truth.shape), slopes.reshape(forecast.shape)


def _score_block(
    forecast: Float[Array, "member *shape"], truth: Float[Array, "*shape"]
) -> tuple[Float[Array, "*shape"], Int[Array, "member *shape"]]:
    members = len(forecast)
    errors = forecast - truth[None]
    # sign(0) = 0 gives ties PyTorch's subgradient; autodiff of `jnp.abs` would give 1.
    slopes, _ = lax.scan(
        lambda slopes, other: (slopes - jnp.sign(forecast - other[None]), None),
        max(members - 1, 1) * jnp.sign(errors),
        forecast,
        # At least two turns: unrolled whole, XLA's CPU backend fuses the pairs into the sum below and stores each.
        unroll=max(min(_UNROLLED_MEMBERS, members // 2), 1),
    )
    return _slope_unit(members) * (slopes * errors).sum(axis=0), slopes.astype(_slope_type(members))


def _slope_type(members: int) -> np.dtype:
    return np.min_scalar_type(-2 * members)
