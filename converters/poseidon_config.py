"""Poseidon's `config.json`, or the config of its run in Walrus's trainer, and their translation into our settings."""

# Pydantic copies each default.
# ruff: noqa: RUF012

import logging
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from jaxretro.converters.sections import Section
from jaxretro.converters.walrus_trainer import LAST_NAME, Instantiated, TrainerRun, target
from jaxretro.core.binding import Binding

log = logging.getLogger(__name__)

#: Upstream's key for each of our settings that it has.
RENAMED = {
    "inputs": "num_channels",
    "outputs": "num_out_channels",
    "size": "image_size",
    "patch": "patch_size",
    "width": "embed_dim",
    "depths": "depths",
    "heads": "num_heads",
    "skips": "skip_connections",
    "window": "window_size",
    "mlp_ratio": "mlp_ratio",
    "qkv_bias": "qkv_bias",
    "positions": "use_absolute_embeddings",
    "conditioned": "use_conditioning",
    "epsilon": "layer_norm_eps",
    "residual": "learn_residual",
    "drop_path": "drop_path_rate",
}


def _one_if_square(sides: Any) -> Any:
    return sides[0] if isinstance(sides, list) and len(sides) == 2 and sides[0] == sides[1] else sides


class Scot(Section):
    """Absent keys take upstream's defaults, which are not the released sizes."""

    # By paragraph: the loss and the first weights; what upstream derives or never reads; `transformers`' own.
    inert = """
        p channel_slice_list_normalized_loss initializer_range

        hidden_size num_layers pretrained_window_sizes encoder_stride out_features out_indices stage_names

        architectures model_type torch_dtype dtype transformers_version _name_or_path _commit_hash return_dict
        output_attentions output_hidden_states chunk_size_feed_forward id2label label2id _attn_implementation_autoset
    """

    image_size: Annotated[int | tuple[int, int], BeforeValidator(_one_if_square)] = 224
    patch_size: Annotated[int, BeforeValidator(_one_if_square)] = 4
    num_channels: int = 3
    num_out_channels: int = 1
    embed_dim: int = 96
    depths: list[int] = [2, 2, 6, 2]
    num_heads: list[int] = [3, 6, 12, 24]
    skip_connections: list[int]
    window_size: int = 7
    mlp_ratio: float = 4.0
    qkv_bias: bool = True
    drop_path_rate: float = 0.1
    hidden_act: Literal["gelu"] = "gelu"
    use_absolute_embeddings: bool = False
    layer_norm_eps: float = 1e-5
    residual_model: Literal["convnext"] = "convnext"
    use_conditioning: bool = False
    learn_residual: bool = False
    hidden_dropout_prob: float = 0.0
    attention_probs_dropout_prob: float = 0.0
    pruned_heads: Annotated[dict[Any, Any], Field(max_length=0)] = {}

    def warn_of_dropout(self, path: Path) -> None:
        for key in ("hidden_dropout_prob", "attention_probs_dropout_prob"):
            if getattr(self, key):
                log.warning("%s has %s, which changes no forecast, and which training here does not apply", path, key)

    def translate(self) -> dict[str, Any]:
        values = {own: getattr(self, key) for own, key in RENAMED.items()}
        per_level = {key: values[key][: len(self.depths)] for key in ("heads", "skips")}
        return values | per_level | {"residual": self.learn_residual and self.use_conditioning}


class Wrapper(Scot, Instantiated):
    # The wrapper does not pass the first on, and a checkpoint replaces the weights that the second names.
    inert = "use_mask_token from_pretrained gradient_checkpointing_freq n_states"

    target: Annotated[Literal["ScOTWrapper"], LAST_NAME] = target()
    num_channels: int = 11
    skip_connections: list[int] = [1, 1, 1]


class WrappedRun(TrainerRun):
    """The wrapper gives ScOT the last frame, at a lead time of 0.05."""

    model: Wrapper

    def model_post_init(self, _: Any) -> None:
        self.data.require_padding(2)
        loader = self.data.module_parameters
        transforms_fields = loader.global_field_transforms or any(
            each.field_transforms for each in loader.well_dataset_info.values()
        )
        for key, transform in self.data.transforms():
            if transforms_fields or not self._resizes_to_the_image(transform):
                raise ValueError(
                    f"{key} is {transform['_target_']}, which changes what this Poseidon sees. Only a bilinear Resize "
                    "to model.image_size converts, and not with field transforms"
                )

    def translate(self) -> dict[str, Any]:
        # Earlier frames serve only a sample's own scales.
        history = 1 if "Global" in self.trainer.revin.target else None
        return self.model.translate() | {"trainer": self.conventions(history), "output": self.output, "lead_time": 0.05}

    def binding(self) -> Binding:
        """With no channels yet: those are the data's."""
        stride = self.data.module_parameters.min_dt_stride
        if not list(self.data.transforms()):
            return Binding(time_stride=stride)
        size = self.model.image_size
        return Binding(time_stride=stride, grid=(size, size) if isinstance(size, int) else size, resampling="linear")

    def _resizes_to_the_image(self, transform: dict[str, Any]) -> bool:
        given = {key: _one_if_square(value) for key, value in transform.items() if value and key != "_target_"}
        size = self.model.image_size
        wanted = {"target_size": size if isinstance(size, int) else list(size), "interpolation_mode": "bilinear"}
        return str(transform["_target_"]).endswith(".Resize") and given == wanted
