"""Published checkpoints on the Hugging Face hub."""

import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxretro._util.errors import InputError, listing
from jaxretro._util.extras import import_extra
from jaxretro.converters.source import followed, lone_weights

log = logging.getLogger(__name__)


def locate(source: Path, revision: str | None, repositories: Mapping[str, Sequence[str]]) -> tuple[Path, str | None]:
    """The path itself if it exists; or else that id's weights in the hub's cache, and `<id>@<commit>`."""
    if source.name in ("best", "last") and "checkpoints" in source.absolute().parts[-3:]:
        source = followed(source)
    if source.exists():
        if revision is not None:
            raise InputError(f"{source} is on this machine, and only a hub id takes a revision")
        return source, None
    repository, (config, *weight_files) = _repository(source, repositories)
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


def _repository(source: Path, repositories: Mapping[str, Sequence[str]]) -> tuple[str, Sequence[str]]:
    """The id as the hub spells it, and its files. Only these are ids, so a mistyped path never reaches the network."""
    for name, files in repositories.items():
        start, rest = name.removesuffix("*"), r"[\w.-]+" if name.endswith("*") else ""
        if match := re.fullmatch(f"{re.escape(start)}({rest})", source.as_posix(), re.IGNORECASE):
            return start + match[1], files
    raise InputError(f"{source} does not exist, and is none of the hub ids {listing(repositories, 99)}")
