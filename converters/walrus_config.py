"""The network in upstream's `extended_config.yaml`, and its translation into our settings.

Absent keys take upstream's defaults. Inert keys are never read upstream, or only choose the first weights or save
memory, or are overwritten by the section above.
"""

# Pydantic copies each default.
# ruff: noqa: RUF012

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from jaxretro.converters.sections import Section
from jaxretro.converters.walrus_trainer import LAST_NAME, OR_EMPTY, Instantiated, TrainerRun, target
from jaxretro.core.noise import NoiseConfig

Kernels = tuple[Literal[8], Literal[4]]


class Activation(Instantiated):
    inert = "inplace"

    target: Annotated[Literal["SiLU"], LAST_NAME] = target()


class Norm(Instantiated):
    inert = "eps affine"

    target: Annotated[Literal["RMSGroupNorm"], LAST_NAME] = target()


class Convolutions(Instantiated):
    inert = "base_kernel_size1d base_kernel_size2d groups spatial_dims input_dim inner_dim output_dim norm_layer"

    activation: Activation
    base_kernel_size3d: tuple[Kernels, Kernels, Kernels]
    learned_pad: Literal[True] = True


class Encoder(Convolutions):
    inert = "kernel_scales_seq"

    target: Annotated[Literal["SpaceBagAdaptiveDVstrideEncoder"], LAST_NAME] = target()
    variable_downsample: Literal[True] = True
    variable_deterministic_ds: Literal[True] = True
    extra_dims: Literal[3] = 3


class Decoder(Convolutions):
    target: Annotated[Literal["AdaptiveDVstrideDecoder"], LAST_NAME] = target()


class Block(Instantiated):
    inert = "hidden_dim drop_path gradient_checkpointing norm_layer noise_cond_dim"

    norm_cond_dim: Literal[0] = 0


class SpaceMixing(Block):
    inert = "bias_type max_d weight_tied_axes layer_scale_init_value"

    target: Annotated[Literal["FullAttention"], LAST_NAME] = target()
    num_heads: PositiveInt = 12
    mlp_dim: Annotated[PositiveInt, Field(multiple_of=2)] | None = None


class TimeMixing(Block):
    inert = "layer_scale_init_value causal_in_time"

    target: Annotated[Literal["AxialTimeAttention"], LAST_NAME] = target()
    num_heads: PositiveInt = 12
    bias_type: Literal["rel"] = "rel"


class ChannelMixing(Instantiated):
    inert = "exp_factor hidden_dim"

    target: Annotated[Literal["Identity"], LAST_NAME] = target()


class Processor(Block):
    inert = "causal_in_time"

    target: Annotated[Literal["SpaceTimeSplitBlock"], LAST_NAME] = target()
    space_mixing: SpaceMixing
    time_mixing: TimeMixing
    channel_mixing: ChannelMixing


class Model(Instantiated):
    inert = """
        n_states groups projection_dim static_axes weight_tied_axes gradient_checkpointing_freq
        num_samples noise_field_idx
    """

    target: Annotated[Literal["IsotropicModel", "IsotropicModelWithNoise"], LAST_NAME] = target()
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


class Extras(Section):
    ape_shape: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    learnable_rope: bool = False
    rope_per_axis: bool = False


class Run(TrainerRun):
    model: Model
    finetuning_mods: Annotated[Extras, OR_EMPTY] = Extras()

    def model_post_init(self, _: Any) -> None:
        if not self.data.field_index_map_override:
            raise ValueError("data.field_index_map_override is missing; a run's extended_config.yaml has it")
        self.data.require_padding(3)
        for key, transform in self.data.transforms():
            raise ValueError(f"{key} is {transform['_target_']}, which changes what the network sees")

    def translate(self, history: int | None) -> dict[str, Any]:
        model, extras = self.model, self.finetuning_mods
        space, learned = model.processor.space_mixing, "learned_per_axis" if extras.rope_per_axis else "learned"
        return self.conventions(history) | {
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
            "causal": model.causal_in_time,
            "jitter": model.jitter_patches,
            "periodic_jitter": "axis" if model.use_periodic_fixed_jitter else "patch",
            "noise_per_frame": model.has_noise,
            "output": self.output,
            "drop_path": model.drop_path,
            "field_drop": model.input_field_drop,
            "unscored_frames": self.trainer.minimum_context,
        }
