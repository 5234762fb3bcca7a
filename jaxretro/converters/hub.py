"""Published checkpoints on the Hugging Face hub."""

import logging
from pathlib import Path

from jaxretro.converters.extra import import_extra
from jaxretro.errors import InputError, listing

log = logging.getLogger(__name__)

# Only these are ids, so that a mistyped path never reaches the network.
_FILES = {"polymathic-ai/walrus": ("extended_config.yaml", "walrus.pt")}


def locate(source: Path) -> Path:
    """The path itself if it exists, or else the folder in the hub's cache to which that id is downloaded."""
    if source.exists():
        return source
    repository = next((name for name in _FILES if name.lower() == source.as_posix().lower()), None)
    if repository is None:
        raise InputError(f"{source} does not exist, and is none of the hub ids {listing(_FILES)}")
    hub = import_extra("huggingface_hub")
    log.info("Fetching %s from the Hugging Face hub", repository)
    try:
        return Path(hub.snapshot_download(repository, allow_patterns=list(_FILES[repository])))
    except Exception as error:  # the hub client and its HTTP library have many types
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{repository} could not be downloaded: {reason}") from error
