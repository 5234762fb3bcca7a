"""The random draws of one call: the members' noise and, with jitter, the offsets that they share."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key, PyTree

from jaxretro._util.errors import InputError, listing

# Members fold their numbers into the call's key; jitter takes one that no member has.
_JITTER_STREAM = 2**32 - 1


class Draws(NamedTuple):
    """For a batch. Rolls are any integers, which the network wraps into their ranges."""

    noise: Float[Array, "batch member #frame feature"] | None
    pixel_rolls: Int[Array, "batch axis"]
    token_rolls: Int[Array, "batch block axis"] | None


def with_jitter(noise: Array | None, key: Key[Array, ""], blocks: int) -> dict[str, Array]:
    rolls = jax.random.randint(jax.random.fold_in(key, _JITTER_STREAM), (1 + blocks, 3), 0, 2**30)
    return {"pixel_rolls": rolls[0], "token_rolls": rolls[1:]} | ({} if noise is None else {"noise": noise})


def as_entries(draws: PyTree) -> dict[str, Any]:
    """A bare array is the members' noise."""
    return draws if isinstance(draws, dict) else {} if draws is None else {"noise": draws}


def unpack(draws: PyTree, batch: int) -> Draws:
    entries = as_entries(draws)
    noise = entries.get("noise")
    noise = noise[:, :, None] if noise is not None and noise.ndim == 3 else noise
    return Draws(noise, entries.get("pixel_rolls", jnp.zeros((batch, 3), int)), entries.get("token_rolls"))


def replace_draws(drawn: PyTree, given: PyTree, frames: int) -> dict[str, Array]:
    """Noise may come per member or per member and frame, and rolls for two axes or three."""
    drawn, given = as_entries(drawn), dict(as_entries(given))
    if unknown := [name for name in given if name not in drawn]:
        raise InputError(f"this simulator takes no {listing(unknown)}; it draws {listing(drawn)}")
    for name, array in given.items():
        *leading, last = drawn[name].shape
        shapes = [(leading[0], last), (leading[0], frames, last)] if name == "noise" else [(*leading, 2), (*leading, 3)]
        if np.shape(array) not in shapes:
            raise InputError(
                f"{name} must have shape {shapes[0]} or {shapes[1]} in each network call; got {np.shape(array)}"
            )
        if name != "noise":
            given[name] = drawn[name].at[..., : array.shape[-1]].set(array.astype(drawn[name].dtype))
    return drawn | given
