"""The fair CRPS of an ensemble (Ferro 2014; the paper's equation 1).

    CRPS = 1/M sum_j |x_j - y|  -  1/(2M(M-1)) sum_jk |x_j - x_k|

It is piecewise linear in the errors x_j - y, so it equals the sum of those errors times its own slopes, and each slope
is a sum of pairwise signs. One pass over the pairs thus gives the value and the gradient, and no M x M array is made.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float, Shaped

from jaxretro.errors import InputError

# Members compared in one fused loop; more would only lengthen compilation.
_UNROLLED_MEMBERS = 16
# Every member is read M times, so a CPU works through blocks of this many values, which stay in its cache.
_CPU_BLOCK = 2**17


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
    crps = _crps(forecast.reshape(len(forecast), truth.size), truth.ravel()).reshape(truth.shape)
    return crps if weights is None else weights * crps


def as_ensemble(forecast: ArrayLike, truth: ArrayLike) -> tuple[Array, Array]:
    """Both arrays in float32 or wider. Shapes must agree exactly, since swapped axes would broadcast silently."""
    forecast, truth = jnp.asarray(forecast), jnp.asarray(truth)
    if forecast.ndim == 0 or len(forecast) == 0 or forecast.shape[1:] != truth.shape:
        raise InputError(f"the forecast must be (member, *truth.shape); got {forecast.shape} and {truth.shape}")
    dtype = jnp.result_type(forecast, truth, jnp.float32)
    return forecast.astype(dtype), truth.astype(dtype)


@jax.custom_jvp
def _crps(forecast: Float[Array, "member point"], truth: Float[Array, " point"]) -> Float[Array, " point"]:
    return _value_and_slopes(forecast, truth)[0]


@_crps.defjvp
def _crps_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    value, slopes = _value_and_slopes(*primals)
    return value, (slopes * (tangents[0] - tangents[1][None])).sum(axis=0)


def _value_and_slopes(
    forecast: Float[Array, "member point"], truth: Float[Array, " point"]
) -> tuple[Float[Array, " point"], Float[Array, "member point"]]:
    members, points = forecast.shape
    size = max(_CPU_BLOCK // members, 256)
    if points <= size or jax.default_backend() != "cpu":
        return _score_block(forecast, truth)

    def fill(index: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        start = jnp.minimum(index * size, points - size)  # the last block overlaps the one before
        block = [lax.dynamic_slice_in_dim(array, start, size, axis=-1) for array in (forecast, truth)]
        scored = _score_block(*lax.optimization_barrier(block))
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part, start, -1), results, scored
        )

    return lax.fori_loop(0, -(-points // size), fill, (jnp.zeros_like(forecast[0]), jnp.zeros_like(forecast)))


def _score_block(
    forecast: Float[Array, "member point"], truth: Float[Array, " point"]
) -> tuple[Float[Array, " point"], Float[Array, "member point"]]:
    members = len(forecast)
    # sign(0) = 0 gives ties PyTorch's subgradient; autodiff of `jnp.abs` would give 1.
    ranks, _ = lax.scan(
        lambda total, other: (total + jnp.sign(forecast - other[None]), None),
        jnp.zeros_like(forecast),
        forecast,
        unroll=_UNROLLED_MEMBERS,
    )
    errors = forecast - truth[None]
    slopes = jnp.sign(errors) / members - ranks / max(members * (members - 1), 1)
    # Without the barrier, XLA's CPU backend fuses the pairs into the sum and stores each of them.
    slopes = lax.optimization_barrier(slopes)
    return (slopes * errors).sum(axis=0), slopes
