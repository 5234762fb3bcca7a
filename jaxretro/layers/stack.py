"""Equal blocks as one module with a leading block axis, which is traced once."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, PyTree

from jaxretro.core.tuning import Limits, Tunable
from jaxretro.layers.linear import MATMUL, Linear
from jaxretro.layers.precision import takes_kernels

Module = TypeVar("Module", bound=nnx.Module)


def stack(build: Callable[[nnx.Rngs], Module], count: int, rngs: nnx.Rngs) -> Module:
    """`count` modules with their own initial weights."""
    return jax.vmap(lambda key: build(nnx.Rngs(key)))(jax.random.split(rngs.params(), count))


def keeps_operands(module: Tunable) -> bool:
    """Fused steps save only what products read and give, which leaves nothing worth redoing.

    With FSDP that would include every block's gathered weights.
    """
    return takes_kernels(module.precision) and module.limits.remat == "products" and not module.limits.fsdp


def rematerialised(block: Callable[..., Array], limits: Limits, in_scan: bool = False) -> Callable[..., Array]:
    """By default the backward pass keeps the results of products, and redoes the cheap float32 steps between them.

    With FSDP, each pass gathers the kernels among the block's arguments, and then drops them.
    """

    def is_layer(node: object) -> bool:
        return isinstance(node, Linear)

    def gathering(*arguments: Any) -> PyTree:
        return block(*jax.tree.map(lambda x: x.gathered() if is_layer(x) else x, arguments, is_leaf=is_layer))

    policy = jax.checkpoint_policies.save_only_these_names(*[MATMUL] if limits.remat == "products" else [])
    return jax.checkpoint(gathering if limits.fsdp else block, prevent_cse=not in_scan, policy=policy)


def map_blocks(apply: Callable[[Module], Array], blocks: Module, limits: Limits) -> Array:
    """`apply` for each module of a stack: as one batched product, or with FSDP in turn."""
    return jax.lax.map(rematerialised(apply, limits, in_scan=True), blocks) if limits.fsdp else jax.vmap(apply)(blocks)


def scan_blocks(apply: Callable[[PyTree, Any], PyTree], x: PyTree, per_block: PyTree, module: Tunable) -> PyTree:
    """Runs `x = apply(x, per_block[i])` for each block, in the precision and limits of `module`."""
    if keeps_operands(module):
        # A loop would copy all that a kernel saves into a stack, and out again.
        leaves, tree = jax.tree.flatten(per_block)
        traced_once = jax.jit(apply)
        for inputs in zip(*map(jnp.unstack, leaves), strict=True):
            x = traced_once(x, jax.tree.unflatten(tree, inputs))
        return x
    apply = rematerialised(apply, module.limits, in_scan=True)
    return jax.lax.scan(lambda x, inputs: (apply(x, inputs), None), x, per_block)[0]
