"""The paper's retrofit, from a checkpoint and a dataset to a run folder."""

import math
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from jaxretro.backbones import configure
from jaxretro.checkpoint import load
from jaxretro.data.well import open_well
from jaxretro.errors import InputError
from jaxretro.noise import NoiseConfig, default_blocks
from jaxretro.settings import override, parse, shipped, unparse
from jaxretro.simulator import Simulator
from jaxretro.training.estimate import Estimate
from jaxretro.training.job import ModelConfig, train_on


def retrofit_config(sim: Simulator, dataset_name: str, assignments: Sequence[str]) -> ModelConfig:
    """The paper's settings for this family and dataset, with the user's `key=value` assignments on top."""
    defaults = shipped(f"retrofit/{sim.family}")
    for pattern, row in defaults.pop("datasets").items():
        defaults |= row if fnmatch(dataset_name, pattern) else {}
    defaults["noise"] = unparse(sim.noise_config or NoiseConfig(blocks=default_blocks(sim)))
    accumulation = defaults.pop("accumulation", 1)
    values = override(defaults, assignments)
    if values["noise"] is None:
        raise InputError("a retrofit needs noise; `jaxretro train` trains without")
    # The paper's accumulation suits the paper's batch; another batch takes as much of it as divides.
    values.setdefault("accumulation", math.gcd(accumulation, parse(ModelConfig, values, "settings").batch))
    return parse(ModelConfig, values, "settings")


def run_retrofit(checkpoint: Path, dataset: Path, out: Path | None, assignments: Sequence[str]) -> Estimate | None:
    data, sim = open_well(dataset, "train"), load(checkpoint)
    sim.binding.require_adapted(data[0])
    config = retrofit_config(sim, data.name, assignments)
    return train_on(configure(sim, **config.model), dataset, data, config, out)
