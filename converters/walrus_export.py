"""A Walrus as upstream's released files: `walrus.pt` beside `extended_config.yaml`."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import unparse
from jaxretro.backbones.walrus import Walrus, WalrusConfig
from jaxretro.backbones.walrus.config import DatasetConfig
from jaxretro.converters.branch import EnsemblePlan, Hook, head_name
from jaxretro.converters.exporting import ExportPlan, WeightFile
from jaxretro.converters.walrus import CONFIG
from jaxretro.converters.walrus_config import write_run
from jaxretro.converters.walrus_keys import walrus_rows
from jaxretro.converters.walrus_run import NESTED_UNDER, WEIGHT_FILES
from jaxretro.core.binding import Binding, Transform
from jaxretro.core.trajectory import Statistics
from jaxretro.core.weights import Arrays

_SCALES = "trained_stats.yaml"
_TRANSFORMED_STATISTICS = "a normalization_path with the statistics of the transformed fields, as jaxretro takes those"


def plan_walrus(sim: Walrus, out: Path) -> ExportPlan:
    config, noise, bound = sim.config, sim.noise_config, bool(sim.binding.channels)
    # Only a fork of upstream takes noise, and it draws a vector for each frame.
    ensemble = EnsemblePlan(list(_hooks(sim)), batch_axis=1) if noise and not config.noise_per_frame else None
    noise = None if ensemble else noise
    scaled = bound and config.normalisation == "dataset"
    used = config.forced_dimension or max(config.dimensions)
    if 3 not in config.dimensions:
        # Upstream fails without an encoder for three axes. All have the same shapes, so ours can stand as that one.
        config = dataclasses.replace(config, dimensions=(3,), forced_dimension=3)
    if bound:
        # A tied Walrus treats all data alike, whatever its dataset is called.
        named = config.datasets if scaled and len(config.datasets) == 1 else ()
        config = dataclasses.replace(
            config,
            transforms=tuple(_transforms(config, sim.binding).items()),
            datasets=tuple(DatasetConfig(name=each.name, statistics=str(out / _SCALES)) for each in named),
        )
    if lacking := sorted({name for _, name in _listed_transforms(config)} & {"identity", "log_eps"}):
        raise InputError(f"upstream's Walrus takes its transforms from PyTorch, which has no {listing(lacking)}")
    if config.width // config.heads // 4 == 2:
        raise InputError("upstream's Walrus cannot be built with heads 8 to 11 wide: its rotary angles divide by zero")

    def prepare(arrays: Arrays) -> Arrays:
        return {name.replace(f".in_{used}d.", ".in_3d."): array for name, array in arrays.items()} | arrays

    kept = ["patch", "noise_per_frame"] + ["transforms", "datasets"] * bound + ["relative"] * config.relative
    scales = {_SCALES: _statistics(config, sim.binding)} if scaled else {}
    return ExportPlan(
        weights={WEIGHT_FILES[0]: WeightFile(list(walrus_rows(config, noise)), NESTED_UNDER, prepare)},
        configs={CONFIG: write_run(config, noise, sim.time_stride)} | scales,
        model={key: unparse(sim.config)[key] for key in kept},
        binding=sim.binding if bound else None,
        differences=list(_differences(sim)),
        arguments=None if bound or not _lacks_a_statistics_file(config) else _TRANSFORMED_STATISTICS,
        ensemble=ensemble,
    )


def _hooks(sim: Walrus) -> Iterator[Hook]:
    """Within a block, upstream keeps frames and samples on one axis, with the samples innermost."""
    for kind, branches, axis in (("time", ["output_head"], 1), ("space", ["attn_out", "ff_out"], 4)):
        for block in getattr(sim.network, f"{kind}_noise").chosen:
            path, head = f"blocks.{block}.{kind}_mixing", head_name(f"{kind}_noise", block)
            yield Hook(f"{path}.norm1", head, "output", axis=1, around=(-1, 1))
            yield from (Hook(f"{path}.{branch}", head, "gate", axis, around=(-1, 1)) for branch in branches)


def _differences(sim: Walrus) -> Iterator[str]:
    config = sim.config
    small = [each.name for each in sim.binding.channels + sim.binding.constants if each.std < 1e3 * config.epsilon]
    if config.relative and config.normalisation == "sample" and (small or config.history == 1):
        yield (
            "this Walrus takes its least scales, and a lone frame's change, relative to each field's size, and "
            f"upstream takes them as absolute, which matters for {listing(small or sim.names or ['all fields'])}"
        )
    if config.patch is not None:
        yield (
            f"this Walrus has a patch size of {config.patch}, and upstream takes its own from the grid "
            "(they agree where that makes 32 patches per axis in 2D, or 16 in 3D)"
        )
    if config.normalisation == "dataset" and sim.binding.channels:
        yield (
            "this Walrus keeps the scales of its training data, and upstream reads them from a dataset's "
            f"stats.yaml (they agree if its normalization_path is the export's {_SCALES})"
        )


def _lacks_a_statistics_file(config: WalrusConfig) -> bool:
    """Whether upstream would scale a transformed field by the raw field's statistics."""
    unnamed = [each for each in config.datasets or (DatasetConfig(name=""),) if not each.statistics]
    transforms = {name for each in unnamed for _, name in config.transforms + each.transforms}
    return config.normalisation == "dataset" and bool(transforms - {"zeros_like"})


def _statistics(config: WalrusConfig, binding: Binding) -> Statistics:
    """By row of the field map. Upstream takes a component's own entry as it is, where its field has none."""
    channels = {channel.name: channel for channel in binding.channels + binding.constants}
    by_field = {name.rpartition("_")[0]: channel for name, channel in channels.items() if "_" in name}
    components = ((row, *row.rpartition("_")[::2]) for row, _ in config.fields)
    rows = {row: by_field[field] for row, field, axes in components if field in by_field and set(axes) <= set("xyz")}
    kinds = {"mean": "mean", "std": "std"} if config.centred else {"rms": "std"}
    kinds |= {f"{kind}_delta": f"delta_{key}" for kind, key in kinds.items()}
    return {kind: {row: getattr(each, key) for row, each in (rows | channels).items()} for kind, key in kinds.items()}


def _listed_transforms(config: WalrusConfig) -> set[tuple[str, Transform]]:
    return {*config.transforms, *(pair for dataset in config.datasets for pair in dataset.transforms)}


def _transforms(config: WalrusConfig, binding: Binding) -> dict[str, Transform]:
    """The binding's, by field: a vector's components go under the name that the config has for them."""
    listed = _listed_transforms(config)
    transforms: dict[str, Transform] = {}
    for channel in binding.channels + binding.constants:
        if channel.transform != "identity":
            field = channel.name.rpartition("_")[0]
            whole = (field, channel.transform) in listed and (channel.name, channel.transform) not in listed
            transforms[field if whole else channel.name] = channel.transform
    return transforms
