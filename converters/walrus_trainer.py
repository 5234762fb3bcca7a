"""The `trainer` and `data` sections of Walrus's config, which serve every network that its trainer runs."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from jaxretro._util.errors import InputError
from jaxretro.backbones.walrus.config import INSIDE_ROW, OPEN_ROW, WALL_ROW
from jaxretro.converters.config_table import ABSENT, ConfigTable, Key, Values, inert, only, schema, to_ours
from jaxretro.core.binding import Transform

log = logging.getLogger(__name__)

_NORMALISATIONS = tuple(
    f"{kind}{scope}RevNormalization" for scope in ("Samplewise", "Global") for kind in ("", "RMS", "MeanStd")
)
_ENSEMBLE_SIZES = ("validation_one_step_ensemble_size", "validation_full_trajectory_ensemble_size")
# These only vary the samples of training.
_AUGMENTATIONS = ("Compose", "RandomAxisFlip", "RandomAxisPermute", "RandomAxisRoll", "RandomRotation90")
_RESERVED = {"closed_boundary": WALL_ROW, "open_boundary": OPEN_ROW, "bias_correction": INSIDE_ROW}
_PADDING = "pad_cartesian_data_to_d"


def _last_name(path: Any) -> Any:
    return path.rpartition(".")[2] if isinstance(path, str) else path


def classes(*names: str) -> Any:
    """A class's path is only ever compared with the names of the classes that we port."""
    return Annotated[Literal[names], BeforeValidator(_last_name)]


def instance(path: str, inert_keys: str = "", *, partial: bool = True, default: Any = ABSENT) -> ConfigTable:
    """The keys of a section that Hydra makes an object of."""
    return {
        "_target_": Key(classes(_last_name(path)), default, write=path),
        "_partial_": Key(Any, None, write=partial or None),
        **inert(f"_recursive_ _convert_ {inert_keys}"),
    }


def _functions(transforms: Iterable[tuple[str, Transform]]) -> dict[str, str]:
    return {field: f"torch.{name}" for field, name in transforms}


def _read_datasets(loader: Values) -> list[Values]:
    datasets, history = [], loader["n_steps_input"]
    for name, info in loader["well_dataset_info"].items():
        frames, folder = max(1, int(history * info["step_downsample_factor"])), PurePosixPath(info["path"] or name).name
        own = {"name": name, "transforms": info["field_transforms"], "statistics": info["normalization_path"]}
        own["history"] = frames if frames != history else None
        own["folder"] = folder if folder != name and len(loader["well_dataset_info"]) > 1 else None
        datasets.append(own)
    return datasets


def _write_datasets(our: Any) -> Values:
    datasets = {}
    for each in our.datasets:
        info: Values = {"field_transforms": _functions(each.transforms)}
        info |= {key: path for key, path in [("path", each.folder), ("normalization_path", each.statistics)] if path}
        if each.history:  # upstream multiplies by the factor and rounds down
            share = each.history / our.history
            is_enough = share * our.history >= each.history
            info["step_downsample_factor"] = share if is_enough else math.nextafter(share, math.inf)
        datasets[each.name] = info
    return datasets


def _write_fields(our: Any) -> dict[str, int]:
    rows = dict(our.fields)
    return {name: row for name, row in _RESERVED.items() if row not in rows.values()} | rows


def _write_normalisation(our: Any) -> str:
    scope = "Global" if our.normalisation == "dataset" else "Samplewise"
    return f"walrus.trainer.normalization_strat.{'MeanStd' if our.centred else ''}{scope}RevNormalization"


_OR_EMPTY = BeforeValidator(lambda section: section or {})
_CLASS_PATH = BeforeValidator(lambda kind: kind.get("path", kind.get("_target_")) if isinstance(kind, dict) else kind)
_Transforms = Annotated[dict[str, Annotated[Transform, BeforeValidator(_last_name)]], _OR_EMPTY]
_Dataset = schema(
    {
        "field_transforms": Key(_Transforms, {}),
        "step_downsample_factor": Key(PositiveFloat, 1),
        "path": Key(str | None, None),
        "normalization_path": Key(str | None, None),
        **inert("include_filters exclude_filters batch_downsample_factor"),
    }
)
_Datasets = Annotated[dict[str, Annotated[_Dataset, _OR_EMPTY]], _OR_EMPTY]  # type: ignore[valid-type]

_TRAINER: ConfigTable = {
    **instance("walrus.trainer.Trainer", partial=False, default="Trainer"),
    "revin": {
        **instance("RevNormalization"),
        "_target_": Key(
            classes(*_NORMALISATIONS),
            ours="normalisation",
            read=lambda revin: "dataset" if "Global" in revin["_target_"] else "sample",
            write=_write_normalisation,
        ),
    },
    "prediction_type": Key(Literal["delta", "full"], ours="output", choices={"delta": "increment", "full": "state"}),
    "epsilon": Key(PositiveFloat, 1e-5, "epsilon"),
    "minimum_context": Key(NonNegativeInt, 1, "unscored_frames"),
    "masked_loss_for_objects": Key(bool, True, "masked"),
    "enable_amp": Key(bool, False),
    "amp_type": Key(str, "float16"),
    **dict.fromkeys(_ENSEMBLE_SIZES, Key(PositiveInt, 1)),
    # By paragraph: the optimisation, which our runs set themselves; validation and logs; what the script overwrites.
    **inert("""
        loss_fn loss_multiplier max_epoch grad_acc_steps clip_gradient big_batch_multiplier big_batch_before
        lr_scheduler_per_step reuse_batches sampling_rank_strategy enable_staged_learning common_params_warmup_epochs

        val_frequency rollout_val_frequency max_rollout_steps short_validation_length num_time_intervals debug_mode
        validation_suite validation_trajectory_metrics validation_epsilon validation_ensemble_size max_num_samples
        video_validation video_size_multiplier image_validation dump_prediction_to_disk num_detailed_logs
        skip_spectral_metrics skip_checkpointing gradient_log_level log_interval

        formatter batch_aggregation_fns experiment_name viz_folder wandb_logging start_epoch start_val_loss
        distribution_type rank world_size
    """),
}
_LOADER: ConfigTable = {
    **instance("walrus.data.MixedWellDataModule", partial=False, default="MixedWellDataModule"),
    "batch_size": Key(Any, None, write=1),
    "prefetch_field_names": Key(Any, None, write=False),  # or it adds rows for whatever datasets it finds
    "n_steps_input": Key(Annotated[PositiveInt, Field(le=1024)], 1, "history"),
    "n_steps_output": Key(Any, None, write=1),
    "min_dt_stride": Key(PositiveInt, 1, "time_stride"),
    "max_dt_stride": Key(Any, None, write=lambda our: our.time_stride),
    "global_field_transforms": Key(_Transforms, {}, "transforms", write=lambda our: _functions(our.transforms)),
    "well_dataset_info": Key(_Datasets, {}, "datasets", _read_datasets, _write_datasets),
    "inner_dataset_type": Key(Annotated[classes("BatchInflatedWellDataset"), _CLASS_PATH], "BatchInflatedWellDataset"),
    "tie_fields": only(True),
    "use_normalization": only(False),
    "dataset_kws": Key(Annotated[Values, _OR_EMPTY], {}),
    "transform": Key(Any, None),
    # By paragraph: which samples are drawn, and how; what no network reads; what the script overwrites.
    **inert("""
        max_samples recycle_datasets epoch allow_sharding_in_train restrict_train_num_trajectories storage_kwargs
        restrict_train_num_samples restriction_seed max_rollout_steps start_rollout_valid_output_at_t

        return_grid normalize_time_grid

        well_base_path field_index_map_override world_size rank data_workers
    """),
}
TRAINER_RUN: ConfigTable = {
    "trainer": _TRAINER,
    "data": {
        "field_index_map_override": Key(dict[str, NonNegativeInt], {}, "fields", write=_write_fields),
        "module_parameters": _LOADER,
        "transform": Key(Any, None),
        **inert("well_base_path wandb_data_name"),
    },
}


def network_of(values: Values) -> str | None:
    """The class of the network, if this is the config of a run of Walrus's trainer. Other projects use Hydra too."""
    model, trainer = values.get("model"), values.get("trainer")
    if not isinstance(model, dict) or "_target_" not in model:
        return None
    path = str(model["_target_"])
    return _last_name(path) if "walrus" in path or (isinstance(trainer, dict) and "revin" in trainer) else None


def trainer_settings(run: Values, history: int | None) -> Values:
    """`history` replaces the run's, and every dataset's own."""
    settings = to_ours(TRAINER_RUN, run) | {"centred": run["trainer"]["revin"]["_target_"].startswith("MeanStd")}
    if history is not None:
        settings |= {"history": history, "datasets": [each | {"history": None} for each in settings["datasets"]]}
    return settings


def check_trainer(trainer: Values, path: Path, is_random: bool) -> None:
    for key in _ENSEMBLE_SIZES:
        if is_random and trainer[key] > 1:
            raise InputError(
                f"{path}: trainer.{key} makes upstream average {trainer[key]} random forecasts, and here "
                "each is one draw. To convert it so, set that to 1 in a copy, and name it with --config or config="
            )
    if trainer["enable_amp"]:
        log.warning(
            "%s has trainer.enable_amp, so upstream rounds to %s. Here that takes precision=mixed (bfloat16)",
            *(path, trainer["amp_type"]),
        )


def require_padding(data: Values, axes: int) -> None:
    for key, value in _leaves(data["module_parameters"]["dataset_kws"], "data.module_parameters.dataset_kws"):
        if not key.endswith(f".{_PADDING}") or value != axes:
            raise ValueError(f"{key} is {value!r}, but for this network only {_PADDING}: {axes} converts")


def sample_transforms(data: Values) -> Iterator[tuple[str, Values]]:
    """The key and arguments of each transform of whole samples that is more than an augmentation."""
    yield from _transforms(data["transform"], "data.transform")
    yield from _transforms(data["module_parameters"]["transform"], "data.module_parameters.transform")


def _transforms(node: Any, key: str) -> Iterator[tuple[str, Values]]:
    """They may be nested by split, by dataset and in a `Compose`."""
    if isinstance(node, Mapping) and "_target_" in node and _last_name(node["_target_"]) not in _AUGMENTATIONS:
        yield key, dict(node)
    elif isinstance(node, Mapping | list):
        for name, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _transforms(child, f"{key}.{name}")


def _leaves(node: Any, key: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, Mapping):
        for name, child in node.items():
            yield from _leaves(child, f"{key}.{name}")
    else:
        yield key, node
