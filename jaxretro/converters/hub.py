"""Published checkpoints on the Hugging Face hub."""

import logging
from pathlib import Path

from jaxretro.errors import InputError, listing
from jaxretro.extras import import_extra

log = logging.getLogger(__name__)

# Only these are ids, so that a mistyped path never reaches the network.
# Each has its config, and weight files of which the first that exists is taken.
_FILES = {"polymathic-ai/walrus": ("extended_config.yaml", "walrus.pt")} | {
    f"camlab-ethz/Poseidon-{size}": ("config.json", "model.safetensors", "pytorch_model.bin") for size in "TBL"
}


def locate(source: Path) -> Path:
    """The path itself if it exists, or else the folder in the hub's cache to which that id is downloaded."""
    if source.exists():
        return source
    repository = next((name for name in _FILES if name.lower() == source.as_posix().lower()), None)
    if repository is None:
        raise InputError(f"{source} does not exist, and is none of the hub ids {listing(_FILES)}")
    hub = import_extra("huggingface_hub")
    log.info("Fetching %s from the Hugging Face hub", repository)
    config, *weight_files = _FILES[repository]
    for weights in weight_files:
        try:
            folder = Path(hub.snapshot_download(repository, allow_patterns=[config, weights]))
        except Exception as error:  # the hub client and its HTTP library have many types
            reason = str(error).strip().partition("\n")[0]
            raise InputError(f"{repository} could not be downloaded: {reason}") from error
        if (folder / weights).is_file():
            return folder
    raise InputError(f"{repository} has no {' or '.join(weight_files)}")
