"""A Lola, or its autoencoder alone, as upstream's run folder."""

import dataclasses
import math
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import unparse
from jaxretro.backbones.lola import AutoencoderConfig, Lola, LolaAutoencoder, LolaDiffusionConfig
from jaxretro.backbones.lola.label import for_plain_labels
from jaxretro.converters import lola_config
from jaxretro.converters.config_table import Values, to_theirs
from jaxretro.converters.exporting import ExportPlan, WeightFile
from jaxretro.converters.lola import AUTOENCODER, CONFIG, WEIGHTS
from jaxretro.converters.lola_config import LOGGED_SCALARS, logged_scalars
from jaxretro.converters.lola_keys import CONSTANT_MODULATION, NOISE_HEADS, autoencoder_rows, emulator_rows
from jaxretro.core.binding import Binding
from jaxretro.core.noise import NoiseConfig
from jaxretro.core.weights import Arrays


def plan_autoencoder(sim: LolaAutoencoder, out: Path) -> ExportPlan:
    config = sim.config
    run = _autoencoder_run(config.autoencoder, _with_natural_logarithms(sim.binding), config.space_axes or 0)
    run["ae"] |= {"dropout": config.dropout, "latent_noise": config.latent_noise}
    return ExportPlan(weights={WEIGHTS: WeightFile(list(autoencoder_rows(config.autoencoder)))}, configs={CONFIG: run})


def plan_lola(sim: Lola, out: Path) -> ExportPlan:
    config, noise, binding = sim.config, _upstream_noise(sim), _with_natural_logarithms(sim.binding)
    sizes = {"space_axes": config.space_axes, "label_features": config.label_features}
    table = lola_config.DIFFUSION_RUN if isinstance(config, LolaDiffusionConfig) else lola_config.EMULATOR_RUN
    run = to_theirs(table, SimpleNamespace(**vars(config), **sizes, binding=binding, noise=noise)) | {"ae_run": None}
    plan = ExportPlan(
        weights={WEIGHTS: WeightFile(list(emulator_rows(config, noise)), prepare=partial(_upstream_heads, sim, noise))},
        configs={CONFIG: run},
        model={"context": config.context},
        binding=sim.binding if sim.binding.interval else None,
        arguments=f"context={config.context} and overlap={config.context}" if config.context > 1 else None,
    )
    if isinstance(config, LolaDiffusionConfig):
        plan.model["diffusion"] = unparse(config.diffusion)
    if config.label:
        ours, theirs = logged_scalars(config.label)
        if not config.label.boundaries or (ours and ours != theirs):
            plan.model["label"] = unparse(dataclasses.replace(config.label, scales=()))
        if ours and ours != theirs:
            plan.differences.append(
                f"this Lola's label holds the logarithms of {listing(sorted(ours))}, and upstream's loader takes those "
                f"of {listing(LOGGED_SCALARS)} (they agree if you build the label yourself)"
            )
    if config.autoencoder:
        own = _autoencoder_run(config.autoencoder, binding, config.space_axes)
        # The paper's scripts resolve `ae_run`, and read the compression off the folder's real name.
        folder = own["name"]
        plan.weights[f"{folder}/{WEIGHTS}"] = WeightFile(list(autoencoder_rows(config.autoencoder)))
        plan.configs[f"{folder}/{CONFIG}"] = own
        plan.links[AUTOENCODER], run["ae_run"] = folder, str(out / folder)
    return plan


def _upstream_noise(sim: Lola) -> NoiseConfig | None:
    """Upstream has noise heads in every block or, with labels, in every second."""
    if (noise := sim.noise_config) is None:
        return None
    half, blocks = NoiseConfig(features=noise.features, blocks="half"), sim.config.transformer.blocks
    is_half = sim.config.label and noise.chosen(blocks) == half.chosen(blocks)
    return half if is_half else NoiseConfig(features=noise.features)


def _upstream_heads(sim: Lola, noise: NoiseConfig | None, arrays: Arrays) -> Arrays:
    """Blocks that have a noise head only upstream get one of zeros, which changes no output."""
    arrays = for_plain_labels(sim.config.label, arrays)
    if noise is None or sim.noise_config is None:
        return arrays
    arrays, blocks = dict(arrays), sim.config.transformer.blocks
    if (ours := sim.noise_config.chosen(blocks)) != noise.chosen(blocks):
        for name in [name for name in arrays if name.startswith(NOISE_HEADS)]:
            everywhere = np.zeros((blocks, *arrays[name].shape[1:]), np.float32)
            everywhere[list(ours)] = arrays[name]
            arrays[name] = everywhere
    if sim.config.label is None:
        bias = f"{NOISE_HEADS}.output.bias"
        arrays[bias] = arrays[bias] + arrays[CONSTANT_MODULATION].reshape(blocks, -1)
    return arrays


def _autoencoder_run(config: AutoencoderConfig, binding: Binding, axes: int) -> Values:
    settings = SimpleNamespace(autoencoder=config, binding=binding, space_axes=axes, label=None)
    return to_theirs({**lola_config.AUTOENCODER_RUN, "dataset": lola_config.DATASET}, settings)


def _with_natural_logarithms(binding: Binding) -> Binding:
    """Upstream has no others, and the scales can take up the factor."""
    if erased := [channel.name for channel in binding.channels if channel.transform == "zeros_like"]:
        raise InputError(f"this Lola replaces {listing(erased)} by zeros, for which upstream has no transform")
    channels = tuple(
        dataclasses.replace(each, transform="log", mean=math.log(10) * each.mean, std=math.log(10) * each.std)
        if each.transform == "log10"
        else each
        for each in binding.channels
    )
    return dataclasses.replace(binding, channels=channels)
