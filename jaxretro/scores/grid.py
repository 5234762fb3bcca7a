"""Means over a grid's cells and sums over members.

Squares are taken of values scaled to about 1, since float32 holds the squares only of those from 1e-19 to 1e19.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int, Shaped

from jaxretro._util.devices import on_cpu
from jaxretro._util.errors import InputError, by

Frames = Float[Array, "time ... channel"]
Score = Float[Array, "time channel"]
#: Each cell's size, in any unit. One of weight 0 is left out, whatever it holds. None weighs all alike.
Weights = Shaped[ArrayLike, "..."] | None


def member_sum(term: Callable[[Array], Array], forecast: Float[Array, "member ..."]) -> Array:
    """The sum of `term(member)`. XLA's CPU backend reduces a leading axis over ten times slower than it loops."""
    if not on_cpu():
        return jax.vmap(term)(forecast).sum(axis=0)
    zeros = jnp.zeros_like(jax.eval_shape(term, forecast[0]))
    return jax.lax.scan(lambda total, member: (total + term(member), None), zeros, forecast)[0]


def shares(weights: Shaped[ArrayLike, "..."], frames: Array) -> Float[Array, "1 ... 1"]:
    """The weights, to broadcast against frames, and scaled to add up to the number of cells that count."""
    if np.shape(weights) != frames.shape[1:-1]:
        raise InputError(f"weights must have the grid's shape, {by(frames.shape[1:-1])}; got {by(np.shape(weights))}")
    weights = jnp.asarray(weights, jnp.float32)[None, ..., None]
    return weights * ((weights > 0).sum() / weights.sum())


def counted(frames: Shaped[Array, "time ... channel"], weights: Weights) -> Shaped[Array, "time ... channel"]:
    """With zeros in the cells that are left out."""
    return frames if weights is None else jnp.where(shares(weights, frames) > 0, frames, 0)


def plain_mean(frames: Shaped[Array, "time ... channel"], weights: Weights = None) -> Score:
    """Of values that are about 1, and finite in all cells."""
    if weights is None:
        return frames.mean(axis=grid_axes(frames))
    share = shares(weights, frames)
    return (frames * share).sum(axis=grid_axes(frames)) / share.sum()


def grid_mean(frames: Frames, weights: Weights = None) -> Score:
    unit = unit_of(frames := counted(frames, weights))
    return per_frame(unit) * plain_mean(frames / unit, weights)


def grid_rms(frames: Frames, weights: Weights = None) -> Score:
    unit = unit_of(frames := counted(frames, weights))
    return per_frame(unit) * jnp.sqrt(plain_mean((frames / unit) ** 2, weights))


def grid_moments(frames: Frames, weights: Weights = None) -> tuple[Score, Score]:
    """The mean and the population's standard deviation."""
    varying = without_offset(frames, weights)
    mean = grid_mean(varying, weights)
    return per_frame(offset(frames, weights)) + mean, grid_rms(
        varying - jnp.expand_dims(mean, grid_axes(frames)), weights
    )


def members_moments(forecast: Float[Array, "member time ... channel"], weights: Weights = None) -> tuple[Score, Score]:
    """The mean of the members' own means over the grid, and the root of the mean of their own variances."""
    first = offset(forecast[0], weights)
    unit = unit_of(counted(member_sum(lambda member: abs(member - first), forecast), weights))
    scaled = jax.vmap(lambda member: counted((member - first) / unit, weights))(forecast)
    means = jax.vmap(lambda member: plain_mean(member, weights))(scaled)
    squares = plain_mean(member_sum(jnp.square, scaled), weights) / len(forecast)
    variance = jnp.maximum(squares - jnp.square(means).mean(axis=0), 0)
    return per_frame(first) + per_frame(unit) * means.mean(axis=0), per_frame(unit) * jnp.sqrt(variance)


def grid_counts(
    classes: Int[Array, "time ... channel"], count: int, weights: Weights = None
) -> Shaped[Array, "time channel count"]:
    """How many cells are in each class from 0 to `count - 1`. A cell counts by its size over the mean size."""

    def total(each: Array) -> Array:
        cells = classes == each if weights is None else jnp.where(classes == each, shares(weights, classes), 0)
        return cells.sum(axis=grid_axes(classes))

    return jnp.moveaxis(jax.lax.map(total, jnp.arange(count)), 0, -1)


def profile(frames: Frames, axis: int, weights: Weights = None) -> Float[Array, "time channel position"]:
    """The mean over all space axes but this one; NaN where no cell counts."""
    share = jnp.ones_like(frames[:1, ..., :1]) if weights is None else shares(weights, frames)
    others = tuple(other for other in grid_axes(frames) if other != axis + 1)
    return (counted(frames, weights) * (share / share.sum(others, keepdims=True))).sum(others).swapaxes(1, 2)


def unit_of(frames: Frames) -> Frames:
    """What scales each frame and field to at most 1, to broadcast against them."""
    return jnp.expand_dims(as_unit(magnitude(frames)), grid_axes(frames))


def as_unit(size: Score) -> Score:
    return jax.lax.stop_gradient(jnp.where((size > 0) & jnp.isfinite(size), size, 1))


def per_frame(unit: Frames) -> Score:
    return unit.squeeze(grid_axes(unit))


def magnitude(frames: Frames) -> Score:
    """Infinite for NaN, which some of XLA's maxima skip."""
    return jnp.where(jnp.isnan(frames), jnp.inf, abs(frames)).max(axis=grid_axes(frames))


def offset(frames: Frames, weights: Weights = None) -> Frames:
    """Each field's value in one cell that counts, to broadcast against the frames."""
    cell = 0 if weights is None else jnp.argmax(jnp.asarray(weights))
    return jnp.expand_dims(frames.reshape(len(frames), -1, frames.shape[-1])[:, cell], grid_axes(frames))


def without_offset(frames: Frames, weights: Weights = None) -> Frames:
    """Unlike subtracting the mean, this makes a uniform field exactly 0."""
    return counted(frames - offset(frames, weights), weights)


def grid_axes(frames: Array) -> tuple[int, ...]:
    if frames.ndim < 3:
        raise InputError(f"scores take frames of shape (time, *space, channel); got {frames.shape}")
    return tuple(range(1, frames.ndim - 1))
