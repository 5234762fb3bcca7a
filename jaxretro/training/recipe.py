"""The paper's retrofit, from a checkpoint and a dataset to a run folder."""

from collections.abc import Sequence
from pathlib import Path

from jaxretro.backbones import configure
from jaxretro.checkpoint import load_on_host
from jaxretro.errors import InputError
from jaxretro.noise import NoiseConfig, default_blocks
from jaxretro.settings import merged, parse, shipped_names, unparse
from jaxretro.simulator import Simulator
from jaxretro.training.composition import compose
from jaxretro.training.estimate import Estimate
from jaxretro.training.job import ModelConfig, open_splits, train_or_estimate, with_noise


def retrofit_config(sim: Simulator, dataset_name: str, assignments: Sequence[str]) -> ModelConfig:
    """The paper's settings for this family and dataset, with the user's `key=value` assignments on top."""
    if sim.family not in shipped_names("retrofit"):
        raise InputError(f"a {sim.family} checkpoint takes no noise branch; `jaxretro train` trains it further")
    noise = unparse(sim.noise_config or NoiseConfig(blocks=default_blocks(sim)))
    values = merged({"noise": noise}, compose(f"retrofit/{sim.family}", dataset_name, assignments))
    if values["noise"] is None:
        raise InputError("a retrofit needs noise; `jaxretro train` trains without")
    return parse(ModelConfig, values, "settings")


def run_retrofit(checkpoint: Path, dataset: Path, out: Path | None, assignments: Sequence[str]) -> Estimate | None:
    (data, validation), sim = open_splits([dataset]), load_on_host(checkpoint)
    sim.binding.require_adapted(data[0])
    config = retrofit_config(sim, data[0].dataset.name, assignments)
    return train_or_estimate(with_noise(configure(sim, **config.model), config), data, validation, config, out)
