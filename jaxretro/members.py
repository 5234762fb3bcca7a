"""Each member's own randomness."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Key


def member_keys(keys: Key[Array, "*shape"], members: int) -> Key[Array, "member *shape"]:
    """Member k's keys depend on k alone, and not on the size of the ensemble."""
    fold_in = jax.vmap(jax.vmap(jax.random.fold_in, (0, None)), (None, 0))
    return fold_in(keys.ravel(), jnp.arange(members)).reshape(members, *keys.shape)
