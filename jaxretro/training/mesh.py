"""Where things lie: the mesh over samples and members, and moving arrays between it and the hosts."""

import math

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, ArrayLike

from jaxretro._util.devices import all_devices, describe_devices
from jaxretro._util.errors import InputError
from jaxretro.core.members import MEMBERS, largest_divisor
from jaxretro.training.config import TrainConfig

SAMPLES = "samples"


def make_mesh(config: TrainConfig) -> Mesh:
    """As many devices as can share a micro-batch equally; by samples where that does as well as by members."""
    devices = sorted(all_devices(), key=lambda device: device.process_index)
    samples, members = config.batch // (config.accumulation or 1), config.members or 1
    rows = [count for count in range(1, len(devices) + 1) if samples % count == 0]
    shape = max(((count, largest_divisor(members, len(devices) // count)) for count in rows[::-1]), key=math.prod)
    used = devices[: math.prod(shape)]
    if len({device.process_index for device in used}) < jax.process_count():
        raise InputError(
            f"{samples} samples x {members} members at a time fill only {len(used)} of {len(devices)} devices, which "
            "leaves a host idle; make batch / accumulation x members a multiple of the devices"
        )
    return Mesh(np.array(used).reshape(shape), (SAMPLES, MEMBERS))


def describe_mesh(mesh: Mesh, fsdp: bool | None) -> str:
    hosts = f" of {jax.process_count()} processes" if jax.process_count() > 1 else ""
    layout = f"{mesh.shape[SAMPLES]} over samples x {mesh.shape[MEMBERS]} over members"
    return f"{describe_devices(mesh.size)}{hosts} ({layout}{', weights sharded' if fsdp else ''})"


def own_samples(mesh: Mesh, batch: int) -> slice:
    """The rows of a batch that this process's devices work on, and that it alone needs to read."""
    places = NamedSharding(mesh, P(SAMPLES)).addressable_devices_indices_map((batch,)).values()
    spans = [range(batch)[place[0]] for place in places if place]
    return slice(min(span.start for span in spans), max(span.stop for span in spans))


def to_mesh(array: ArrayLike, sharding: NamedSharding) -> Array:
    """Of an array that every process has whole, each device takes its part."""
    whole = np.asarray(array)
    return jax.make_array_from_callback(whole.shape, sharding, whole.__getitem__)


def own_copy(array: ArrayLike, sharding: NamedSharding) -> Array:
    """As `to_mesh`, but never in the memory of `array`, which a CPU may otherwise share."""
    return jax.device_put(to_mesh(array, sharding), sharding, may_alias=False)


def to_host(array: Array) -> np.ndarray:
    """A copy of the whole array, which outlives it. All processes must call this together."""
    here = array.is_fully_addressable or array.is_fully_replicated
    return np.array(array if here else multihost_utils.process_allgather(array, tiled=True))
