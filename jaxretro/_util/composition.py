"""From a config's name or file, and a user's assignments, to one mapping of settings.

A config may `extends` others, whose keys it overrides, and hold rows of settings under `datasets`, by dataset name.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import merged, override, parse, read_yaml, shipped, shipped_names

log = logging.getLogger(__name__)

_MOST_NESTED = 16


def config_names() -> list[str]:
    return [*shipped_names("train"), *(f"paper/{name}" for name in shipped_names("paper"))]


def compose(
    source: str | Mapping[str, Any], dataset: str, assignments: Sequence[str] = (), recipe: str | None = None
) -> dict[str, Any]:
    """`dataset` is the name that chooses rows. A `recipe` lies over `source`, and the assignments over both."""
    if isinstance(source, str):
        defaults = _read(source, Path(), dataset, depth=0)
    else:
        defaults = _layered(dict(source), "the defaults", None, dataset, depth=0)
    if recipe is not None:
        defaults = merged(defaults, read_recipe(recipe, dataset))
    values = override(defaults, assignments)
    accumulation, batch = defaults.get("accumulation"), values.get("batch")
    if "accumulation" not in override({}, assignments) and batch != defaults.get("batch") and accumulation:
        # A config's accumulation suits its own batch; another batch takes as much of it as divides.
        values["accumulation"] = math.gcd(*parse(list[int], [accumulation, batch], "accumulation and batch"))
    return values


def read_recipe(name: str, dataset: str) -> dict[str, Any]:
    if name not in (names := shipped_names("recipes")):
        raise InputError(f"there is no recipe {name!r}; the choices are {listing(names)}")
    return _read(f"recipes/{name}", None, dataset, depth=0)


def _read(source: str, folder: Path | None, dataset: str, depth: int) -> dict[str, Any]:
    if depth > _MOST_NESTED:
        raise InputError(f"{source} extends itself")
    # What is shipped extends only what is shipped, whatever files lie about.
    if (folder is not None or Path(source).is_absolute()) and (path := (folder or Path()) / source).is_file():
        own, folder = read_yaml(path), path.parent
    else:
        names = [name for name in (f"train/{source}", source) if name in shipped_names("")]
        if not names or names[0].split("/")[0] not in ("train", "paper", "retrofit", "recipes", "parts", "demo"):
            raise InputError(f"{source} is neither a file nor a shipped config: {listing(config_names(), 99)}")
        own, folder = shipped(names[0]), None
    return _layered(own, source, folder, dataset, depth)


def _layered(own: dict[str, Any], source: str, folder: Path | None, dataset: str, depth: int) -> dict[str, Any]:
    parents = parse(str | list[str], own.pop("extends", []), f"{source}, extends")  # type: ignore[arg-type]
    rows = parse(dict[str, dict[str, Any]], own.pop("datasets", {}), f"{source}, datasets")
    chosen = [row for pattern, row in rows.items() if fnmatch(dataset, pattern)]
    if folder is not None and dataset and rows and not chosen:
        log.warning("%s has settings for the datasets %s, but none for this one, %s", source, listing(rows), dataset)
    layers: list[Mapping[str, Any]] = [
        *(_read(parent, folder, dataset, depth + 1) for parent in ([parents] if isinstance(parents, str) else parents)),
        own,
        *chosen,
    ]
    values: dict[str, Any] = {}
    for layer in layers:
        values = merged(values, layer)
    return values
