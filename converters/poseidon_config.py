"""The config table of Poseidon's `config.json`, and of its runs in Walrus's trainer."""

import dataclasses
import logging
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from jaxretro._util.errors import listing
from jaxretro.backbones.walrus.config import Conventions
from jaxretro.converters import walrus_trainer
from jaxretro.converters.config_table import ConfigTable, Key, Values, inert, only, read_config, to_ours
from jaxretro.converters.walrus_trainer import TRAINER_RUN, instance
from jaxretro.core.binding import Binding

log = logging.getLogger(__name__)

_DROPOUTS = ("hidden_dropout_prob", "attention_probs_dropout_prob")


def _one_if_square(sides: Any) -> Any:
    return sides[0] if isinstance(sides, list) and len(sides) == 2 and sides[0] == sides[1] else sides


_SQUARE = BeforeValidator(_one_if_square)
_SKIPS = Key(list[int], ours="skips", read=lambda scot: scot["skip_connections"][: len(scot["depths"])])
# Upstream's defaults are not the released sizes.
SCOT: ConfigTable = {
    "architectures": Key(Any, None, write=["ScOT"]),
    "model_type": Key(Any, None, write="swinv2"),
    "torch_dtype": Key(Any, None, write="float32"),
    "hidden_act": only("gelu", written=True),
    "residual_model": only("convnext", written=True),
    "num_channels": Key(int, 3, "inputs"),
    "num_out_channels": Key(int, 1, "outputs"),
    "image_size": Key(Annotated[int | tuple[int, int], _SQUARE], 224, "size", write=lambda our: our.grid[0]),
    "patch_size": Key(Annotated[int, _SQUARE], 4, "patch"),
    "embed_dim": Key(int, 96, "width"),
    "depths": Key(list[int], [2, 2, 6, 2], "depths"),
    "num_heads": Key(list[int], [3, 6, 12, 24], "heads", lambda scot: scot["num_heads"][: len(scot["depths"])]),
    "skip_connections": _SKIPS,
    "window_size": Key(int, 7, "window"),
    "mlp_ratio": Key(float, 4.0, "mlp_ratio"),
    "qkv_bias": Key(bool, True, "qkv_bias"),
    "use_absolute_embeddings": Key(bool, False, "positions"),
    "use_conditioning": Key(bool, False, "conditioned"),
    "layer_norm_eps": Key(float, 1e-5, "epsilon"),
    "learn_residual": Key(bool, False, "residual", lambda scot: scot["learn_residual"] and scot["use_conditioning"]),
    "drop_path_rate": Key(float, 0.1, "drop_path"),
    **dict.fromkeys(_DROPOUTS, Key(float, 0.0)),
    "pruned_heads": Key(Annotated[dict[Any, Any], Field(max_length=0)], {}),
    # By paragraph: the loss and the first weights; what upstream derives or never reads; `transformers`' own.
    **inert("""
        p channel_slice_list_normalized_loss initializer_range

        hidden_size num_layers pretrained_window_sizes encoder_stride out_features out_indices stage_names

        dtype transformers_version _name_or_path _commit_hash return_dict output_attentions output_hidden_states
        chunk_size_feed_forward id2label label2id _attn_implementation_autoset
    """),
}
_WRAPPER: ConfigTable = {
    **SCOT,
    # The wrapper does not pass the first on, and a checkpoint replaces the weights that the second names.
    **instance("walrus.models.ScOTWrapper", "use_mask_token from_pretrained gradient_checkpointing_freq n_states"),
    "num_channels": Key(int, 11, "inputs"),
    "skip_connections": dataclasses.replace(_SKIPS, default=[1, 1, 1]),
}


def scot_settings(values: Values, path: Path | str = "config.json") -> Values:
    # `transformers` writes keys of its own that vary with its version, and ScOT reads none but those that we know.
    if unknown := sorted(values.keys() - SCOT.keys()):
        log.warning("%s has keys that ScOT does not read, and nor does jaxretro: %s", path, listing(unknown, 99))
    scot = read_config(SCOT, values, path)
    _warn_of_dropout(scot, path)
    return to_ours(SCOT, scot)


def wrapped_settings(values: Values, path: Path) -> tuple[Values, Binding]:
    """The binding has no channels yet: those are the data's."""
    run = read_config({"model": _WRAPPER, **TRAINER_RUN}, values, path, _checked)
    walrus_trainer.check_trainer(run["trainer"], path, is_random=False)
    _warn_of_dropout(run["model"], path)
    # The wrapper gives ScOT the last frame, at a lead time of 0.05. Earlier frames serve only a sample's own scales.
    trainer = walrus_trainer.trainer_settings(
        run, history=1 if "Global" in run["trainer"]["revin"]["_target_"] else None
    )
    conventions = {each.name: trainer[each.name] for each in dataclasses.fields(Conventions) if each.name in trainer}
    settings = to_ours(_WRAPPER, run["model"]) | {
        "trainer": conventions,
        "output": trainer["output"],
        "lead_time": 0.05,
    }
    binding, size = Binding(time_stride=trainer["time_stride"]), run["model"]["image_size"]
    if list(walrus_trainer.sample_transforms(run["data"])):
        binding = dataclasses.replace(
            binding, grid=(size, size) if isinstance(size, int) else size, resampling="linear"
        )
    return settings, binding


def _warn_of_dropout(scot: Values, path: Path | str) -> None:
    for key in _DROPOUTS:
        if scot[key]:
            log.warning("%s has %s, which changes no forecast, and which training here does not apply", path, key)


def _checked(run: Values) -> Values:
    walrus_trainer.require_padding(run["data"], 2)
    loader, size = run["data"]["module_parameters"], run["model"]["image_size"]
    transforms_fields = loader["global_field_transforms"] or any(
        each["field_transforms"] for each in loader["well_dataset_info"].values()
    )
    wanted = {"target_size": size if isinstance(size, int) else list(size), "interpolation_mode": "bilinear"}
    for key, transform in walrus_trainer.sample_transforms(run["data"]):
        given = {name: _one_if_square(value) for name, value in transform.items() if value and name != "_target_"}
        if transforms_fields or not str(transform["_target_"]).endswith(".Resize") or given != wanted:
            raise ValueError(
                f"{key} is {transform['_target_']}, which changes what this Poseidon sees. Only a bilinear Resize "
                "to model.image_size converts, and not with field transforms"
            )
    return run
