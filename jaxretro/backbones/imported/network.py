"""Runs a graph on its weights."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxretro.backbones.imported.blocks import Block, sensitive_nodes, split_into_blocks
from jaxretro.backbones.imported.config import ImportedConfig, Weight
from jaxretro.backbones.imported.graph import Graph, substituted
from jaxretro.backbones.imported.layout import Held, apply
from jaxretro.backbones.imported.ops import OPS
from jaxretro.core.tuning import Tunable
from jaxretro.layers.linear import MATMUL, Linear
from jaxretro.layers.modulation import Modulation
from jaxretro.layers.stack import rematerialised

_HEAD_WIDTH = 64
# By default a gradient keeps their results, as it does those of products.
_COSTLY = ("resample", "fft", "rfft", "irfft")


class Stored(Linear):
    """One weight. As a layer's kernel, it stays in shards under FSDP until a block needs it."""

    def __init__(self, weight: Weight) -> None:
        self.kernel = (nnx.Param if weight.trained else nnx.Variable)(jnp.zeros(weight.shape, weight.dtype))  # type: ignore[assignment]
        self.precision, self.sensitive = "float32", True


class Network(Tunable):
    """`weights` and `sites` are in the order of the config's."""

    def __init__(self, config: ImportedConfig) -> None:
        self.precision = "float32"
        self.weights = nnx.List([Stored(weight) for weight in config.weights])
        self.sites = nnx.List(
            [Modulation(site.channels, 2, hidden=_HEAD_WIDTH, in_decoder=site.in_decoder) for site in config.sites]
        )

    def __call__(
        self,
        graph: Graph,
        x: Float[Array, "batch *space inputs"],
        scalars: Float[Array, " scalar"] | None,
        embedding: Float[Array, "batch embedding"] | None,
    ) -> Float[Array, "batch *space outputs"]:
        noise: dict[str, Array] = {}
        for index, site in enumerate(self.sites):
            if site.heads is not None and embedding is not None:
                noise[f"scale{index}"], noise[f"shift{index}"] = site(embedding)
        blocks, sensitive = split_into_blocks(graph), sensitive_nodes(graph)

        def sample(x: Array, noise: dict[str, Array]) -> Array:
            values: dict[str, Any] = {f"w{index}": weight for index, weight in enumerate(self.weights)}
            values |= {name: Held.plainly(vector) for name, vector in noise.items()}
            values["x"] = Held(x[None], (0, *range(2, x.ndim + 1), 1))
            values["scalars"] = None if scalars is None else Held.plainly(scalars[None])
            for block in blocks:
                run = rematerialised(partial(self._run, block, sensitive), self.limits)
                values |= run({name: values.get(name) for name in block.takes})  # type: ignore[arg-type]
            return values[graph[-1].name].in_order(values["x"].order)[0]

        return jax.vmap(sample)(x, noise)

    def _run(self, block: Block, sensitive: set[str], given: dict[str, Any]) -> Any:
        values = {name: Held.plainly(x.kernel[...]) if isinstance(x, Stored) else x for name, x in given.items()}
        for node in block.nodes:
            arguments = substituted(node.arguments, values)
            if node.op == "modulate" and arguments[2] is None:
                values[node.name] = arguments[0]
                continue
            precision = "float32" if self.precision == "mixed" and node.name in sensitive else self.precision
            is_product = OPS[node.op].kind == "product"
            result = apply(node.op, arguments, **{"precision": precision} if is_product else {})
            if is_product or node.op in _COSTLY:
                result = Held(_kept(result.array), result.order)
            values[node.name] = result
        return {name: values[name] for name in block.gives}


def _kept(x: Array) -> Array:
    """For the backward pass, which JAX cannot do with a complex array."""
    return jax.lax.complex(_kept(x.real), _kept(x.imag)) if jnp.iscomplexobj(x) else checkpoint_name(x, MATMUL)
