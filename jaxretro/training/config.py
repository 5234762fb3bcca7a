"""Training settings, and the paper's defaults for a retrofit."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from importlib.resources import files
from typing import Annotated, Any, Literal

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxretro.errors import InputError
from jaxretro.layers.precision import Precision
from jaxretro.noise import NoiseConfig
from jaxretro.settings import parse, settings

Beta = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**31)]


@settings
class TrainConfig:
    """See `docs/training.md` for the meaning of each setting."""

    steps: Annotated[int, Field(ge=1, le=10**8)] = 1000
    batch: PositiveInt = 32
    members: PositiveInt | None = None
    accumulation: PositiveInt = 1
    seed: Seed = 0
    objective: Literal["crps", "mae", "mse", "vmse"] | None = None
    precision: Precision | Literal["auto"] = "auto"

    backbone_rate: NonNegativeFloat = 1e-4
    noise_rate: NonNegativeFloat = 3e-4
    betas: tuple[Beta, Beta] = (0.9, 0.99)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0.0
    clip: PositiveFloat = 1.0

    schedule: Literal["cosine", "inverse_sqrt"] = "cosine"
    epochs: Annotated[int, Field(ge=1, le=10**6)] = 100
    warmup: NonNegativeInt = 10
    cooldown: NonNegativeInt = 0

    save_every: PositiveInt = 1000
    keep: PositiveInt = 2
    validate_every: PositiveInt = 500
    validation_batches: PositiveInt = 8

    def __post_init__(self) -> None:
        if self.batch % self.accumulation:
            raise ValueError(f"accumulation ({self.accumulation}) must divide batch ({self.batch})")
        if self.warmup + self.cooldown > self.epochs:
            raise ValueError(f"warmup ({self.warmup}) and cooldown ({self.cooldown}) exceed epochs ({self.epochs})")
        if self.cooldown and self.schedule == "cosine":
            raise ValueError("cooldown belongs to the inverse_sqrt schedule; the cosine has none")


@settings
class RetrofitConfig(TrainConfig):
    noise: NoiseConfig = NoiseConfig()  # noqa: RUF009


def shipped(name: str) -> dict[str, Any]:
    """The contents of `configs/<name>.yaml`."""
    return yaml.safe_load(files("jaxretro.configs").joinpath(f"{name}.yaml").read_bytes())


def retrofit_defaults(family: str, dataset_name: str) -> dict[str, Any]:
    """The paper's settings for a family on a dataset."""
    table = shipped(f"retrofit/{family}")
    rows = [row for pattern, row in table.pop("datasets").items() if fnmatch(dataset_name, pattern)]
    return table | (rows[0] if rows else {})


def override(values: Mapping[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    """Applies `key=value` assignments, in which dots reach into sections."""
    for assignment in assignments:
        if "=" not in assignment:
            raise InputError(f"expected key=value, got {assignment!r}")
    try:
        merged: Any = OmegaConf.to_container(OmegaConf.merge(dict(values), OmegaConf.from_dotlist(list(assignments))))
    except (OmegaConfBaseException, yaml.YAMLError, TypeError) as error:
        raise InputError(f"cannot apply {' '.join(assignments)}: {str(error).splitlines()[0]}") from None
    return merged


def as_config(config: TrainConfig | Mapping[str, Any]) -> TrainConfig:
    return config if isinstance(config, TrainConfig) else parse(TrainConfig, dict(config), "config")
