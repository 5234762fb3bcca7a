"""The paper's retrofit, from a checkpoint and a dataset to a run folder."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import jax

from jaxretro.backbones import configure
from jaxretro.checkpoint import load
from jaxretro.data.well import find_splits, open_well
from jaxretro.errors import InputError
from jaxretro.noise import NoiseConfig, retrofit
from jaxretro.settings import override, parse, settings, shipped, unparse
from jaxretro.simulator import Simulator
from jaxretro.training.config import TrainConfig
from jaxretro.training.loop import train

log = logging.getLogger(__name__)


@settings
class RetrofitConfig(TrainConfig):
    noise: NoiseConfig = NoiseConfig()
    #: Changes to the simulator's own settings.
    model: dict[str, Any] = dataclasses.field(default_factory=dict)


def retrofit_config(sim: Simulator, dataset_name: str, assignments: Sequence[str]) -> RetrofitConfig:
    """The paper's settings for this family and dataset, with the user's `key=value` assignments on top."""
    defaults = shipped(f"retrofit/{sim.family}")
    for pattern, row in defaults.pop("datasets").items():
        defaults |= row if fnmatch(dataset_name, pattern) else {}
    if sim.noise_embedding is not None:
        defaults["noise"] = unparse(sim.noise_embedding.config)
    accumulation = defaults.pop("accumulation", 1)
    values = override(defaults, assignments)
    # The paper's accumulation suits the paper's batch; another batch takes as much of it as divides.
    values.setdefault("accumulation", math.gcd(accumulation, parse(RetrofitConfig, values, "settings").batch))
    return parse(RetrofitConfig, values, "settings")


def run_retrofit(checkpoint: Path, dataset: Path, out: Path, assignments: Sequence[str]) -> Simulator:
    data = open_well(dataset, "train")
    validation = open_well(dataset, "valid") if "valid" in find_splits(dataset) else None
    sim = load(checkpoint)
    config = retrofit_config(sim, data.name, assignments)
    sim = configure(sim, **config.model)
    if sim.noise_embedding is None:
        sim = retrofit(sim, key=jax.random.key(config.seed), features=config.noise.features, blocks=config.noise.blocks)
    elif sim.noise_embedding.config == config.noise:
        log.info("%s has a noise branch already; training it further", checkpoint)
    else:
        raise InputError(f"{checkpoint} has a noise branch already, so the noise settings cannot change")
    return train(sim, data, config, validation=validation, out=out)
