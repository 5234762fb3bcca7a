"""A retrofit by a recipe, from a checkpoint and a dataset to a run folder."""

from collections.abc import Sequence
from pathlib import Path

from jaxretro._util.composition import compose
from jaxretro._util.errors import InputError
from jaxretro._util.settings import merged, override, parse, unparse
from jaxretro.checkpoint import load_on_host
from jaxretro.core.family import nearest_family
from jaxretro.core.noise import NoiseConfig
from jaxretro.core.simulator import Simulator
from jaxretro.layers.building import configure
from jaxretro.layers.modulation import default_blocks
from jaxretro.training.config import at_equal_compute
from jaxretro.training.estimate import Estimate
from jaxretro.training.job import ModelConfig, open_splits, train_or_estimate, with_noise


def retrofit_config(
    sim: Simulator, dataset_name: str, assignments: Sequence[str], recipe: str = "paper"
) -> ModelConfig:
    """The family's settings for this dataset, then the recipe's, then the user's `key=value` assignments."""
    family = nearest_family(sim)
    if family.retrofit_defaults is None:
        raise InputError(f"a {family.name} checkpoint takes no noise branch; `jaxretro train` trains it further")
    noise = unparse(sim.noise_config or NoiseConfig(blocks=default_blocks(sim)))
    values = merged({"noise": noise}, compose(family.retrofit_defaults, dataset_name, assignments, recipe))
    if values["noise"] is None:
        raise InputError("a retrofit needs noise; `jaxretro train` trains without")
    config = parse(ModelConfig, values, "settings")
    return config if "steps" in override({}, assignments) else at_equal_compute(config)


def run_retrofit(
    checkpoint: Path, dataset: Path, out: Path | None, assignments: Sequence[str], recipe: str = "paper"
) -> Estimate | None:
    (data, validation), sim = open_splits([dataset]), load_on_host(checkpoint)
    sim.binding.require_adapted(data[0])
    config = retrofit_config(sim, data[0].dataset.name, assignments, recipe)
    return train_or_estimate(with_noise(configure(sim, **config.model), config), data, validation, config, out)
