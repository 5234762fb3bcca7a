"""Compiling for a GPU on a machine that has none. That gives errors and memory, but no timings and no numbers."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies

from jaxretro._util.devices import ABSENT, AbsentGpus
from jaxretro._util.errors import InputError, listing


class Gpu(NamedTuple):
    name: str
    #: The major compute capability.
    generation: int
    memory_bytes: int
    #: The rest of XLA's `GpuDeviceInfoProto` that differs between cards.
    details: str


GPUS = {
    "h100": Gpu(
        "NVIDIA H100 80GB HBM3",
        9,
        84_942_979_072,
        "core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 memory_bandwidth: 3352320000000 "
        "l2_cache_size: 52428800 shared_memory_per_core: 233472 shared_memory_per_block_optin: 232448",
    ),
    "a100": Gpu(
        "NVIDIA A100-SXM4-80GB",
        8,
        84_987_740_160,
        "core_count: 108 fpus_per_core: 64 clock_rate_ghz: 1.41 memory_bandwidth: 2039040000000 "
        "l2_cache_size: 41943040 shared_memory_per_core: 167936 shared_memory_per_block_optin: 166912",
    ),
}
_CUDNN = "jax._src.cudnn.fused_attention_stablehlo"


@contextmanager
def compiling_for(name: str, count: int = 1) -> Iterator[None]:
    """Plans and dry runs within are for `count` of these GPUs. Enter it before JAX has computed anything."""
    if (gpu := GPUS.get(name.lower())) is None:
        raise InputError(f"there is no device {name!r} to compile for; the choices are {listing(GPUS)}")
    if not (find_spec("jax_cuda13_plugin") or find_spec("jax_cuda12_plugin")):
        raise InputError("compiling for a GPU that is not here needs jaxretro's `dry-run` extra, on Linux")
    jax.config.update("jax_platforms", "cpu")  # CUDA's plugin then registers its compiler, and looks for no driver
    jax.devices()
    topology = topologies.get_topology_desc(name, "cuda", target_config=_target(gpu), topology=f"1x1x{count}")
    with ExitStack() as stack:
        stack.enter_context(ABSENT(AbsentGpus(tuple(topology.devices), gpu.name, gpu.memory_bytes)))
        # These ask the machine at hand, and JAX has no public way to answer for another.
        stack.enter_context(mock.patch(f"{_CUDNN}.check_cudnn_version", lambda: 91900))
        stack.enter_context(mock.patch(f"{_CUDNN}.check_compute_capability", lambda x: gpu.generation >= float(x)))
        if jax.__version_info__ >= (0, 11):
            stack.enter_context(mock.patch("jax._src.pallas.triton.gpu_info.get_device_kind", lambda: gpu.name))
        yield


def _target(gpu: Gpu) -> str:
    extension = "feature_extension: ACCELERATED_FEATURES" if gpu.generation >= 9 else ""
    return f"""
        platform_name: "CUDA" device_description_str: "{gpu.name}"
        runtime_version {{ major: 13 }} dnn_version_info {{ major: 9 minor: 19 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {gpu.generation} {extension} }}
            device_memory_size: {gpu.memory_bytes} {gpu.details}
            threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            registers_per_core_limit: 65536 registers_per_block_limit: 65536 shared_memory_per_block: 49152
        }}"""
