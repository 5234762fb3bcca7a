"""Training settings."""

import bisect
import dataclasses
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxretro._util.errors import MOST_MEMBERS, InputError
from jaxretro._util.settings import Location, Seed, parse, settings
from jaxretro.core.tuning import Precision, Remat
from jaxretro.data.augmentation import Augment

Beta = Annotated[float, Field(ge=0, lt=1)]

#: For a simulator with noise.
DEFAULT_MEMBERS = 4
MEMORY_SETTINGS = ("accumulation", "remat", "fsdp", "member_chunk", "frame_chunk")


@settings
class TrainConfig:
    """See `docs/training.md` for the meaning of each setting."""

    steps: Annotated[int, Field(ge=1, le=10**8)] = 1000
    batch: Annotated[int, Field(ge=1, le=2**16)] = 32
    members: Annotated[int, Field(ge=1, le=MOST_MEMBERS)] | None = None
    seed: Seed = 0
    objective: Literal["crps", "mae", "mse", "vmse"] | None = None
    weighting: Literal["size", "equal"] | None = None
    precision: Precision | Literal["auto"] = "auto"

    unroll: PositiveInt = 1
    unroll_share: Annotated[float, Field(gt=0, le=1)] = 0.25
    spectral: NonNegativeFloat = 0.0
    fairness: Annotated[float, Field(ge=0, le=1)] = 1.0
    ema: Beta = 0.0
    noise_only: bool = False

    augment: Augment | None = None
    copies: Annotated[int, Field(ge=1, le=1024)] = 4
    max_stride: PositiveInt = 1
    balance: bool = False
    cache: Annotated[
        bool | Literal["auto"] | Location,
        Field(union_mode="left_to_right"),
        BeforeValidator(lambda value: False if value in (None, "none", "") else value),
    ] = "auto"

    memory_gb: PositiveFloat | None = None
    # These change no result. Those that are None are planned.
    accumulation: PositiveInt | None = None
    fsdp: bool | None = None
    remat: Remat | None = None
    member_chunk: PositiveInt | None = None
    frame_chunk: PositiveInt | None = None

    optimizer: Literal["adamw", "nadamw", "lion"] = "adamw"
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
    rollout_every: PositiveInt = 5000
    rollout_trajectories: NonNegativeInt = 4
    rollout_steps: PositiveInt = 20
    rollout_members: Annotated[int, Field(ge=2, le=MOST_MEMBERS)] = 4

    tensorboard: bool = False
    wandb: Annotated[str, Field(min_length=1)] | None = None

    def __post_init__(self) -> None:
        if self.batch % (self.accumulation or 1):
            raise ValueError(f"accumulation ({self.accumulation}) must divide batch ({self.batch})")
        if self.warmup + self.cooldown > self.epochs:
            raise ValueError(f"warmup ({self.warmup}) and cooldown ({self.cooldown}) exceed epochs ({self.epochs})")
        if self.cooldown and self.schedule == "cosine":
            raise ValueError("cooldown belongs to the inverse_sqrt schedule; the cosine has none")

    @property
    def single_steps(self) -> int:
        """How many steps come before the unrolled ones."""
        return self.steps - (max(round(self.unroll_share * self.steps), 1) if self.unroll > 1 else 0)

    def network_calls(self, step: int | None = None) -> int:
        """The measure of compute: calls for one member of one window, up to `step` or in the whole run."""
        step = self.steps if step is None else step
        calls = step + (self.unroll - 1) * max(step - self.single_steps, 0)
        return calls * self.batch * (self.members or DEFAULT_MEMBERS)


Config = TypeVar("Config", bound=TrainConfig)

#: The settings that only an ensemble can take, at the values that turn them off.
ENSEMBLE_SETTINGS: dict[str, Any] = {"spectral": 0.0, "fairness": 1.0, "noise_only": False}


def require_trainable_ensemble(config: TrainConfig) -> None:
    """Refuses what no model with a noise branch can train on."""
    objective = config.objective or "crps"
    if config.members == 1 and objective == "crps":
        raise InputError("members must be at least 2: with one, the CRPS is the absolute error and teaches no spread")
    if objective != "crps" and (config.spectral or config.fairness != 1):
        raise InputError(f"spectral and fairness change the CRPS, but the objective is {objective}")
    if config.noise_only and not config.noise_rate:
        raise InputError("noise_only with noise_rate=0 would train nothing")


def at_equal_compute(config: Config) -> Config:
    """With as many steps as take no more network calls than `config.steps` would without unrolling."""

    def calls(steps: int) -> int:
        return dataclasses.replace(config, steps=steps).network_calls()

    budget = dataclasses.replace(config, unroll=1).network_calls()
    return dataclasses.replace(config, steps=max(bisect.bisect(range(1, config.steps + 1), budget, key=calls), 1))


def matched_finetuning(retrofit: TrainConfig) -> TrainConfig:
    """Deterministic training on the same compute: as many forecasts in each step, of one member each."""
    windows = retrofit.batch * (retrofit.members or DEFAULT_MEMBERS)
    planned_anew: dict[str, Any] = dict.fromkeys(MEMORY_SETTINGS)
    return dataclasses.replace(retrofit, batch=windows, members=1, objective=None, **ENSEMBLE_SETTINGS, **planned_anew)


def as_config(config: TrainConfig | Mapping[str, Any]) -> TrainConfig:
    return config if isinstance(config, TrainConfig) else parse(TrainConfig, dict(config), "config")
