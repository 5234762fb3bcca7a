"""The file that `export` leaves beside upstream's, and from which `convert` takes what upstream's config cannot say."""

import logging
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from jaxretro._util.errors import listing
from jaxretro._util.settings import parse
from jaxretro.converters.source import Source, read_json
from jaxretro.core.binding import Binding
from jaxretro.core.noise import NoiseConfig

log = logging.getLogger(__name__)

RECORD = "jaxretro.json"

Bound = TypeVar("Bound", Binding, None)


class Record(BaseModel, extra="forbid"):
    """The contents of `jaxretro.json`.

    Attributes:
        model: settings of ours that the config lacks, or holds only in part.
        binding: the fields and scales, if the same holds for them.
        noise: the settings of a noise branch that is kept in a file of its own.
        differences: how upstream's code computes something else than the simulator did.
        files: all that was written, so that overwriting deletes nothing else.
    """

    model: dict[str, Any] = {}
    binding: Binding | None = None
    noise: NoiseConfig | None = None
    differences: list[str] = []
    files: list[str] = []


def read_record(folder: Path) -> Record:
    """An empty one, for a folder that `export` did not write."""
    path = folder / RECORD
    return parse(Record, read_json(path), path) if path.is_file() else Record()


def record_folder(source: Source) -> Path:
    return source.folder if (source.folder / RECORD).is_file() else source.config.parent


def restored(
    source: Source, model: dict[str, Any], binding: Bound, **options: Any
) -> tuple[dict[str, Any], Binding | Bound]:
    """The settings and binding from upstream's config, overruled by the record, and that by the options given."""
    folder = record_folder(source)
    record = read_record(folder)
    given = {key: value for key, value in options.items() if value is not None}
    taken = [key for key, value in record.model.items() if key not in given and value != model.get(key)]
    if taken := taken + ["the fields and scales"] * (record.binding is not None):
        log.info("Taking %s from %s", listing(taken), folder / RECORD)
    return model | record.model | given, record.binding or binding
