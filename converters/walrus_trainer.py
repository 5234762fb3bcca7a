"""The `trainer` and `data` sections of Walrus's config, which serve every network that its trainer runs."""

# Pydantic copies each default.
# ruff: noqa: RUF012

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from jaxretro._util.errors import InputError
from jaxretro.converters.sections import Section
from jaxretro.core.binding import Transform

log = logging.getLogger(__name__)


def _last_name(path: Any) -> Any:
    return path.rpartition(".")[2] if isinstance(path, str) else path


LAST_NAME = BeforeValidator(_last_name)
OR_EMPTY = BeforeValidator(lambda section: section or {})
Transforms = Annotated[dict[str, Annotated[Transform, LAST_NAME]], OR_EMPTY]

# These only vary the samples of training.
_AUGMENTATIONS = ("Compose", "RandomAxisFlip", "RandomAxisPermute", "RandomAxisRoll", "RandomRotation90")
_PADDING = "pad_cartesian_data_to_d"


def network_of(values: Mapping[str, Any]) -> str | None:
    """The class of the network, if this is the config of a run of Walrus's trainer. Other projects use Hydra too."""
    model, trainer = values.get("model"), values.get("trainer")
    if not isinstance(model, dict) or "_target_" not in model:
        return None
    path = str(model["_target_"])
    return _last_name(path) if "walrus" in path or (isinstance(trainer, dict) and "revin" in trainer) else None


def target(default: Any = ...) -> Any:
    """A class's path, which is only ever compared with the names of the classes that we port."""
    return Field(default, alias="_target_")


class Instantiated(Section):
    """A section that Hydra makes an object of."""

    inert = "_partial_ _recursive_ _convert_"


class Normalisation(Instantiated):
    target: Annotated[
        Literal[
            "SamplewiseRevNormalization",
            "RMSSamplewiseRevNormalization",
            "MeanStdSamplewiseRevNormalization",
            "GlobalRevNormalization",
            "RMSGlobalRevNormalization",
            "MeanStdGlobalRevNormalization",
        ],
        LAST_NAME,
    ] = target()


class Trainer(Instantiated):
    # By paragraph: the optimisation, which our runs set themselves; validation and logs; what the script overwrites.
    inert = """
        loss_fn loss_multiplier max_epoch grad_acc_steps clip_gradient big_batch_multiplier big_batch_before
        lr_scheduler_per_step reuse_batches sampling_rank_strategy enable_staged_learning common_params_warmup_epochs

        val_frequency rollout_val_frequency max_rollout_steps short_validation_length num_time_intervals debug_mode
        validation_suite validation_trajectory_metrics validation_epsilon validation_ensemble_size max_num_samples
        video_validation video_size_multiplier image_validation dump_prediction_to_disk num_detailed_logs
        skip_spectral_metrics skip_checkpointing gradient_log_level log_interval

        formatter batch_aggregation_fns experiment_name viz_folder wandb_logging start_epoch start_val_loss
        distribution_type rank world_size
    """

    target: Annotated[Literal["Trainer"], LAST_NAME] = target("Trainer")
    revin: Normalisation
    prediction_type: Literal["delta", "full"]
    epsilon: PositiveFloat = 1e-5
    minimum_context: NonNegativeInt = 1
    masked_loss_for_objects: bool = True
    enable_amp: bool = False
    amp_type: str = "float16"
    validation_one_step_ensemble_size: PositiveInt = 1
    validation_full_trajectory_ensemble_size: PositiveInt = 1

    def check(self, path: Path, is_random: bool) -> None:
        for key in ("validation_one_step_ensemble_size", "validation_full_trajectory_ensemble_size"):
            if is_random and getattr(self, key) > 1:
                raise InputError(
                    f"{path}: trainer.{key} makes upstream average {getattr(self, key)} random forecasts, and here "
                    "each is one draw. To convert it so, set that to 1 in a copy, and name it with --config or config="
                )
        if self.enable_amp:
            log.warning(
                "%s has trainer.enable_amp, so upstream rounds to %s. Here that takes precision=mixed (bfloat16)",
                *(path, self.amp_type),
            )


class Dataset(Section):
    inert = "include_filters exclude_filters batch_downsample_factor"

    field_transforms: Transforms = {}
    step_downsample_factor: PositiveFloat = 1
    path: str | None = None
    normalization_path: str | None = None


class Loader(Instantiated):
    # By paragraph: which samples are drawn, and how; what no network reads; what the script overwrites.
    inert = """
        batch_size n_steps_output max_dt_stride max_samples recycle_datasets epoch allow_sharding_in_train
        restrict_train_num_trajectories restrict_train_num_samples restriction_seed
        max_rollout_steps start_rollout_valid_output_at_t storage_kwargs prefetch_field_names

        return_grid normalize_time_grid

        well_base_path field_index_map_override world_size rank data_workers
    """

    target: Annotated[Literal["MixedWellDataModule"], LAST_NAME] = target("MixedWellDataModule")
    n_steps_input: Annotated[PositiveInt, Field(le=1024)] = 1
    min_dt_stride: PositiveInt = 1
    tie_fields: Literal[True] = True
    use_normalization: Literal[False] = False
    inner_dataset_type: Annotated[
        Literal["BatchInflatedWellDataset"],
        LAST_NAME,
        BeforeValidator(lambda kind: kind.get("path", kind.get("_target_")) if isinstance(kind, dict) else kind),
    ] = "BatchInflatedWellDataset"
    dataset_kws: Annotated[dict[str, Any], OR_EMPTY] = {}
    transform: Any = None
    global_field_transforms: Transforms = {}
    well_dataset_info: Annotated[dict[str, Annotated[Dataset, OR_EMPTY]], OR_EMPTY] = {}


class Data(Section):
    inert = "well_base_path wandb_data_name"

    field_index_map_override: dict[str, NonNegativeInt] = {}
    module_parameters: Loader
    transform: Any = None

    def transforms(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The key and arguments of each transform of whole samples that is more than an augmentation."""
        yield from _transforms(self.transform, "data.transform")
        yield from _transforms(self.module_parameters.transform, "data.module_parameters.transform")

    def require_padding(self, axes: int) -> None:
        for key, value in _leaves(self.module_parameters.dataset_kws, "data.module_parameters.dataset_kws"):
            if not key.endswith(f".{_PADDING}") or value != axes:
                raise ValueError(f"{key} is {value!r}, but for this network only {_PADDING}: {axes} converts")


class TrainerRun(BaseModel):
    """The other sections are the optimiser's, the logs' and the cluster's."""

    trainer: Trainer
    data: Data

    @property
    def output(self) -> str:
        return "increment" if self.trainer.prediction_type == "delta" else "state"

    def conventions(self, history: int | None) -> dict[str, Any]:
        """`history` replaces every dataset's own."""
        trainer, loader = self.trainer, self.data.module_parameters

        def dataset(name: str, info: Dataset) -> dict[str, Any]:
            frames = max(1, int(loader.n_steps_input * info.step_downsample_factor))
            folder = PurePosixPath(info.path or name).name
            return {
                "name": name,
                "transforms": info.field_transforms,
                "history": frames if history is None and frames != loader.n_steps_input else None,
                "folder": folder if folder != name and len(loader.well_dataset_info) > 1 else None,
                "statistics": info.normalization_path,
            }

        return {
            "history": loader.n_steps_input if history is None else history,
            "normalisation": "dataset" if "Global" in trainer.revin.target else "sample",
            "centred": trainer.revin.target.startswith("MeanStd"),
            "epsilon": trainer.epsilon,
            "masked": trainer.masked_loss_for_objects,
            "transforms": loader.global_field_transforms,
            "datasets": [dataset(*entry) for entry in loader.well_dataset_info.items()],
        }


def _transforms(node: Any, key: str) -> Iterator[tuple[str, dict[str, Any]]]:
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
