"""Equal blocks as one module with a leading block axis, so that compile time does not grow with depth."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from flax import nnx
from jaxtyping import Array, PyTree

from jaxretro.layers.limits import LIMITS
from jaxretro.layers.linear import PRODUCT

Module = TypeVar("Module", bound=nnx.Module)


def stack(build: Callable[[nnx.Rngs], Module], count: int, rngs: nnx.Rngs) -> Module:
    """`count` modules with their own initial weights."""
    return jax.vmap(lambda key: build(nnx.Rngs(key)))(jax.random.split(rngs.params(), count))


def rematerialised(block: Callable[..., Array], in_scan: bool = False) -> Callable[..., Array]:
    """By default the backward pass keeps the results of products, and redoes the cheap float32 steps between them."""
    kept = [PRODUCT] if LIMITS.get().remat == "products" else []
    return jax.checkpoint(block, prevent_cse=not in_scan, policy=jax.checkpoint_policies.save_only_these_names(*kept))


def scan_blocks(apply: Callable[[Array, Any], Array], x: Array, per_block: PyTree) -> Array:
    """Runs `x = apply(x, per_block[i])` for each block."""
    apply = rematerialised(apply, in_scan=True)
    return jax.lax.scan(lambda x, inputs: (apply(x, inputs), None), x, per_block)[0]
