"""The weights that Walrus's trainer saves, of a Walrus or of another network."""

import logging
from pathlib import Path

from jaxretro._util.errors import InputError, listing
from jaxretro.converters import distributed
from jaxretro.converters.source import followed, lone_weights, numbered, require_one
from jaxretro.converters.torch_file import StateDict, read_state_dict, without_prefix

log = logging.getLogger(__name__)

WEIGHT_FILES = ("walrus.pt", "walrus.safetensors", "coalesced.pth", "full_checkpoint.pt")
NESTED_UNDER = ("app", "model")


def read_weights(source: Path) -> tuple[Path, StateDict]:
    weights = _find_weights(source)
    if weights != source:
        log.info("Reading %s", weights)
    if weights.is_dir():
        return weights, distributed.read_distributed(weights, prefix="app.model.")
    state = read_state_dict(weights, NESTED_UNDER)
    for key in NESTED_UNDER:  # safetensors cannot nest, so there these may begin each key
        state = without_prefix(state, f"{key}.")
    return weights, state


def _find_weights(source: Path) -> Path:
    """A weight file or a distributed folder. A run stands for its latest checkpoint."""
    if source.is_file():
        return source.parent if source.name == distributed.INDEX else source
    checkpoints = source / "checkpoints" if (source / "checkpoints").is_dir() else source
    saved = (followed(checkpoints / "last"), *numbered(checkpoints, "step_"), followed(checkpoints / "best"))
    folders = (source, *saved, checkpoints)
    for folder in folders:
        if files := [folder / name for name in WEIGHT_FILES if (folder / name).is_file()]:
            require_one(files)
            return files[0]
        if (folder / distributed.INDEX).is_file():
            return folder
        if any(folder.glob("*.distcp")):
            raise InputError(f"{folder} lacks its hidden file {distributed.INDEX}; was it left out of a copy?")
    if weights := next(filter(None, map(lone_weights, folders)), None):
        return weights
    raise InputError(f"{source} has no weights, such as {listing(WEIGHT_FILES)}; name the weight file itself")
