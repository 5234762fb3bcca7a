"""Checkpoints: a folder with `model.json`, which describes the simulator, and its arrays in Orbax's format."""

import json
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxretro._util.errors import InputError, listing
from jaxretro._util.files import claim, require_free, require_space, staged
from jaxretro._util.partials import contents, sweep
from jaxretro._util.settings import parse, settings, unparse
from jaxretro.core.binding import Binding
from jaxretro.core.calibration import Calibration
from jaxretro.core.family import family_of, find_family
from jaxretro.core.noise import NoiseConfig
from jaxretro.core.simulator import Simulator
from jaxretro.core.tuning import Precision
from jaxretro.core.weights import Arrays, named_arrays, require_plain, shapes_of, with_arrays
from jaxretro.layers.building import blank, deciding_attributes, require_as_built
from jaxretro.layers.modulation import blank_branch

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
DESCRIPTION = "model.json"
#: A run folder keeps its checkpoints here, each named by its step.
CHECKPOINTS = "checkpoints"
#: A file in a run folder, which names the checkpoint with the lowest validation loss.
BEST = "best"
WEIGHTS, OPTIMIZER = "weights", "optimizer"
PARTS = DESCRIPTION, WEIGHTS, OPTIMIZER
# Orbax takes a path for a pattern, and TensorStore refuses or rewrites some names.
_PLAIN_PATH = re.compile(r"(?!.*__lock)[\w/. -]+", re.ASCII)
_CHUNK_BYTES = 2**26  # a write holds a copy of each chunk that is under way
_INDEX_BYTES = 2**13  # per array, at most


@settings
class Description:
    """All of a simulator but its arrays. A user's own model has no family and no config, but its `attributes`."""

    format_version: int
    family: str | None
    config: dict[str, Any] | None
    binding: Binding
    noise: NoiseConfig | None
    precision: Precision
    hub_commit: str | None = None
    attributes: dict[str, str] | None = None
    calibration: Calibration | None = None


def save(sim: Simulator, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Writes a checkpoint, whole or not at all. `overwrite` replaces an earlier checkpoint, and nothing else."""
    earlier = require_writable(Path(path), overwrite)
    require_plain(sim)
    if family_of(sim):  # it is opened from its config alone
        require_as_built(sim)
    with staged(Path(path), earlier) as draft:
        write_simulator(sim, draft)


def load(path: str | os.PathLike[str], *, like: Simulator | None = None) -> Simulator:
    """Opens a checkpoint, or a run folder's latest. A model of your own takes its structure from `like`."""
    sim = load_on_host(path, like=like)
    arrays, sim = named_arrays(sim), shapes_of(sim)
    # One at a time, since a CPU would otherwise hold all of them twice.
    return with_arrays(sim, {name: jax.device_put(arrays.pop(name)).block_until_ready() for name in list(arrays)})


def load_on_host(path: str | os.PathLike[str], *, like: Simulator | None = None) -> Simulator:
    folder = find_checkpoint(Path(path))
    description = read_description(folder / DESCRIPTION)
    sim = described(description, folder) if like is None else shapes_of(like)
    sim.binding, sim.hub_commit = description.binding, description.hub_commit
    if not sim.is_probabilistic:
        sim = blank_branch(sim, description.noise)
    if like is not None:
        _require_like(sim, description, folder)
    arrays = read_arrays(folder / WEIGHTS, named_arrays(sim))
    return with_arrays(sim, arrays).with_precision(description.precision).with_calibration(description.calibration)


def _require_like(like: Simulator, description: Description, folder: Path) -> None:
    """Weights of the right shapes would compute something else under other settings."""
    if family_of(like) not in (None, description.family):
        raise InputError(
            f"{folder} holds {description.family or 'a model of your own'}, and not a plain {family_of(like)}"
        )
    if like.noise_config != description.noise:
        raise InputError(f"{folder} has other noise than the model given: {description.noise or 'none'}")
    stored = deciding_attributes(described(description, folder)) if description.family else description.attributes or {}
    given = deciding_attributes(like)
    # Only those that both have, since code gains and loses attributes.
    if differing := sorted((key for key in stored if given.get(key, stored[key]) != stored[key]), key=len):
        differences = (f"its {key} is {stored[key]}, not {given[key]}" for key in differing)
        raise InputError(f"{folder} belongs to another model: {listing(differences, 3)}")


def require_writable(path: Path, overwrite: bool) -> list[Path]:
    return claim(path, overwrite, "a checkpoint", _earlier_checkpoint)


def _earlier_checkpoint(path: Path) -> list[Path]:
    entries = contents(path) if path.is_dir() else []
    named_as_ours = [entry.name for entry in entries] == [DESCRIPTION, WEIGHTS]
    if not named_as_ours or not (_is_described(path) or (path / WEIGHTS / "_METADATA").exists()):
        require_free(path)
    return entries


def find_checkpoint(path: Path) -> Path:
    sweep(path)  # finishes a replacement that was killed
    if (path / DESCRIPTION).is_file():
        return path
    if path.name == BEST and path.is_file() and saved_steps(path.parent):
        return find_checkpoint(path.parent / CHECKPOINTS / Path(path.read_text(encoding="utf-8").strip()).name)
    if steps := step_folders(path):
        latest = max(saved_steps(path), default=max(steps))
        if latest < max(steps):
            log.warning("%s is damaged, so step %d stands for the run", steps[max(steps)], latest)
        return steps[latest]
    if not path.exists():
        raise InputError(f"{path} does not exist")
    raise InputError(
        f"{path} is neither a jaxretro checkpoint nor a run that has saved one; "
        "PyTorch weights go through `jaxretro convert` first"
    )


def step_folders(run: Path) -> dict[int, Path]:
    """A run's checkpoints, whole or damaged."""
    folders = (part.parent for part in run.glob(f"{CHECKPOINTS}/*/*") if part.name in PARTS)
    return {int(folder.name): folder for folder in folders if folder.name.isdecimal()}


def saved_steps(run: Path) -> list[int]:
    return sorted(step for step, folder in step_folders(run).items() if _is_described(folder))


def _is_described(folder: Path) -> bool:
    with suppress(FileNotFoundError, ValueError, TypeError):
        return "format_version" in json.loads((folder / DESCRIPTION).read_bytes())
    return False


def is_whole(folder: Path, with_optimizer: bool) -> bool:
    """Reads every array, since nothing less finds a file that was cut short."""
    with suppress(InputError):
        for name in (WEIGHTS, OPTIMIZER) if with_optimizer else (WEIGHTS,):
            read_arrays(folder / name, _stored_shapes(folder / name))
        return _is_described(folder)
    return False


def describe(sim: Simulator) -> Description:
    family = family_of(sim)
    return Description(
        format_version=FORMAT_VERSION,
        family=family,
        config=unparse(sim.config) if family else None,  # type: ignore[attr-defined]
        binding=sim.binding,
        noise=sim.noise_config,
        precision=sim.precision,
        hub_commit=sim.hub_commit,
        calibration=sim.calibration,
        attributes=None if family else deciding_attributes(sim),
    )


def write_simulator(sim: Simulator, folder: Path) -> None:
    folder.mkdir()
    write_arrays(folder / WEIGHTS, named_arrays(sim))
    write_description(describe(sim), folder / DESCRIPTION)


def write_description(description: Description, path: Path) -> None:
    values = unparse(description)
    if description.calibration is None:  # earlier releases refuse a key that they do not know
        del values["calibration"]
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
    read_description(path)


def write_arrays(folder: Path, arrays: Arrays) -> None:
    # Orbax would find this out late, and in many tracebacks.
    require_space(folder.parent, sum(array.nbytes + _INDEX_BYTES for array in arrays.values()))
    chunked = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    try:
        with _checkpointer() as checkpointer, _plainly_named(folder) as path:
            checkpointer.save(path, ocp.args.PyTreeSave(arrays, chunked, _CHUNK_BYTES))
    except ValueError as error:  # how TensorStore reports the system's errors, such as a quota
        code = re.search(r"(?:os_error_code='|OS error )(\d+)", str(error))
        raise OSError(f"a checkpoint could not be written: {os.strerror(int(code[1])) if code else error}") from error
    if _stored_shapes(folder).keys() != arrays.keys():  # before it takes the place of a good one
        raise OSError(f"a checkpoint could not be written: {folder} lacks some of its arrays")


def read_arrays(folder: Path, like: Arrays) -> Arrays:
    """Reads to the host arrays of exactly the names and shapes of `like`, whatever devices wrote them."""
    with _reading(folder) as (checkpointer, path):
        on_host = dict.fromkeys(like, ocp.RestoreArgs(restore_type=np.ndarray))
        arrays = checkpointer.restore(path, ocp.args.PyTreeRestore(like, restore_args=on_host))
    if wrong := [name for name in like if arrays[name].shape != like[name].shape]:
        raise InputError(f"{folder} belongs to another model: the shapes of {listing(wrong)} differ")
    return arrays


def _stored_shapes(folder: Path) -> Arrays:
    """Opens each array, and reads none."""
    with _reading(folder) as (checkpointer, path):
        stored = checkpointer.metadata(path).item_metadata.tree
        return {name: jax.ShapeDtypeStruct(array.shape, array.dtype) for name, array in stored.items()}


@contextmanager
def _reading(folder: Path) -> Iterator[tuple[ocp.Checkpointer, Path]]:
    with _checkpointer() as checkpointer, _plainly_named(folder) as path:
        try:
            yield checkpointer, path
        except (MemoryError, PermissionError):
            raise
        except Exception as error:  # Orbax and TensorStore report damage with many types
            raise InputError(f"{folder} is damaged or belongs to another model: {str(error)[:300]!r}") from error


@contextmanager
def _plainly_named(folder: Path) -> Iterator[Path]:
    """A path to the folder that Orbax takes literally: through a link, if need be."""
    folder = folder.parent.resolve() / folder.name
    if _PLAIN_PATH.fullmatch(str(folder)):
        yield folder
        return
    with tempfile.TemporaryDirectory(dir=None if _PLAIN_PATH.fullmatch(tempfile.gettempdir()) else "/tmp") as links:
        (link := Path(links, "checkpoint")).symlink_to(folder.parent)
        yield link / folder.name


def _checkpointer() -> ocp.Checkpointer:
    # Arrays are whole on the host, so of several processes each reads or writes without the others.
    alone = ocp.options.MultiprocessingOptions(primary_host=jax.process_index(), active_processes={jax.process_index()})
    # Weights hardly compress, and trying takes most of the time.
    handler = ocp.PyTreeCheckpointHandler(use_compression=False, multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def read_description(path: Path) -> Description:
    try:
        values = json.loads(path.read_bytes())
        version = values["format_version"]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged, or is not from jaxretro") from None
    if version != FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, and this release reads {FORMAT_VERSION}; upgrade jaxretro"
        )
    return parse(Description, values, path)


def described(description: Description, folder: Path) -> Simulator:
    if description.family is None:
        raise InputError(f"{folder} holds a model of no family; open it with load(path, like=model)")
    try:
        family = find_family(description.family)
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None
    config = family.parse(description.config, folder / DESCRIPTION)
    sim = blank(family.simulator, config, description.binding, description.noise)
    return sim.with_calibration(description.calibration)
