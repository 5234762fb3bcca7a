"""Checkpoints: a folder with `model.json`, which describes the simulator, and its arrays in Orbax's format."""

import json
import os
import re
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from jaxretro.backbones import FAMILIES, blank
from jaxretro.binding import Binding
from jaxretro.errors import InputError, listing
from jaxretro.files import require_free, require_space, staged
from jaxretro.layers.precision import Precision
from jaxretro.noise import NoiseConfig, blank_branch
from jaxretro.settings import parse, settings, unparse
from jaxretro.simulator import Simulator
from jaxretro.weights import Arrays, named_arrays, require_plain, shapes_of, with_arrays

FORMAT_VERSION = 1
DESCRIPTION = "model.json"
#: A run folder keeps its checkpoints here, each named by its step.
CHECKPOINTS = "checkpoints"
#: A file in a run folder, which names the checkpoint with the lowest validation loss.
BEST = "best"
_CHUNK_BYTES = 2**26  # a write holds a copy of each chunk that is under way
_INDEX_BYTES = 2**13  # per array, at most


@settings
class Description:
    """All of a simulator but its arrays. A user's own model has no family and no config."""

    format_version: int
    family: str | None
    config: dict[str, Any] | None
    binding: Binding
    noise: NoiseConfig | None
    precision: Precision
    hub_commit: str | None = None


def save(sim: Simulator, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Writes a checkpoint, whole or not at all. `overwrite` replaces an earlier checkpoint, and nothing else."""
    require_writable(Path(path), overwrite)
    require_plain(sim)
    with staged(Path(path)) as draft:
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
    arrays = read_arrays(folder / "weights", named_arrays(sim))
    return with_arrays(sim, arrays).with_precision(description.precision)


def require_writable(path: Path, overwrite: bool) -> None:
    ours = path.is_dir() and {entry.name for entry in path.iterdir()} == {DESCRIPTION, "weights"}
    if ours and not overwrite:
        raise InputError(f"{path} already holds a checkpoint; to replace it, pass --overwrite or overwrite=True")
    if not ours:
        require_free(path)


def find_checkpoint(path: Path) -> Path:
    if (path / DESCRIPTION).is_file():
        return path
    if path.name == BEST and path.is_file() and saved_steps(path.parent):
        return find_checkpoint(path.parent / CHECKPOINTS / Path(path.read_text(encoding="utf-8").strip()).name)
    if steps := saved_steps(path):
        return path / CHECKPOINTS / str(steps[-1])
    if not path.exists():
        raise InputError(f"{path} does not exist")
    raise InputError(
        f"{path} is neither a jaxretro checkpoint nor a run that has saved one; "
        "PyTorch weights go through `jaxretro convert` first"
    )


def saved_steps(run: Path) -> list[int]:
    folders = (description.parent for description in run.glob(f"{CHECKPOINTS}/*/{DESCRIPTION}"))
    return sorted(int(folder.name) for folder in folders if folder.name.isdecimal())


def describe(sim: Simulator) -> Description:
    return Description(
        format_version=FORMAT_VERSION,
        family=sim.family,
        config=None if sim.family is None else unparse(sim.config),  # type: ignore[attr-defined]
        binding=sim.binding,
        noise=sim.noise_config,
        precision=sim.precision,
        hub_commit=sim.hub_commit,
    )


def write_simulator(sim: Simulator, folder: Path) -> None:
    folder.mkdir()
    write_arrays(folder / "weights", named_arrays(sim))
    (folder / DESCRIPTION).write_text(json.dumps(unparse(describe(sim)), indent=2) + "\n", encoding="utf-8")


def write_arrays(folder: Path, arrays: Arrays) -> None:
    # Orbax would find this out late, and in many tracebacks.
    require_space(folder.parent, sum(array.nbytes + _INDEX_BYTES for array in arrays.values()))
    chunked = dict.fromkeys(arrays, ocp.SaveArgs(chunk_byte_size=_CHUNK_BYTES))
    try:
        with _checkpointer() as checkpointer:
            checkpointer.save(folder.absolute(), ocp.args.PyTreeSave(arrays, chunked, _CHUNK_BYTES))
    except ValueError as error:  # how TensorStore reports the system's errors, such as a quota
        code = re.search(r"(?:os_error_code='|OS error )(\d+)", str(error))
        raise OSError(f"a checkpoint could not be written: {os.strerror(int(code[1])) if code else error}") from error


def read_arrays(folder: Path, like: Arrays) -> Arrays:
    """Reads to the host arrays of exactly the names and shapes of `like`, whatever devices wrote them."""
    try:
        with _checkpointer() as checkpointer:
            on_host = dict.fromkeys(like, ocp.RestoreArgs(restore_type=np.ndarray))
            arrays = checkpointer.restore(folder.absolute(), ocp.args.PyTreeRestore(like, restore_args=on_host))
    except Exception as error:  # Orbax and TensorStore report damage with many types
        raise InputError(f"{folder} is damaged or belongs to another model: {str(error)[:300]!r}") from error
    if wrong := [name for name in like if arrays[name].shape != like[name].shape]:
        raise InputError(f"{folder} belongs to another model: the shapes of {listing(wrong)} differ")
    return arrays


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
    if description.family not in FAMILIES:
        raise InputError(f"{folder} holds a model that is not built in; open it with load(path, like=model)")
    cls, config_type = FAMILIES[description.family]
    config = parse(config_type, description.config, folder / DESCRIPTION)
    return blank(cls, config, description.binding, description.noise)
