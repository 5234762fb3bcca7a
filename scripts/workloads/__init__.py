"""The benchmark's workloads. A family's package has their sizes; its `ours` and `upstream` set them up."""

import math
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

#: Does the work once and returns a result to compare, or None.
Run = Callable[[], Any]

# Rayleigh-Benard's.
FIELDS = ("buoyancy", "pressure", "velocity_x", "velocity_y")
BOUNDARIES = ((2, 2), (0, 0))
NOISE = 32


class Workload(NamedTuple):
    title: str
    units: int = 1  # that one run does, and that times are given per
    tflop: float | None = None


@dataclass(frozen=True)
class Job:
    family: str
    workload: str
    variant: str
    sizes: Any
    gpu: bool
    scratch: Path
    upstream: Path | None


def normal(name: str, *shape: int) -> np.ndarray:
    """The same standard normal values on both sides."""
    return np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)


def weight(key: str, shape: tuple[int, ...]) -> np.ndarray:
    """A stand-in for upstream's tensor `key`, of about the size that its initialisation gives."""
    if key.endswith("eps"):
        return np.array(1e-5, np.float32)
    if re.search(r"(norm\d?\.weight(\.bias)?|layernorm_\w+\.weight\.bias|dummy)$", key):
        return 1 + normal(key, *shape) / 10
    fan_in = math.prod(shape[1:]) if len(shape) > 1 else 100
    # A repeated table of prime length is much quicker than half a billion draws.
    return np.resize(normal(key, min(math.prod(shape), 65521)) / np.float32(math.sqrt(3 * fan_in)), shape)
