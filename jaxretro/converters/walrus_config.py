"""What we read from upstream's `extended_config.yaml`, and its translation into our settings.

Absent keys take upstream's defaults. A `_target_` is only compared with the names of the classes that we port.
"""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from jaxretro.binding import Transform
from jaxretro.noise import NoiseConfig

_LAST_NAME = BeforeValidator(lambda path: path.rpartition(".")[2] if isinstance(path, str) else path)
_OR_EMPTY = BeforeValidator(lambda section: section or {})
Transforms = Annotated[dict[str, Annotated[Transform, _LAST_NAME]], _OR_EMPTY]
Kernels = tuple[Literal[8], Literal[4]]


def _target() -> Any:
    return Field(alias="_target_")


class Activation(BaseModel):
    target: Annotated[Literal["SiLU"], _LAST_NAME] = _target()


class Norm(BaseModel):
    target: Annotated[Literal["RMSGroupNorm"], _LAST_NAME] = _target()


class Convolutions(BaseModel):
    activation: Activation
    base_kernel_size3d: tuple[Kernels, Kernels, Kernels]
    learned_pad: Literal[True] = True


class Encoder(Convolutions):
    target: Annotated[Literal["SpaceBagAdaptiveDVstrideEncoder"], _LAST_NAME] = _target()
    variable_downsample: Literal[True] = True
    variable_deterministic_ds: Literal[True] = True
    extra_dims: Literal[3] = 3


class Decoder(Convolutions):
    target: Annotated[Literal["AdaptiveDVstrideDecoder"], _LAST_NAME] = _target()


class SpaceMixing(BaseModel):
    target: Annotated[Literal["FullAttention"], _LAST_NAME] = _target()
    num_heads: PositiveInt = 12
    mlp_dim: Annotated[PositiveInt, Field(multiple_of=2)] | None = None


class TimeMixing(BaseModel):
    target: Annotated[Literal["AxialTimeAttention"], _LAST_NAME] = _target()
    num_heads: PositiveInt = 12
    bias_type: Literal["rel"] = "rel"


class ChannelMixing(BaseModel):
    target: Annotated[Literal["Identity"], _LAST_NAME] = _target()


class Processor(BaseModel):
    target: Annotated[Literal["SpaceTimeSplitBlock"], _LAST_NAME] = _target()
    space_mixing: SpaceMixing
    time_mixing: TimeMixing
    channel_mixing: ChannelMixing
    norm_cond_dim: Literal[0] = 0


class Model(BaseModel):
    target: Annotated[Literal["IsotropicModel", "IsotropicModelWithNoise"], _LAST_NAME] = _target()
    encoder: Encoder
    decoder: Decoder
    processor: Processor
    norm_layer: Norm | None = None
    encoder_norm_layer: Norm | None = None
    processor_norm_layer: Norm | None = None
    decoder_norm_layer: Norm | None = None
    hidden_dim: PositiveInt = 768
    intermediate_dim: PositiveInt = 192
    processor_blocks: Annotated[PositiveInt, Field(le=1024)] = 8
    drop_path: float = 0.2
    input_field_drop: float = 0.1
    max_d: Literal[3] = 3
    jitter_patches: bool = True
    use_periodic_fixed_jitter: bool = False
    causal_in_time: bool = False
    include_d: list[int] = [2, 3]
    override_dimensionality: Literal[0, 3, None] = 0
    dim_key_override: int | None = None

    noise_type: str = "channel"
    noise_mode: str = "global"
    noise_dim: PositiveInt = 64
    mlp_layers: NonNegativeInt = 0
    noise_layernorm: bool = True
    noise_blocks: list[NonNegativeInt] = []

    def model_post_init(self, _: Any) -> None:
        form = (self.noise_type, self.noise_mode, self.mlp_layers > 0, self.noise_layernorm)
        if self.has_noise and form != ("latent", "global", True, True):
            raise ValueError(
                "only the paper's noise converts: noise_type latent, noise_mode global, mlp_layers 2, noise_layernorm"
            )

    @property
    def has_noise(self) -> bool:
        return self.target == "IsotropicModelWithNoise"

    def noise(self) -> NoiseConfig | None:
        blocks, all_blocks = tuple(sorted(set(self.noise_blocks))), tuple(range(self.processor_blocks))
        names: dict[tuple[int, ...], Any] = {all_blocks[::2]: "half", all_blocks: "all", (): "all"}
        return NoiseConfig(features=self.noise_dim, blocks=names.get(blocks, blocks)) if self.has_noise else None


class Normalisation(BaseModel):
    target: Annotated[
        Literal[
            "SamplewiseRevNormalization",
            "RMSSamplewiseRevNormalization",
            "GlobalRevNormalization",
            "RMSGlobalRevNormalization",
        ],
        _LAST_NAME,
    ] = _target()


class Trainer(BaseModel):
    revin: Normalisation
    prediction_type: Literal["delta", "full"]
    epsilon: PositiveFloat = 1e-5
    minimum_context: NonNegativeInt = 1
    masked_loss_for_objects: bool = True


class Dataset(BaseModel):
    field_transforms: Transforms = {}
    step_downsample_factor: PositiveFloat = 1


class Loader(BaseModel):
    n_steps_input: Annotated[PositiveInt, Field(le=1024)]
    min_dt_stride: PositiveInt = 1
    tie_fields: Literal[True] = True
    global_field_transforms: Transforms = {}
    well_dataset_info: Annotated[dict[str, Annotated[Dataset, _OR_EMPTY]], _OR_EMPTY] = {}


class Data(BaseModel):
    field_index_map_override: Annotated[dict[str, NonNegativeInt], Field(min_length=1)]
    module_parameters: Loader


class Extras(BaseModel, extra="forbid"):
    ape_shape: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    learnable_rope: bool = False
    rope_per_axis: bool = False


class Run(BaseModel):
    model: Model
    trainer: Trainer
    data: Data
    finetuning_mods: Annotated[Extras, _OR_EMPTY] = Extras()

    def translate(self, history: int | None) -> dict[str, Any]:
        model, trainer, loader, extras = self.model, self.trainer, self.data.module_parameters, self.finetuning_mods
        space, learned = model.processor.space_mixing, "learned_per_axis" if extras.rope_per_axis else "learned"

        def dataset(name: str, info: Dataset) -> dict[str, Any]:
            frames = max(1, int(loader.n_steps_input * info.step_downsample_factor))
            own = frames if history is None and frames != loader.n_steps_input else None
            return {"name": name, "transforms": info.field_transforms, "history": own}

        return {
            "fields": self.data.field_index_map_override,
            "width": model.hidden_dim,
            "blocks": model.processor_blocks,
            "heads": space.num_heads,
            "time_heads": model.processor.time_mixing.num_heads,
            "hidden": space.mlp_dim and space.mlp_dim // 2,
            "inner": model.intermediate_dim,
            "dimensions": [3] if model.override_dimensionality else sorted(set(model.include_d)),
            "forced_dimension": model.dim_key_override or model.override_dimensionality or None,
            "rotary": learned if extras.learnable_rope else "fixed",
            "positions": extras.ape_shape,
            "history": loader.n_steps_input if history is None else history,
            "causal": model.causal_in_time,
            "jitter": model.jitter_patches,
            "periodic_jitter": "axis" if model.use_periodic_fixed_jitter else "patch",
            "noise_per_frame": model.has_noise,
            "normalisation": "dataset" if "Global" in trainer.revin.target else "sample",
            "epsilon": trainer.epsilon,
            "output": "increment" if trainer.prediction_type == "delta" else "state",
            "masked": trainer.masked_loss_for_objects,
            "transforms": loader.global_field_transforms,
            "datasets": [dataset(*entry) for entry in loader.well_dataset_info.items()],
            "drop_path": model.drop_path,
            "field_drop": model.input_field_drop,
            "unscored_frames": trainer.minimum_context,
        }
