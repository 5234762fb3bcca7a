"""Walrus's asymmetric normalisation: inputs by their own size, outputs by the size of a step's change."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from jaxretro.backbones.walrus.config import Conventions
from jaxretro.core.binding import Binding

Frames = Float[Array, "batch member frame *space channel"]
Constants = Float[Array, "#batch 1 1 *space constant"]
Solid = Bool[Array, "#batch 1 1 *space 1"]
#: Broadcasts against frames.
Moment = Array | np.ndarray | int


class Scales(NamedTuple):
    """A network takes `(frames - input_mean) / inputs`, and its output is in units of `outputs`."""

    input_mean: Moment
    inputs: Moment
    output_mean: Moment
    outputs: Moment
    increments: bool

    def normalise(self, frames: Frames) -> Frames:
        return (frames - self.input_mean) / self.inputs

    def following(self, frames: Frames, outputs: Frames) -> Frames:
        """The frames after these, from what the network gave for them."""
        return outputs * self.outputs + self._base(frames)

    def target(self, frames: Frames, following: Frames) -> Frames:
        """What the network should give."""
        return (following - self._base(frames)) / self.outputs

    def _base(self, frames: Frames) -> Frames | Moment:
        return frames + self.output_mean if self.increments else self.output_mean


def read_scales(config: Conventions, binding: Binding, history: Frames, increments: bool = True) -> Scales:
    """`history` has passed through the binding, which holds a dataset's scales."""
    state: tuple[Moment, Moment]
    change: tuple[Moment, Moment]
    if config.normalisation == "dataset":
        state, change = (0, 1), binding.delta_moments(history.ndim)
    else:
        unit = _unit(config, history)
        state = _moments(config, history, unit)
        change = (0, unit) if history.shape[2] == 1 else _moments(config, jnp.diff(history, axis=2), unit)
    (input_mean, inputs), (output_mean, outputs) = state, change if increments else state
    return Scales(input_mean, inputs, output_mean, outputs, increments)


def read_constants(
    config: Conventions, binding: Binding, constants: Float[np.ndarray | Array, "#batch *space constant"] | None
) -> tuple[Constants | None, Solid | None]:
    """The constant fields as the network takes them, and the cells that lie inside objects."""
    if constants is None:
        return None, None
    raw = jnp.asarray(constants)[:, None, None]
    masks = [each.name == "mask" and each.transform == "identity" for each in binding.constants]
    solid = raw[..., masks.index(True), None] != 0 if config.masked and any(masks) else None
    normalised = binding.of_constants.normalise(raw)
    if config.normalisation == "sample":
        mean, scale = _moments(config, normalised, _unit(config, normalised), repeats=config.history)
        normalised = (normalised - mean) / scale
    return normalised, solid


def cleared(solid: Solid | None, frames: Frames, zero: Moment = 0) -> Frames:
    return frames if solid is None else jnp.where(solid, zero, frames)


def _unit(config: Conventions, frames: Frames) -> Moment:
    """What `epsilon` is a share of: the binding's unit, or if it is relative, the size of frames that have one."""
    if not config.relative:
        return 1
    power = (frames**2).mean(range(2, frames.ndim - 1), keepdims=True)
    return jnp.sqrt(jnp.where(power * config.epsilon**2 > np.finfo(np.float32).tiny, power, 1))


def _moments(config: Conventions, frames: Frames, unit: Moment, repeats: int = 1) -> tuple[Moment, Array]:
    """The mean, if it is taken off, and a scale of at least `epsilon` units. Each frame counts `repeats` times."""
    axes, least = tuple(range(2, frames.ndim - 1)), (config.epsilon * unit) ** 2
    if not config.centred:
        return 0, jnp.sqrt(jnp.maximum((frames**2).mean(axes, keepdims=True), least))
    # From one of the values, so that a uniform field leaves no rounding error to be divided by epsilon.
    corner = frames[:, :, *[slice(1)] * len(axes)]
    mean = corner + (frames - corner).mean(axes, keepdims=True)
    count = repeats * math.prod(frames.shape[2:-1])
    variance = ((frames - mean) ** 2).mean(axes, keepdims=True) * (count / (count - 1))
    return mean, jnp.sqrt(jnp.maximum(variance, least))
