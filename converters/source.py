"""Finding a checkpoint's config and weights, in the layouts that upstream's code and tutorials leave."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import read_yaml

WALRUS_CONFIG, LOLA_CONFIG, POSEIDON_CONFIG = CONFIGS = ("extended_config.yaml", "config.yaml", "config.json")
WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors", ".ckpt")
# What trainers keep beside the weights, by how its name starts.
_NOT_WEIGHTS = (".", "metadata.", "training_args.", "optimizer.", "scheduler.", "scaler.", "rng_state")


class Source(NamedTuple):
    """A checkpoint to convert.

    Attributes:
        path: the weight file or folder that was asked for.
        config: a config that was found for it. When no family has recognised any, it is `path` itself.
        values: what the config holds, if there is one.
    """

    path: Path
    config: Path
    values: dict[str, Any]

    @property
    def folder(self) -> Path:
        return _folder(self.path)


def find_configs(path: Path, config: Path | None, other_names: Sequence[str]) -> list[Path]:
    """The one that was named, or else those around the weights, nearest first."""
    if config is None:
        candidates = [*_candidates(path), *(_folder(path) / name for name in other_names)]
    elif config.exists():
        candidates = [config / name for name in (*CONFIGS, *other_names)] if config.is_dir() else [config]
    else:
        raise InputError(f"the config {config} does not exist")
    return list(filter(Path.is_file, candidates))


def named_weights(folder: Path, names: Sequence[str]) -> Path | None:
    """The first of these files that the folder has."""
    return next(filter(Path.is_file, (folder / name for name in names)), None)


def lone_weights(folder: Path) -> Path | None:
    """The folder's weight file, whatever it is called. Files of one stem hold the same weights in several formats."""
    files = [file for suffix in WEIGHT_SUFFIXES for file in sorted(folder.glob(f"*{suffix}")) if file.is_file()]
    files = [file for file in files if not file.name.startswith(_NOT_WEIGHTS)]
    require_one(files)
    return files[0] if files else None


def require_one(files: Sequence[Path]) -> None:
    if len({file.stem for file in files}) > 1:
        raise InputError(f"{files[0].parent} holds {listing(file.name for file in files)}; name the one to convert")


def numbered(folder: Path, prefix: str) -> list[Path]:
    """The subfolders named by the prefix and a number, highest first."""
    found = [each for each in folder.glob(f"{prefix}*") if each.name.removeprefix(prefix).isdecimal()]
    return sorted(found, key=lambda each: -int(each.name.removeprefix(prefix)))


def followed(link: Path) -> Path:
    """Walrus's links are absolute, so in a run that was moved or copied only their last part holds."""
    return link.with_name(link.readlink().name) if link.is_symlink() else link


def _folder(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def _candidates(path: Path) -> Iterator[Path]:
    # Links stay unresolved: the hub's cache keeps each file elsewhere, under its hash.
    folder = Path(os.path.normpath(_folder(path).absolute()))
    yield from (_folder(path) / name for name in CONFIGS)
    # Walrus's runs keep weights in checkpoints/[<name>/]<step>, and its tutorial has configs/ beside checkpoints/.
    runs = [each.parent for each in (folder, *folder.parents)[:3] if each.name == "checkpoints"]
    for run in (folder, *runs):
        yield from (run / WALRUS_CONFIG, run / "configs" / WALRUS_CONFIG)
    # Poseidon's trainer writes into the run folder only when it has finished.
    yield from (step / POSEIDON_CONFIG for step in numbered(path, "checkpoint-")[:1])


def read_values(path: Path) -> dict[str, Any]:
    values = read_json(path) if path.suffix == ".json" else read_yaml(path)
    return values if isinstance(values, dict) else {}


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None
