"""The benchmark's workloads. A family's package has their sizes; its `ours` and `upstream` set them up.

`shared` has the same outline, and sets up those that are alike for every family.
"""

import importlib
import math
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

OURS = ("float32", "mixed")
UPSTREAM = ("shipped", "compiled")

# Rayleigh-Benard's.
FIELDS = ("buoyancy", "pressure", "velocity_x", "velocity_y")
BOUNDARIES = ((2, 2), (0, 0))
SCALARS = {"Rayleigh": 2.0, "Prandtl": 1.0}
NOISE = 32


@dataclass(frozen=True, kw_only=True)
class CommonSizes:
    """`history` frames start a rollout, and each trajectory of the train split has `train_frames`."""

    grid: tuple[int, int] = (512, 128)
    history: int = 1
    step_batch: int
    step_members: int = 4
    rollout_frames: int
    train_frames: int = 8


class Workload(NamedTuple):
    #: The function that sets it up, which a number may follow, as in `rollout_16`.
    name: str
    title: str
    #: How many of what the title names one run does. Times are given for one.
    units: int = 1
    members: int = 1
    variants: tuple[str, ...] = OURS + UPSTREAM
    #: The functions of `files` that write what it reads.
    files: tuple[str, ...] = ()
    #: Whether each side draws its own noise, dropout or jitter.
    random: bool = False
    on_host: bool = False
    #: Whether other sizes than the paper's run it only when asked.
    paper_only: bool = False
    #: For a command, the workload that does its work with nothing around it.
    bare: str | None = None

    @property
    def function(self) -> str:
        return re.sub(r"_\d+$", "", re.sub(r"^(layout|tenfold)_.*", "layout_loader", self.name))

    @property
    def is_command(self) -> bool:
        return self.name.startswith("cli_")


class Work(NamedTuple):
    """`run` does the work once, and returns a result to compare, or None. The others are asked after the timing."""

    run: Callable[[], Any]
    flops: Callable[[], float] = float
    remark: Callable[[], str] = str


@dataclass(frozen=True)
class Job:
    family: str
    workload: Workload
    variant: str
    sizes: Any
    gpu: bool
    scratch: Path
    upstream: Path | None

    @property
    def side(self) -> str:
        return "ours" if self.variant in OURS else "upstream"


def family_module(*names: str) -> ModuleType:
    return importlib.import_module(".".join([__name__, *names]))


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
