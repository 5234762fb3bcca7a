"""A retrofit by a recipe, from a checkpoint and a dataset to a run folder."""

from collections.abc import Sequence
from pathlib import Path

from jaxretro._util.errors import InputError
from jaxretro._util.settings import merged, override, parse, shipped_names, unparse
from jaxretro.backbones import configure
from jaxretro.checkpoint import load_on_host
from jaxretro.core.simulator import Simulator
from jaxretro.layers.modulation import NoiseConfig, default_blocks
from jaxretro.training.composition import compose
from jaxretro.training.config import at_equal_compute
from jaxretro.training.estimate import Estimate
from jaxretro.training.job import ModelConfig, open_splits, train_or_estimate, with_noise


def retrofit_config(
    sim: Simulator, dataset_name: str, assignments: Sequence[str], recipe: str = "paper"
) -> ModelConfig:
    """The paper's settings for this family and dataset, then the recipe's, then the user's `key=value` assignments."""
    if sim.family not in shipped_names("retrofit"):
        raise InputError(f"a {sim.family} checkpoint takes no noise branch; `jaxretro train` trains it further")
    noise = unparse(sim.noise_config or NoiseConfig(blocks=default_blocks(sim)))
    values = merged({"noise": noise}, compose(f"retrofit/{sim.family}", dataset_name, assignments, recipe))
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
