"""The config tables of Lola's `config.yaml`, for an emulator's run and for an autoencoder's."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from jaxretro._util.errors import InputError
from jaxretro.backbones.lola.config import LabelConfig, Saturation
from jaxretro.converters import config_table
from jaxretro.converters.config_table import ABSENT, ConfigTable, Key, OptionalSection, Values, inert, only

LOGGED_SCALARS = ("rayleigh", "prandtl", "rho0")
# For runs older than `dataset.param_names`.
_SCALARS_BY_DATASET = {
    "rayleigh_benard": ["rayleigh", "prandtl"],
    "shear_flow": ["reynolds", "schmidt"],
    **{f"euler_{ends}": ["gamma"] for ends in ("all", "open", "periodic")},
}
_Depth = Annotated[NonNegativeInt, Field(le=1024)]
_Transform = Literal["identity", "log", "log1p", "log_eps", "arcsinh"]
_Augmentation = Literal["log_scalars", "random_axis_flip", "random_axis_permute", "random_axis_roll"]


def _read_channels(dataset: Values) -> list[Values]:
    fields = zip(dataset["fields"], dataset["stats"]["mean"], dataset["stats"]["std"], strict=True)
    return [
        {"name": name, "transform": dataset["transform"].get(index, "identity"), "mean": mean, "std": std}
        for index, (name, mean, std) in enumerate(fields)
    ]


def _write_transforms(our: Any) -> dict[int, str]:
    names = enumerate(channel.transform for channel in our.binding.channels)
    return {index: "arcsinh" if name == "asinh" else name for index, name in names if name != "identity"}


def _read_heads(ae: Values) -> list[int]:
    return [ae["attention_heads"].get(level) or 0 for level in range(len(ae["hid_channels"]))]


def _write_heads(our: Any) -> dict[int, int]:
    return {level: heads for level, heads in enumerate(our.autoencoder.heads) if heads}


def _read_patch(network: Values) -> list[int]:
    patch = network["patch_size"]
    return [patch] * network["spatial"] if isinstance(patch, int) else patch


def _write_channels(our: Any) -> int:
    return our.autoencoder.latent_channels if our.autoencoder else len(our.binding.channels)


def _write_name(our: Any) -> str:
    return f"dcae_f{our.autoencoder.reduction}c{our.autoencoder.latent_channels}"


def _read_label(dataset: Values, network: Values) -> Values | None:
    if network["label_features"] == 0:
        return None
    codes = 2 * (network["spatial"] - 1)
    count, names = network["label_features"] - codes, dataset["param_names"]
    names = names[:-codes] if names else _SCALARS_BY_DATASET.get(dataset["name"], [])
    logged = LOGGED_SCALARS if "log_scalars" in dataset["augment"] else ()
    return {"scalars": names if len(names) == count else count, "logged": logged}


def _write_scalars(our: Any) -> list[str]:
    if our.label is None or not isinstance(our.label.scalars, tuple):
        return ABSENT
    return [*our.label.scalars, *(f"bc{axis}{end}" for axis in range(our.space_axes) for end in range(2))]


def logged_scalars(label: LabelConfig) -> tuple[set[str], set[str]]:
    """Those of its scalars whose logarithms we take, and those whose logarithms upstream's `log_scalars` would."""
    ours, theirs = set(label.logged), set(LOGGED_SCALARS)
    present = {name.lower() for name in label.scalars} if isinstance(label.scalars, tuple) else ours | theirs
    return ours & present, theirs & present


DATASET: ConfigTable = {
    # A checkpoint does not know its dataset. OmegaConf asks for a value marked ??? when it is first needed.
    "name": Key(str, "", write="unknown"),
    "physics": Key(Any, None, write="???"),
    "include_filters": Key(Any, None, write=lambda _: []),
    "dimensions": Key(Any, None, write=lambda our: list("xyz"[: our.space_axes])),
    "fields": Key(list[str], ours="binding.channels", read=_read_channels, write=lambda our: our.binding.names),
    "transform": Key(dict[NonNegativeInt, _Transform], {}, write=_write_transforms),
    "stats": {
        "mean": Key(list[float], write=lambda our: [channel.mean for channel in our.binding.channels]),
        "std": Key(list[float], write=lambda our: [channel.std for channel in our.binding.channels]),
    },
    "augment": Key(
        list[_Augmentation], [], write=lambda our: ["log_scalars"] if our.label and logged_scalars(our.label)[0] else []
    ),
    "param_names": Key(list[str] | None, None, write=_write_scalars),
    **inert("exclude_filters periodic"),  # not even `periodic` reaches a network
}
AUTOENCODER_RUN: ConfigTable = {
    "name": Key(str | None, None, write=_write_name),
    "ae": {
        "name": Key(Any, None, write=_write_name),
        "arch": Key(Literal["dcae", None], None, write="dcae"),
        "pix_channels": Key(PositiveInt | None, None, write=lambda our: len(our.binding.channels)),
        "lat_channels": Key(PositiveInt, ours="autoencoder.latent_channels"),
        "spatial": Key(PositiveInt, 2, write=lambda our: our.space_axes),
        "hid_channels": Key(Annotated[list[PositiveInt], Field(max_length=16)], [64, 128, 256], "autoencoder.widths"),
        "hid_blocks": Key(list[_Depth], [3, 3, 3], "autoencoder.blocks"),
        "attention_heads": Key(dict[int, PositiveInt | None], {}, "autoencoder.heads", _read_heads, _write_heads),
        "ffn_factor": Key(PositiveInt, 1, "autoencoder.ffn_factor"),
        "saturation": Key(Saturation, "softclip2", "autoencoder.saturation"),
        "periodic": Key(bool, False, "autoencoder.periodic"),
        "kernel_size": only(3),
        "stride": only(2),
        "patch_size": only(1),
        "pixel_shuffle": only(True, written=True),
        "norm": only("layer", written=True),
        **dict.fromkeys(("encoder_only", "decoder_only"), Key(Annotated[Values, Field(max_length=0)], {})),
        "dropout": Key(float | None, None),
        **inert("checkpointing latent_noise identity_init loss"),  # they act in its own training only
    },
}
_TRANSFORMER: ConfigTable = {
    "name": Key(Any, None, write="vit"),
    "channels": Key(PositiveInt, write=_write_channels),
    "label_features": Key(NonNegativeInt, 0, write=lambda our: our.label_features),
    "spatial": Key(Annotated[int, Field(ge=2, le=4)], 2, write=lambda our: our.space_axes + 1),
    "patch_size": Key(PositiveInt | list[PositiveInt], 1, "transformer.patch", _read_patch),
    "emb_features": Key(PositiveInt, 256, "transformer.embedding"),
    "hid_channels": Key(PositiveInt, 1024, "transformer.width"),
    "hid_blocks": Key(_Depth, 3, "transformer.blocks"),
    "attention_heads": Key(PositiveInt, 1, "transformer.heads"),
    "ffn_factor": Key(PositiveInt, 4, "transformer.ffn_factor"),
    "qk_norm": Key(bool, True, "transformer.qk_norm"),
    "rope": Key(bool, True, "transformer.rope"),
    "dropout": Key(float | None, None, "transformer.dropout", lambda network: network["dropout"] or 0.0),
    **dict.fromkeys(("unpatch_size", "window_size"), only(None)),
    **inert("checkpointing"),
}
_RUN: ConfigTable = {
    "dataset": DATASET,
    "trajectory": {
        "length": Key(PositiveInt, ours="window"),
        "stride": Key(PositiveInt, ours="binding.time_stride"),
        "context": OptionalSection(
            lmbda=Key(float, 1.0, "mask.rate"), rho=Key(float, 0.66, "mask.forward"), atleast=Key(int, 1, "mask.least")
        ),
    },
    "ae_run": Key(str | None, None),
}
EMULATOR_RUN: ConfigTable = {
    **_RUN,
    "surrogate": {
        **_TRANSFORMER,
        "arch": Key(
            Literal["vit", "dit", "vit_with_noise", None],
            default=None,
            write=lambda our: "vit_with_noise" if our.noise and our.label else "vit",
        ),
        "noise_emb_features": Key(
            NonNegativeInt, 0, "noise.features", write=lambda our: our.noise.features if our.noise else ABSENT
        ),
        "noise_layers": Key(
            Literal["all", "half"],
            default="all",
            ours="noise.blocks",
            read=lambda network: network["noise_layers"] if network["label_features"] else "all",
            write=lambda our: our.noise.blocks if our.noise else ABSENT,
        ),
    },
}
_SAMPLING: ConfigTable = {
    "algorithm": only("ab", written=True),
    "steps": Key(PositiveInt, 16, "diffusion.steps"),
    "order": Key(PositiveInt, 3, "diffusion.order"),
}
DIFFUSION_RUN: ConfigTable = {
    **_RUN,
    "denoiser": {
        **_TRANSFORMER,
        "arch": Key(Literal["vit", "dit", None], None, write="vit"),
        "noise_emb_features": only(0),
        "noise_layers": Key(Literal["all", "half"], "all"),
        "masked": Key(Literal[True], write=True),
        "schedule": {
            "name": Key(Literal["log_logit", "log_linear"], ours="diffusion.schedule"),
            "sigma_min": Key(float, ours="diffusion.sigma_min"),
            "sigma_max": Key(float, ours="diffusion.sigma_max"),
            "scale": Key(float, 1.0, "diffusion.scale"),
            "shift": Key(float, 0.0, "diffusion.shift"),
        },
        **inert("loss precondition"),  # the first acts in training only, and upstream ignores the second
    },
    "sampling": _SAMPLING,
}
# How a run of the paper's code forecasts for its own scores. An export has no such section.
_ROLLOUTS: ConfigTable = {
    "context": Key(PositiveInt, 1, "context"),
    "overlap": Key(PositiveInt, 1),
    **inert("enabled interval num_val_indices num_test_indices start samples ensemble_sizes_to_save record seed"),
    "sampling": Key(Any, None),  # only a denoiser reads it
}


def read_autoencoder(values: Values, path: Path) -> tuple[Values, Values]:
    """The run's values, and our settings. These have a `binding` if the run names its dataset."""
    table = AUTOENCODER_RUN if values.get("dataset") is None else {**AUTOENCODER_RUN, "dataset": DATASET}
    run = config_table.read_config(table, values, path, _checked)
    return run, config_table.to_ours(table, run)


def read_emulator(values: Values, path: Path, context: int | None) -> tuple[Values, Values]:
    """The run's values, with a denoiser as its `surrogate`, and our settings, with `binding` and `noise`."""
    table: dict[str, Key | ConfigTable] = {"val_eval": OptionalSection(_ROLLOUTS), **EMULATOR_RUN}
    if "denoiser" in values:
        table = {"val_eval": OptionalSection(_ROLLOUTS, sampling=OptionalSection(_SAMPLING)), **DIFFUSION_RUN}
        if values.get("sampling") is None:  # the rollouts' then holds
            del table["sampling"]
    run = config_table.read_config(table, values, path, _checked)
    run["surrogate"], rollouts = run.get("denoiser") or run["surrogate"], run["val_eval"]
    if context is None and rollouts["context"] != rollouts["overlap"]:
        raise InputError(
            f"the run's val_eval.context is {rollouts['context']} and its val_eval.overlap {rollouts['overlap']}, "
            "but here one number serves as both; choose it with --context or context="
        )
    return run, config_table.to_ours(table, run) | {"label": _read_label(run["dataset"], run["surrogate"])}


def _checked(run: Values) -> Values:
    if dataset := run.get("dataset"):
        channels, stats = len(dataset["fields"]), dataset["stats"]
        if not channels == len(stats["mean"]) == len(stats["std"]) > max(dataset["transform"], default=0):
            raise ValueError(f"dataset.stats and dataset.transform do not fit the {channels} dataset.fields")
    if network := run.get("surrogate"):
        needs_heads = network["noise_emb_features"] > 0 and network["label_features"] > 0
        if (network["arch"] == "vit_with_noise") != needs_heads:
            raise ValueError(
                "surrogate.arch must be vit_with_noise if and only if noise_emb_features and label_features are set"
            )
    return run
