"""Weights that the devices share, and that a step gathers only where it uses them."""

import dataclasses

from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jaxretro.core.simulator import Simulator
from jaxretro.core.tuning import set_limits
from jaxretro.core.weights import Arrays, named_arrays, with_arrays
from jaxretro.layers.linear import Linear, gather


def weight_sharding(shape: tuple[int, ...], mesh: Mesh, fsdp: bool | None) -> NamedSharding:
    axis = _sharded_axis(shape, mesh) if fsdp else None
    return NamedSharding(mesh, P() if axis is None else P(*[None] * (len(shape) + axis), mesh.axis_names))


def from_shards(skeleton: Simulator, shards: Arrays, mesh: Mesh) -> Simulator:
    """The simulator on one device. Its dense layers and convolutions keep their shards; other weights are gathered."""
    axes = {name: _sharded_axis(like.shape, mesh) for name, like in named_arrays(skeleton).items()}
    sim = set_limits(skeleton, dataclasses.replace(skeleton.limits, fsdp=True))
    for path, layer in nnx.iter_modules(sim):
        if isinstance(layer, Linear):
            layer.sharded_axis = axes.pop(".".join([*map(str, path), "kernel"]), None)
    return with_arrays(sim, shards | {name: gather(shards[name], axis) for name, axis in axes.items() if axis})


def _sharded_axis(shape: tuple[int, ...], mesh: Mesh) -> int | None:
    """The longest that all devices can share equally, counted from the end; but not the first of a stack of blocks."""
    axes = [axis for axis in range(len(shape) > 2, len(shape)) if shape[axis] % mesh.size == 0]
    return max(axes, key=shape.__getitem__) - len(shape) if axes and mesh.size > 1 else None
