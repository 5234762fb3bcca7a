"""Walrus's released files and run folders to a simulator."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from jaxretro.backbones import blank
from jaxretro.backbones.walrus import Walrus, WalrusConfig
from jaxretro.binding import Binding
from jaxretro.converters import distributed
from jaxretro.converters.record import restored
from jaxretro.converters.table import filled
from jaxretro.converters.torch_file import read_state_dict
from jaxretro.converters.walrus_config import Run
from jaxretro.converters.walrus_keys import walrus_rows
from jaxretro.errors import InputError, listing
from jaxretro.settings import parse, read_yaml

log = logging.getLogger(__name__)

CONFIG = "extended_config.yaml"
WEIGHT_FILES = ("walrus.pt", "full_checkpoint.pt")
NESTED_UNDER = ("app", "model")


def convert_walrus(
    source: Path, context: int | None = None, jitter: bool | None = None, patch: int | Sequence[int] | None = None
) -> Walrus:
    config_path = find_config(source)
    assert config_path is not None
    run = parse(Run, read_yaml(config_path), config_path)
    binding = Binding(time_stride=run.data.module_parameters.min_dt_stride)
    values, binding = restored(config_path.parent, run.translate(context), binding, jitter=jitter, patch=patch)
    config, noise = parse(WalrusConfig, values, config_path), run.model.noise()
    weights = _find_weights(source)
    if weights != source:
        log.info("Reading %s", weights)
    if weights.is_dir():
        state = distributed.read_distributed(weights, prefix="app.model.")
    else:
        state = read_state_dict(weights, NESTED_UNDER)
    sim = blank(Walrus, config, binding, noise)
    return filled(sim, {weights: (list(walrus_rows(config, noise)), state)})


def find_config(source: Path) -> Path | None:
    """Beside the weights, or in the run folder above `checkpoints/<step>`."""
    folder = Path(os.path.normpath(source.absolute() if source.is_dir() else source.absolute().parent))
    runs = [parent.parent for parent in (folder, folder.parent) if parent.name == "checkpoints"]
    return next((run / CONFIG for run in (folder, *runs) if (run / CONFIG).is_file()), None)


def _find_weights(source: Path) -> Path:
    """A weight file or a distributed folder. A run stands for its latest checkpoint."""
    if source.is_file():
        return source.parent if source.name == distributed.INDEX else source
    checkpoints = source if source.name == "checkpoints" else source / "checkpoints"
    steps = [step for step in checkpoints.glob("step_*") if step.name.removeprefix("step_").isdecimal()]
    steps.sort(key=lambda step: -int(step.name.removeprefix("step_")))
    for folder in (source, followed(checkpoints / "last"), *steps, followed(checkpoints / "best")):
        for name in WEIGHT_FILES:
            if (folder / name).is_file():
                return folder / name
        if (folder / distributed.INDEX).is_file():
            return folder
        if any(folder.glob("*.distcp")):
            raise InputError(f"{folder} lacks its hidden file {distributed.INDEX}; was it left out of a copy?")
    raise InputError(f"{source} has no {listing(WEIGHT_FILES)} or checkpoints folder; name the weight file itself")


def followed(link: Path) -> Path:
    """Upstream's links are absolute, so in a run that was moved or copied only their last part holds."""
    return link.with_name(link.readlink().name) if link.is_symlink() else link
