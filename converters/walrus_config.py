"""The config table of the network in upstream's `extended_config.yaml`.

Inert keys are never read upstream, or only choose the first weights or save memory, or are overwritten by the section
above.
"""

from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from jaxretro.backbones.walrus import WalrusConfig
from jaxretro.backbones.walrus.geometry import KERNELS
from jaxretro.converters import config_table, walrus_trainer
from jaxretro.converters.config_table import ABSENT, ConfigTable, Key, Values, inert, only
from jaxretro.converters.walrus_trainer import TRAINER_RUN, classes, instance
from jaxretro.core.noise import NoiseConfig

_PLAIN, _NOISY = "IsotropicModel", "IsotropicModelWithNoise"
_Kernels = tuple[Literal[8], Literal[4]]
_Grid = tuple[PositiveInt, PositiveInt, PositiveInt]


def _convolutions(path: str) -> ConfigTable:
    unread = "base_kernel_size1d base_kernel_size2d groups spatial_dims input_dim inner_dim output_dim norm_layer"
    return {
        **instance(f"walrus.models.{path}", unread),
        "base_kernel_size3d": Key(tuple[_Kernels, _Kernels, _Kernels], write=lambda _: [[*KERNELS] for _ in range(3)]),
        "activation": instance("torch.nn.SiLU", "inplace"),
        "learned_pad": only(True),
    }


def _block(path: str, inert_keys: str) -> ConfigTable:
    shared = "hidden_dim drop_path gradient_checkpointing norm_layer noise_cond_dim"
    return {**instance(f"walrus.models.{path}", f"{shared} {inert_keys}"), "norm_cond_dim": only(0)}


def _is_only_3d(our: Any) -> bool:
    return our.dimensions == (3,) and our.forced_dimension == 3


def _read_dimensions(model: Values) -> list[int]:
    return [3] if model["override_dimensionality"] else sorted(set(model["include_d"]))


def _read_rotary(extras: Values) -> str:
    learned = "learned_per_axis" if extras["rope_per_axis"] else "learned"
    return learned if extras["learnable_rope"] else "fixed"


def _read_noise_blocks(model: Values) -> str | tuple[int, ...]:
    blocks, all_blocks = tuple(sorted(set(model["noise_blocks"]))), tuple(range(model["processor_blocks"]))
    return {all_blocks[::2]: "half", all_blocks: "all", (): "all"}.get(blocks, blocks)


_NORM = instance("walrus.models.shared_utils.normalization.RMSGroupNorm", "eps affine")
_OptionalNorm = config_table.schema(_NORM) | None
_PROCESSOR: ConfigTable = {
    **_block("spatiotemporal_blocks.space_time_split.SpaceTimeSplitBlock", "causal_in_time"),
    "space_mixing": {
        **_block(
            "spatial_blocks.full_attention.FullAttention", "bias_type max_d weight_tied_axes layer_scale_init_value"
        ),
        "num_heads": Key(PositiveInt, 12, "heads"),
        "mlp_dim": Key(
            Annotated[PositiveInt, Field(multiple_of=2)] | None,
            default=None,
            ours="hidden",
            read=lambda space: space["mlp_dim"] and space["mlp_dim"] // 2,
            write=lambda our: our.hidden and 2 * our.hidden,
        ),
    },
    "time_mixing": {
        **_block("temporal_blocks.axial_time_attention.AxialTimeAttention", "layer_scale_init_value causal_in_time"),
        "num_heads": Key(PositiveInt, 12, "time_heads", write=lambda our: our.time_heads or our.heads),
        "bias_type": only("rel", written=True),
    },
    "channel_mixing": instance("torch.nn.Identity", "exp_factor hidden_dim"),
}
_MODEL: ConfigTable = {
    **instance(
        _PLAIN, "n_states projection_dim static_axes weight_tied_axes gradient_checkpointing_freq", partial=False
    ),
    "_target_": Key(classes(_PLAIN, _NOISY), write=lambda our: f"walrus.models.{_NOISY if our.noise else _PLAIN}"),
    "encoder": {
        **_convolutions("encoders.vstride_encoder.SpaceBagAdaptiveDVstrideEncoder"),
        "kernel_scales_seq": Key(Any, None, write=[]),  # required, but used only where strides are chosen at random
        "variable_downsample": only(True),
        "variable_deterministic_ds": only(True),
        "extra_dims": only(3),
    },
    "decoder": _convolutions("decoders.vstride_decoder.AdaptiveDVstrideDecoder"),
    "processor": _PROCESSOR,
    "norm_layer": Key(_OptionalNorm, None, write=lambda our: config_table.to_theirs(_NORM, our)),
    **{f"{part}_norm_layer": Key(_OptionalNorm, None) for part in ("encoder", "processor", "decoder")},
    "groups": Key(Any, None, write=1),  # it changes no output, but must divide the widths
    "hidden_dim": Key(PositiveInt, 768, "width"),
    "intermediate_dim": Key(PositiveInt, 192, "inner"),
    "processor_blocks": Key(Annotated[PositiveInt, Field(le=1024)], 8, "blocks"),
    "max_d": only(3),
    "include_d": Key(list[int], [2, 3], "dimensions", _read_dimensions),
    "override_dimensionality": Key(Literal[0, 3, None], 0, write=lambda our: 3 if _is_only_3d(our) else 0),
    "dim_key_override": Key(
        int | None,
        default=None,
        ours="forced_dimension",
        read=lambda model: model["dim_key_override"] or model["override_dimensionality"] or None,
        write=lambda our: None if _is_only_3d(our) else our.forced_dimension,
    ),
    "causal_in_time": Key(bool, False, "causal"),
    "jitter_patches": Key(bool, True, "jitter"),
    "use_periodic_fixed_jitter": Key(bool, False, "periodic_jitter", choices={True: "axis", False: "patch"}),
    "drop_path": Key(float, 0.2, "drop_path"),
    "input_field_drop": Key(float, 0.1, "field_drop"),
}
_NOISE: ConfigTable = {
    "noise_type": Key(str, "channel", write="latent"),
    "noise_mode": Key(str, "global", write="global"),
    "noise_dim": Key(PositiveInt, 64, "noise.features"),
    "mlp_layers": Key(NonNegativeInt, 0, write=2),
    "noise_layernorm": Key(bool, True, write=True),
    "noise_blocks": Key(
        list[NonNegativeInt], [], "noise.blocks", _read_noise_blocks, lambda our: our.noise.chosen(our.blocks)
    ),
    **inert("num_samples noise_field_idx"),
}
_EXTRAS: ConfigTable = {
    "ape_shape": Key(_Grid | None, None, "positions", write=lambda our: our.positions or ABSENT),
    "learnable_rope": Key(bool, False, "rotary", _read_rotary, lambda our: ABSENT if our.rotary == "fixed" else True),
    "rope_per_axis": Key(bool, False, write=lambda our: ABSENT if our.rotary == "fixed" else our.rotary != "learned"),
}
_NETWORK: ConfigTable = {"model": {**_MODEL, **_NOISE}, "finetuning_mods": _EXTRAS}


def read_run(values: Values, path: Path) -> Values:
    extras = values.get("finetuning_mods") or {}
    return config_table.read_config({**_NETWORK, **TRAINER_RUN}, values | {"finetuning_mods": extras}, path, _checked)


def walrus_settings(run: Values, history: int | None) -> tuple[Values, NoiseConfig | None]:
    """Those of a `WalrusConfig`, with `time_stride`."""
    settings = walrus_trainer.trainer_settings(run, history) | config_table.to_ours(_NETWORK, run)
    noise, has_noise = settings.pop("noise"), run["model"]["_target_"] == _NOISY
    return settings | {"noise_per_frame": has_noise}, NoiseConfig(**noise) if has_noise else None


def write_run(config: WalrusConfig, noise: NoiseConfig | None, time_stride: int) -> Values:
    table = {**_NETWORK, **TRAINER_RUN} if noise else {**_NETWORK, "model": _MODEL, **TRAINER_RUN}
    return config_table.to_theirs(table, SimpleNamespace(**vars(config), noise=noise, time_stride=time_stride))


def _checked(run: Values) -> Values:
    model, data = run["model"], run["data"]
    form = (model["noise_type"], model["noise_mode"], model["mlp_layers"] > 0, model["noise_layernorm"])
    if model["_target_"] == _NOISY and form != ("latent", "global", True, True):
        raise ValueError(
            "only the paper's noise converts: noise_type latent, noise_mode global, mlp_layers 2, noise_layernorm"
        )
    if not data["field_index_map_override"]:
        raise ValueError("data.field_index_map_override is missing; a run's extended_config.yaml has it")
    walrus_trainer.require_padding(data, 3)
    for key, transform in walrus_trainer.sample_transforms(data):
        raise ValueError(f"{key} is {transform['_target_']}, which changes what the network sees")
    return run
