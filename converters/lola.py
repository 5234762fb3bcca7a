"""Lola's run folders to a simulator."""

import logging
import os
from pathlib import Path, PurePosixPath

import jax.numpy as jnp

from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import parse, read_yaml
from jaxretro.backbones.lola import Lola, LolaConfig, LolaDiffusion, LolaDiffusionConfig
from jaxretro.converters.config_table import Values
from jaxretro.converters.converting import Converter
from jaxretro.converters.lola_config import read_autoencoder, read_emulator
from jaxretro.converters.lola_keys import CONSTANT_MODULATION, autoencoder_rows, emulator_rows
from jaxretro.converters.record import restored
from jaxretro.converters.source import LOLA_CONFIG, Source, lone_weights, named_weights
from jaxretro.converters.table import filled
from jaxretro.converters.torch_file import read_state_dict
from jaxretro.core.binding import Binding
from jaxretro.core.noise import NoiseConfig
from jaxretro.core.weights import named_arrays, with_arrays
from jaxretro.layers.building import blank

log = logging.getLogger(__name__)

CONFIG, WEIGHTS, AUTOENCODER = LOLA_CONFIG, "state.pth", "autoencoder"


def convert_lola(source: Source, autoencoder: str | os.PathLike[str] | None = None, context: int | None = None) -> Lola:
    values, config_path, weights_path = source.values, source.config, _find_weights(source.path)
    denoises = "denoiser" in values
    if "ae" in values and "surrogate" not in values and not denoises:
        raise InputError(f"{source.path} is an autoencoder run; give an emulator run, with this one as its autoencoder")
    run, settings = read_emulator(values, config_path, context)
    settings["autoencoder"] = autoencoder_weights = None
    if autoencoder := autoencoder or _find_autoencoder(source, run):
        channels = settings["binding"]["channels"]
        settings["autoencoder"], autoencoder_weights = _open_autoencoder(Path(autoencoder), run, channels)

    binding, branch = parse(Binding, settings.pop("binding"), config_path), settings.pop("noise", {})
    noise = NoiseConfig(**branch) if branch.get("features") else None
    settings, binding = restored(source, settings, binding, context=context)
    config = parse(LolaDiffusionConfig if denoises else LolaConfig, settings, config_path)
    sim = blank(LolaDiffusion if denoises else Lola, config, binding, noise)
    if noise and config.label is None:  # upstream holds this within the noise heads
        sim = with_arrays(sim, {CONSTANT_MODULATION: jnp.zeros_like(named_arrays(sim)[CONSTANT_MODULATION])})

    tables = {weights_path: list(emulator_rows(config, noise))}
    if config.autoencoder and autoencoder_weights:
        tables[autoencoder_weights] = list(autoencoder_rows(config.autoencoder))
    return filled(sim, {path: (table, read_state_dict(path, ("model_state_dict",))) for path, table in tables.items()})


def _find_weights(path: Path) -> Path:
    """The last epoch's, which upstream evaluates."""
    if not path.is_dir():
        return path
    weights = named_weights(path, (WEIGHTS, "checkpoint.pth")) or lone_weights(path) or path / WEIGHTS
    if weights.name != WEIGHTS:
        log.info("Reading %s", weights)
    return weights


def _find_autoencoder(source: Source, run: Values) -> Path | None:
    folder, link, named = source.folder, source.folder / AUTOENCODER, run["ae_run"]
    if found := next(filter(Path.is_dir, (link, source.config.parent / AUTOENCODER)), None):
        return found
    if named and Path(named).is_dir():
        return Path(named)
    if named or link.is_symlink() or run["surrogate"]["channels"] != len(run["dataset"]["fields"]):
        name = f" {PurePosixPath(named).name}" if named else ""
        raise InputError(
            f"{folder} needs its autoencoder{name}, which is a separate download; "
            "give its folder with --autoencoder (in Python, autoencoder=)"
        )
    return None


def _open_autoencoder(path: Path, emulator: Values, channels: list[Values]) -> tuple[Values, Path]:
    """The settings and the weight file, of a run folder or of a weight file inside one."""
    config = (path if path.is_dir() else path.parent) / CONFIG
    if not path.exists():
        raise InputError(f"{path} does not exist")
    if not config.is_file():
        raise InputError(f"{config.parent} has no config.yaml; a Lola run folder holds config.yaml and state.pth")
    run, settings = read_autoencoder(read_yaml(config), config)
    pairs = {
        "latent channels": (run["ae"]["lat_channels"], emulator["surrogate"]["channels"]),
        "space axes": (run["ae"]["spatial"], emulator["surrogate"]["spatial"] - 1),
    }
    if "dataset" in run:
        pairs["fields"] = (listing(run["dataset"]["fields"], 99), listing(emulator["dataset"]["fields"], 99))
    for what, (has, needed) in pairs.items():
        if has != needed:
            raise InputError(f"{path} is not this run's autoencoder: its {what} are {has}, and the run's {needed}")
    # Only warnings: upstream runs such a pair too, and folders get renamed.
    name, trained_with = run["name"], emulator["ae_run"]
    if name and trained_with and name != PurePosixPath(trained_with).name:
        log.warning("%s is the autoencoder %s, but the run was trained with %s", path, name, trained_with)
    if "dataset" in run and settings["binding"]["channels"] != channels:
        log.warning("%s was trained with other dataset.stats or transforms than the run, whose own are used", path)
    return settings["autoencoder"], _find_weights(path)


CONVERTER = Converter(
    recognises=lambda source: any(key in source.values for key in ("surrogate", "denoiser", "ae")),
    convert=convert_lola,
    options=("autoencoder", "context"),
)
