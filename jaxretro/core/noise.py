"""The settings of the two ways in which a simulator is random, and noise that a user gives."""

from typing import Annotated, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key, PyTree
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import settings
from jaxretro.core.members import member_keys

Blocks = Literal["all", "encoder", "half"] | tuple[NonNegativeInt, ...]


@settings
class NoiseConfig:
    """The width of the noise vector, and the blocks that take it, as `retrofit` describes."""

    features: PositiveInt = 32
    blocks: Blocks = "all"

    def chosen(self, count: int) -> tuple[int, ...]:
        """Which of `count` blocks take noise."""
        if isinstance(self.blocks, str):
            return tuple(range(0, count, 2 if self.blocks == "half" else 1))
        if not self.blocks or max(self.blocks) >= count:
            raise InputError(f"the blocks with noise must be among 0 to {count - 1}; got {listing(self.blocks)}")
        return tuple(sorted(set(self.blocks)))


@settings
class DiffusionConfig:
    """The noise levels, and the sampler's `steps`, of one network call each, and `order`."""

    schedule: Literal["log_logit", "log_linear"] = "log_logit"
    sigma_min: PositiveFloat = 1e-3
    sigma_max: PositiveFloat = 1e3
    scale: PositiveFloat = 1.0
    shift: float = 0.0
    steps: Annotated[int, Field(ge=1, le=1024)] = 16
    order: Annotated[int, Field(ge=1, le=4)] = 3

    def __post_init__(self) -> None:
        if self.sigma_min >= self.sigma_max:
            raise ValueError(f"sigma_min ({self.sigma_min}) must be below sigma_max ({self.sigma_max})")


def normal_noise(key: Key[Array, ""], members: int, *shape: int) -> Float[Array, "member *shape"]:
    return jax.vmap(lambda key: jax.random.normal(key, shape, jnp.float32))(member_keys(key, members))


def replace_draws(sim: object, drawn: PyTree, given: PyTree) -> PyTree:
    if drawn is None:
        raise InputError("this simulator takes no noise")
    wanted, found = jax.tree.map(np.shape, drawn), jax.tree.map(np.shape, given)
    if wanted != found:
        raise InputError(f"noise must have shape {wanted} (member, ...) in each network call; got {found}")
    return given


def count_members(noise: PyTree) -> int:
    shape = next(map(np.shape, jax.tree.leaves(noise)), ())
    return shape[1] if len(shape) > 2 else 1
