"""Whether the last axis of a user's frames holds channels, or they are one field."""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxretro._util.errors import InputError

_FEW_CHANNELS, _MOST_CHANNELS = 4, 15
_SMALLEST_SQUARE = 8


def or_one_field(score: Callable[..., Array]) -> Callable[..., Array]:
    """Lets a score take frames with no channel axis, and then give none. `channels=` says which they are."""

    @wraps(score)
    def flexible(
        forecast: Any, *arguments: Any, channels: bool | None = None, weights: Any = None, **options: Any
    ) -> Array:
        if _has_channels(np.shape(forecast)[1:]) if channels is None else channels:
            return score(forecast, *arguments, weights=weights, **options)
        given = signature(score).bind(forecast, *arguments, **options).arguments
        with_axis = {name: x if isinstance(x, str) else jnp.asarray(x)[..., None] for name, x in given.items()}
        return score(**with_axis, weights=weights)[:, 0]

    return flexible


def _has_channels(shape: tuple[int, ...]) -> bool:
    """For `(time, *space, channel)` or `(time, *space)`, with one to three space axes."""
    if len(shape) < 2:
        raise InputError(f"scores take frames of shape (time, *space, channel) or (time, *space); got {shape}")
    *space, last = shape[1:]
    if not space or len(space) >= 3 or last == 1:
        return bool(space)
    if last == space[-1]:
        if last >= _SMALLEST_SQUARE:
            return False
    elif last <= _FEW_CHANNELS or (len(space) == 2 and last <= _MOST_CHANNELS and 4 * last < min(space)):
        return True
    raise InputError(
        f"frames of shape {shape} may be {last} fields, or one field with a last space axis of {last}; "
        "pass channels=True for the first, or channels=False for the second"
    )
