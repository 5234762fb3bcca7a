"""A Lola, or its autoencoder alone, as upstream's run folder."""

import dataclasses
import math
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import unparse
from jaxretro.backbones.lola import AutoencoderConfig, LabelConfig, Lola, LolaAutoencoder, LolaDiffusionConfig
from jaxretro.backbones.lola.label import for_plain_labels
from jaxretro.converters.exporting import ExportPlan, WeightFile
from jaxretro.converters.lola import AUTOENCODER, CONFIG, WEIGHTS
from jaxretro.converters.lola_config import LOGGED_SCALARS
from jaxretro.converters.lola_keys import CONSTANT_MODULATION, NOISE_HEADS, autoencoder_rows, emulator_rows
from jaxretro.core.binding import Binding
from jaxretro.core.noise import NoiseConfig
from jaxretro.core.weights import Arrays


def plan_autoencoder(sim: LolaAutoencoder, out: Path) -> ExportPlan:
    config = sim.config
    run = _autoencoder_run(config.autoencoder, sim.binding, config.space_axes or 0)
    run["ae"] |= {"dropout": config.dropout, "latent_noise": config.latent_noise}
    return ExportPlan(weights={WEIGHTS: WeightFile(list(autoencoder_rows(config.autoencoder)))}, configs={CONFIG: run})


def plan_lola(sim: Lola, out: Path) -> ExportPlan:
    config, noise, network = sim.config, _upstream_noise(sim), _transformer(sim)
    masks = {"lmbda": config.mask.rate, "rho": config.mask.forward, "atleast": config.mask.least}
    run: dict[str, Any] = {
        "dataset": _dataset(sim.binding, config.space_axes),
        "trajectory": {"length": config.window, "stride": sim.time_stride, "context": masks},
        "ae_run": None,
    }
    plan = ExportPlan(
        weights={WEIGHTS: WeightFile(list(emulator_rows(config, noise)), prepare=partial(_upstream_heads, sim, noise))},
        configs={CONFIG: run},
        model={"context": config.context},
        binding=sim.binding if sim.binding.interval else None,
        arguments=f"context={config.context} and overlap={config.context}" if config.context > 1 else None,
    )
    if isinstance(config, LolaDiffusionConfig):
        schedule = plan.model["diffusion"] = unparse(config.diffusion)
        levels = {key: schedule[key] for key in ("sigma_min", "sigma_max", "scale", "shift")}
        run["denoiser"] = network | {"masked": True, "schedule": {"name": schedule["schedule"], **levels}}
        run["sampling"] = {"algorithm": "ab", "steps": schedule["steps"], "order": schedule["order"]}
    elif noise:
        arch = "vit" if config.label is None else "vit_with_noise"
        run["surrogate"] = network | {"arch": arch, "noise_emb_features": noise.features, "noise_layers": noise.blocks}
    else:
        run["surrogate"] = network
    if config.label:
        _add_label(plan, dataclasses.replace(config.label, scales=()), config.space_axes)
    if config.autoencoder:
        own = _autoencoder_run(config.autoencoder, sim.binding, config.space_axes)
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
    return (
        half
        if sim.config.label and noise.chosen(blocks) == half.chosen(blocks)
        else NoiseConfig(features=noise.features)
    )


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


def _transformer(sim: Lola) -> dict[str, Any]:
    config, sizes = sim.config, sim.config.transformer
    return {
        "name": "vit",
        "arch": "vit",
        "channels": config.autoencoder.latent_channels if config.autoencoder else len(sim.names),
        "label_features": config.label_features,
        "spatial": len(sizes.patch),
        "patch_size": list(sizes.patch),
        "emb_features": sizes.embedding,
        "hid_channels": sizes.width,
        "hid_blocks": sizes.blocks,
        "attention_heads": sizes.heads,
        **{key: getattr(sizes, key) for key in ("ffn_factor", "qk_norm", "rope", "dropout")},
    }


def _autoencoder_run(config: AutoencoderConfig, binding: Binding, axes: int) -> dict[str, Any]:
    name = f"dcae_f{config.reduction}c{config.latent_channels}"
    network = {
        "name": name,
        "arch": "dcae",
        "pix_channels": len(binding.channels),
        "lat_channels": config.latent_channels,
        "spatial": axes,
        "hid_channels": list(config.widths),
        "hid_blocks": list(config.blocks),
        "attention_heads": {level: heads for level, heads in enumerate(config.heads) if heads},
        "pixel_shuffle": True,
        "norm": "layer",
        **{key: getattr(config, key) for key in ("ffn_factor", "saturation", "periodic")},
    }
    return {"name": name, "ae": network, "dataset": _dataset(binding, axes)}


def _dataset(binding: Binding, axes: int) -> dict[str, Any]:
    if erased := [channel.name for channel in binding.channels if channel.transform == "zeros_like"]:
        raise InputError(f"this Lola replaces {listing(erased)} by zeros, for which upstream has no transform")
    # Upstream has the natural logarithm only, and the scales can take up the factor.
    scaled = [(channel, math.log(10) if channel.transform == "log10" else 1) for channel in binding.channels]
    names = {"log10": "log", "asinh": "arcsinh"}
    return {
        # A checkpoint does not know its dataset. OmegaConf asks for a value marked ??? when it is first needed.
        "name": "unknown",
        "physics": "???",
        "include_filters": [],
        "dimensions": list("xyz"[:axes]),
        "fields": list(binding.names),
        "transform": {
            index: names.get(channel.transform, channel.transform)
            for index, channel in enumerate(binding.channels)
            if channel.transform != "identity"
        },
        "stats": {key: [factor * getattr(channel, key) for channel, factor in scaled] for key in ("mean", "std")},
        "augment": [],
    }


def _add_label(plan: ExportPlan, label: LabelConfig, axes: int) -> None:
    dataset, ours, theirs = plan.configs[CONFIG]["dataset"], set(label.logged), set(LOGGED_SCALARS)
    if isinstance(label.scalars, tuple):
        dataset["param_names"] = [*label.scalars, *(f"bc{axis}{end}" for axis in range(axes) for end in range(2))]
        present = {name.lower() for name in label.scalars}
        ours, theirs = ours & present, theirs & present
    if ours:
        dataset["augment"].append("log_scalars")
    if not label.boundaries or (ours and ours != theirs):
        plan.model["label"] = unparse(label)
    if ours and ours != theirs:
        plan.differences.append(
            f"this Lola's label holds the logarithms of {listing(sorted(ours))}, and upstream's loader takes those of "
            f"{listing(LOGGED_SCALARS)} (they agree if you build the label yourself)"
        )
