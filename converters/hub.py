"""Published checkpoints on the Hugging Face hub."""

import logging
import re
from pathlib import Path

from jaxretro._util.errors import InputError, listing
from jaxretro._util.extras import import_extra
from jaxretro.converters.source import POSEIDON_CONFIG, WALRUS_CONFIG, WEIGHT_SUFFIXES, lone_weights

log = logging.getLogger(__name__)

# Only these are ids, so that a mistyped path never reaches the network.
# Each has its config, and weight files of which the first that exists is taken: a repository may hold several formats.
_FINE_TUNE = "polymathic-ai/walrus_ft_"
_FILES = {
    "polymathic-ai/walrus": (WALRUS_CONFIG, "walrus.pt", "walrus.safetensors"),
    f"{_FINE_TUNE}*": (WALRUS_CONFIG, "coalesced.pth", "walrus.pt", *(f"*{suffix}" for suffix in WEIGHT_SUFFIXES)),
} | {f"camlab-ethz/Poseidon-{size}": (POSEIDON_CONFIG, "model.safetensors", "pytorch_model.bin") for size in "TBL"}


def locate(source: Path, revision: str | None = None) -> tuple[Path, str | None]:
    """The path itself if it exists; or else that id's weights in the hub's cache, and `<id>@<commit>`."""
    if source.exists():
        if revision is not None:
            raise InputError(f"{source} is on this machine, and only a hub id takes a revision")
        return source, None
    repository, (config, *weight_files) = _repository(source)
    hub, pinned = import_extra("huggingface_hub"), {} if revision is None else {"revision": revision}
    described = repository if revision is None else f"{repository} at revision {revision}"
    log.info("Fetching %s from the Hugging Face hub", described)
    for pattern in weight_files:
        try:
            folder = Path(hub.snapshot_download(repository, allow_patterns=[config, pattern], **pinned))
        except Exception as error:  # the hub client and its HTTP library have many types
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"{described} could not be downloaded: {reason}") from error
        weights = lone_weights(folder) if "*" in pattern else folder / pattern
        if weights is not None and weights.is_file():
            return weights, f"{repository}@{folder.name}"  # the client names a snapshot's folder by its commit
    raise InputError(f"{described} has no {' or '.join(weight_files)}")


def _repository(source: Path) -> tuple[str, tuple[str, ...]]:
    """The id as the hub spells it, and its files."""
    if match := re.fullmatch(rf"{_FINE_TUNE}([\w.-]+)", source.as_posix(), re.IGNORECASE):
        return _FINE_TUNE + match[1], _FILES[f"{_FINE_TUNE}*"]
    for name, files in _FILES.items():
        if name.lower() == source.as_posix().lower() and "*" not in name:
            return name, files
    raise InputError(f"{source} does not exist, and is none of the hub ids {listing(_FILES)}")
