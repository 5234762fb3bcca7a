"""Training settings."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxretro.layers.limits import Remat
from jaxretro.layers.precision import Precision
from jaxretro.settings import Seed, parse, settings

Beta = Annotated[float, Field(ge=0, lt=1)]

#: For a simulator with noise.
DEFAULT_MEMBERS = 4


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

    fsdp: bool = False
    remat: Remat = "products"
    member_chunk: PositiveInt | None = None
    frame_chunk: PositiveInt | None = None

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


def as_config(config: TrainConfig | Mapping[str, Any]) -> TrainConfig:
    return config if isinstance(config, TrainConfig) else parse(TrainConfig, dict(config), "config")
