"""The devices that programs are made for: this machine's, or in a dry run GPUs that it does not have."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import jax

import jaxretro._util.workarounds  # noqa: F401  (all that compiles imports this module)


class AbsentGpus(NamedTuple):
    """Devices that can be compiled for, and no more."""

    devices: tuple[jax.Device, ...]
    name: str
    card_bytes: int


#: Set by `offline.compiling_for`. It is part of the key of JAX's caches, so no trace for a CPU is taken for a GPU's.
ABSENT = jax.make_user_context(None)


def on_cpu() -> bool:
    """A machine with a GPU may still work on its CPU, under `jax.default_device`."""
    return ABSENT.value is None and (_chosen_platform() or jax.default_backend()) == "cpu"


def all_devices() -> list[jax.Device]:
    """Of all processes."""
    return list(ABSENT.value.devices) if ABSENT.value else jax.devices(_chosen_platform())


def local_devices() -> list[jax.Device]:
    return list(ABSENT.value.devices) if ABSENT.value else jax.local_devices(backend=_chosen_platform())


def default_device() -> jax.Device:
    chosen = jax.config.values["jax_default_device"]
    return local_devices()[0] if ABSENT.value or chosen is None or isinstance(chosen, str) else chosen


def tracing_for(device: jax.Device) -> AbstractContextManager[object]:
    """Layers choose their paths by the default device, so it must be of the kind that will run them."""
    return nullcontext() if device.platform == default_device().platform else jax.default_device(device)


def describe_devices(used: int) -> str:
    kind = ABSENT.value.name if ABSENT.value else default_device().device_kind
    return f"{used} of {len(all_devices())} devices" + f" [{kind}]" * (kind != "cpu")


def _chosen_platform() -> str | None:
    chosen = jax.config.values["jax_default_device"]
    return getattr(chosen, "platform", chosen)
