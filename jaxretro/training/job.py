"""Any training that a config file describes: from a checkpoint or from scratch, with or without noise."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
from pydantic import BeforeValidator

from jaxretro.backbones import build, configure
from jaxretro.checkpoint import load
from jaxretro.data.well import WellDataset, find_splits, open_well
from jaxretro.errors import InputError, listing
from jaxretro.noise import NoiseConfig, retrofit
from jaxretro.settings import override, parse, read_yaml, settings, shipped, shipped_names
from jaxretro.simulator import Simulator
from jaxretro.training.config import TrainConfig
from jaxretro.training.estimate import Estimate, estimate
from jaxretro.training.loop import train

log = logging.getLogger(__name__)

# YAML reads a folder named 2024 as a number.
Location = Annotated[Path, BeforeValidator(lambda value: Path(str(value)).expanduser())]


@settings
class ModelConfig(TrainConfig):
    """`model` changes the simulator's own settings, and `noise` adds a branch to one that has none."""

    model: dict[str, Any] = dataclasses.field(default_factory=dict)
    noise: NoiseConfig | None = None


@settings
class JobConfig(ModelConfig):
    data: Location
    checkpoint: Location | None = None
    family: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.checkpoint is None) == (self.family is None):
            raise ValueError("give either a checkpoint to start from, or a family to train from scratch")


def job_config(source: str, assignments: Sequence[str]) -> JobConfig:
    """From a YAML file or the name of a shipped one, with the user's `key=value` assignments on top."""
    if Path(source).is_file():
        values = read_yaml(Path(source))
    elif source in (names := shipped_names("train")):
        values = shipped(f"train/{source}")
    else:
        raise InputError(f"{source} is neither a file nor a shipped config: {listing(names, len(names))}")
    values = override(values, assignments)
    if missing := [f"{key}=" for key, value in values.items() if value == "???"]:
        raise InputError(f"{source} needs {listing(missing)}")
    return parse(JobConfig, values, source)


def run_job(config: JobConfig, out: Path | None) -> Estimate | None:
    data = open_well(config.data, "train")
    if config.checkpoint is None:
        sim = build(str(config.family), config.model, data, jax.random.key(config.seed))
    else:
        sim = configure(load(config.checkpoint), **config.model)
    return train_on(sim, config.data, data, config, out)


def train_on(
    sim: Simulator, dataset: Path, data: WellDataset, config: ModelConfig, out: Path | None
) -> Estimate | None:
    """`data` is the train split of `dataset`, whose valid split gives the validation loss. No `out` means a dry run."""
    validation = open_well(dataset, "valid") if "valid" in find_splits(dataset) else None
    if sim.noise_config is None and config.noise is not None:
        sim = retrofit(sim, key=jax.random.key(config.seed), features=config.noise.features, blocks=config.noise.blocks)
    elif config.noise not in (None, sim.noise_config):
        raise InputError("the checkpoint has a noise branch already, so the noise settings cannot change")
    elif sim.is_probabilistic:
        log.info("The checkpoint has a noise branch already; training it further")
    if out is None:
        return estimate(sim, data, config)
    train(sim, data, config, validation=validation, out=out)
    return None
