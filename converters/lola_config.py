"""What we read from upstream's `config.yaml`, and its translation into our settings.

Absent keys take upstream's defaults. In the sections that shape a forecast, an unknown key or an option that we do not
implement is refused.
"""

# Pydantic copies each default.
# ruff: noqa: RUF012

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from jaxretro._util.errors import InputError
from jaxretro.backbones.lola.config import Saturation
from jaxretro.converters.sections import Section
from jaxretro.core.noise import NoiseConfig

Depth = Annotated[NonNegativeInt, Field(le=1024)]

LOGGED_SCALARS = ("rayleigh", "prandtl", "rho0")
# For runs older than `dataset.param_names`.
_SCALARS_BY_DATASET = {
    "rayleigh_benard": ["rayleigh", "prandtl"],
    "shear_flow": ["reynolds", "schmidt"],
    "euler_all": ["gamma"],
    "euler_open": ["gamma"],
    "euler_periodic": ["gamma"],
}


class Statistics(Section):
    mean: list[float]
    std: list[float]


class Dataset(Section):
    # These choose files and label plots. Not even `periodic` reaches a network.
    inert = "physics include_filters exclude_filters dimensions periodic"

    name: str = ""
    fields: list[str]
    stats: Statistics
    transform: dict[NonNegativeInt, Literal["identity", "log", "log1p", "log_eps", "arcsinh"]] = {}
    augment: list[Literal["log_scalars", "random_axis_flip", "random_axis_permute", "random_axis_roll"]] = []
    param_names: list[str] | None = None

    def model_post_init(self, _: Any) -> None:
        channels = len(self.fields)
        if not channels == len(self.stats.mean) == len(self.stats.std) > max(self.transform, default=0):
            raise ValueError(f"dataset.stats and dataset.transform do not fit the {channels} dataset.fields")

    def channels(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "transform": self.transform.get(index, "identity"), "mean": mean, "std": std}
            for index, (name, mean, std) in enumerate(zip(self.fields, self.stats.mean, self.stats.std, strict=True))
        ]

    def label(self, features: int, axes: int) -> dict[str, Any] | None:
        if features == 0:
            return None
        count = features - 2 * axes
        names = self.param_names[: -2 * axes] if self.param_names else _SCALARS_BY_DATASET.get(self.name, [])
        return {
            "scalars": names if len(names) == count else count,
            "logged": LOGGED_SCALARS if "log_scalars" in self.augment else (),
        }


class Network(Section):
    inert = "name checkpointing"

    dropout: float | None = None


class Autoencoder(Network):
    inert = "latent_noise identity_init loss"  # they act in its own training only

    arch: Literal["dcae", None] = None
    pix_channels: PositiveInt | None = None
    lat_channels: PositiveInt
    spatial: PositiveInt = 2
    hid_channels: Annotated[list[PositiveInt], Field(max_length=16)] = [64, 128, 256]
    hid_blocks: list[Depth] = [3, 3, 3]
    attention_heads: dict[int, PositiveInt | None] = {}
    ffn_factor: PositiveInt = 1
    saturation: Saturation = "softclip2"
    periodic: bool = False
    kernel_size: Literal[3] = 3
    stride: Literal[2] = 2
    patch_size: Literal[1] = 1
    pixel_shuffle: Literal[True] = True
    norm: Literal["layer"] = "layer"
    encoder_only: Annotated[dict[str, Any], Field(max_length=0)] = {}
    decoder_only: Annotated[dict[str, Any], Field(max_length=0)] = {}

    def translate(self) -> dict[str, Any]:
        return {
            "latent_channels": self.lat_channels,
            "widths": self.hid_channels,
            "blocks": self.hid_blocks,
            "heads": [self.attention_heads.get(level) or 0 for level in range(len(self.hid_channels))],
            **self.model_dump(include={"ffn_factor", "saturation", "periodic"}),
        }


class Surrogate(Network):
    arch: Literal["vit", "dit", "vit_with_noise", None] = None
    channels: PositiveInt
    spatial: Annotated[int, Field(ge=2, le=4)] = 2
    label_features: NonNegativeInt = 0
    emb_features: PositiveInt = 256
    hid_channels: PositiveInt = 1024
    hid_blocks: Depth = 3
    ffn_factor: PositiveInt = 4
    attention_heads: PositiveInt = 1
    qk_norm: bool = True
    rope: bool = True
    patch_size: PositiveInt | list[PositiveInt] = 1
    unpatch_size: None = None
    window_size: None = None
    noise_emb_features: NonNegativeInt = 0
    noise_layers: Literal["all", "half"] = "all"

    def model_post_init(self, _: Any) -> None:
        if (self.arch == "vit_with_noise") != (self.noise_emb_features > 0 and self.label_features > 0):
            raise ValueError(
                "surrogate.arch must be vit_with_noise if and only if noise_emb_features and label_features are set"
            )

    def noise(self) -> NoiseConfig | None:
        blocks = self.noise_layers if self.label_features else "all"
        return NoiseConfig(features=self.noise_emb_features, blocks=blocks) if self.noise_emb_features else None

    def translate(self) -> dict[str, Any]:
        return {
            "patch": [self.patch_size] * self.spatial if isinstance(self.patch_size, int) else self.patch_size,
            "width": self.hid_channels,
            "blocks": self.hid_blocks,
            "heads": self.attention_heads,
            "embedding": self.emb_features,
            "dropout": self.dropout or 0.0,
            **self.model_dump(include={"ffn_factor", "qk_norm", "rope"}),
        }


class Schedule(Section):
    name: Literal["log_logit", "log_linear"]
    sigma_min: float
    sigma_max: float
    scale: float = 1.0
    shift: float = 0.0


class Denoiser(Surrogate):
    inert = "loss precondition"  # the first acts in training only, and upstream ignores the second

    arch: Literal["vit", "dit", None] = None
    noise_emb_features: Literal[0] = 0
    masked: Literal[True]
    schedule: Schedule


class Masks(Section):
    lmbda: float = 1.0
    rho: float = 0.66
    atleast: int = 1


class Windows(Section):
    length: PositiveInt
    stride: PositiveInt
    context: Masks = Masks()


class Sampling(Section):
    algorithm: Literal["ab"] = "ab"
    steps: PositiveInt = 16
    order: PositiveInt = 3


class Rollouts(Section):
    """How a run of the paper's code forecasts for its own scores."""

    inert = "enabled interval num_val_indices num_test_indices start samples ensemble_sizes_to_save record seed"

    context: PositiveInt = 1
    overlap: PositiveInt = 1
    sampling: Any = None  # only a denoiser reads it


class SampledRollouts(Rollouts):
    sampling: Sampling = Sampling()


class AutoencoderRun(BaseModel):
    ae: Autoencoder
    name: str | None = None
    dataset: Dataset | None = None


class EmulatorRun(BaseModel):
    surrogate: Surrogate
    dataset: Dataset
    trajectory: Windows
    ae_run: str | None = None
    val_eval: Rollouts = Rollouts()

    def translate(self, autoencoder: Autoencoder | None, context: int | None = None) -> dict[str, Any]:
        masks, rollouts = self.trajectory.context, self.val_eval
        if context is None and rollouts.context != rollouts.overlap:
            raise InputError(
                f"the run's val_eval.context is {rollouts.context} and its val_eval.overlap {rollouts.overlap}, "
                "but here one number serves as both; choose it with --context or context="
            )
        return {
            "transformer": self.surrogate.translate(),
            "autoencoder": autoencoder and autoencoder.translate(),
            "label": self.dataset.label(self.surrogate.label_features, self.surrogate.spatial - 1),
            "mask": {"rate": masks.lmbda, "forward": masks.rho, "least": masks.atleast},
            "window": self.trajectory.length,
            "context": rollouts.context,
        }


class DiffusionRun(EmulatorRun):
    surrogate: Denoiser = Field(alias="denoiser")
    val_eval: SampledRollouts = SampledRollouts()
    sampling: Sampling | None = None

    def translate(self, autoencoder: Autoencoder | None, context: int | None = None) -> dict[str, Any]:
        schedule = self.surrogate.schedule
        diffusion = {"schedule": schedule.name, **schedule.model_dump(exclude={"name"})}
        diffusion |= (self.sampling or self.val_eval.sampling).model_dump(exclude={"algorithm"})
        return super().translate(autoencoder, context) | {"diffusion": diffusion}
