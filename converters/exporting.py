"""A simulator to a folder that upstream's code loads."""

import json
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxretro import checkpoint
from jaxretro._util.errors import InputError, listing
from jaxretro._util.extras import import_extra
from jaxretro._util.files import require_free, require_place, require_space, staged
from jaxretro._util.partials import contents
from jaxretro._util.settings import unparse, write_yaml
from jaxretro.converters.lola_export import plan_autoencoder, plan_lola
from jaxretro.converters.plan import Plan
from jaxretro.converters.poseidon_export import lost_with_the_noise, plan_poseidon
from jaxretro.converters.record import RECORD, Record, read_record
from jaxretro.converters.table import as_state_dict
from jaxretro.converters.torch_writer import write_state_dict
from jaxretro.converters.walrus_export import plan_walrus
from jaxretro.core.family import family_of
from jaxretro.core.simulator import Simulator
from jaxretro.core.weights import Arrays, named_arrays
from jaxretro.layers.building import blank

log = logging.getLogger(__name__)

# Each takes the simulator, of which it reads no weights, and the folder's final path.
_PLANNERS: dict[str | None, Callable[[Any, Path], Plan]] = {
    "lola": plan_lola,
    "lola_autoencoder": plan_autoencoder,
    "lola_diffusion": plan_lola,
    "poseidon": plan_poseidon,
    "walrus": plan_walrus,
}


def export(
    source: Simulator | str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    allow_differences: bool = False,
    without_noise: bool = False,
    overwrite: bool = False,
) -> None:
    """Writes weights and config in upstream's layout, whole or not at all.

    Args:
        source: a simulator, a checkpoint, or a run folder for its latest.
        out: the folder to write.
        allow_differences: export even though upstream's code would compute something else, and warn of how.
        without_noise: leave the noise branch out.
        overwrite: replace an earlier export, and nothing else.
    """
    out = Path(out)
    earlier = _require_writable(out, overwrite)
    sim, read_arrays = _open(source)
    lost = lost_with_the_noise(sim) if without_noise else []
    if without_noise:
        sim = _backbone(sim)
    plan = _PLANNERS[family_of(sim)](sim, out.resolve())
    plan.differences.extend(lost)
    if plan.differences and not allow_differences:
        raise InputError(
            f"upstream's code would not compute what this simulator does: {'; and '.join(plan.differences)}. "
            "To export it even so, pass --allow-differences or allow_differences=True"
        )
    import_extra("torch")
    with staged(out, earlier) as draft:
        require_space(draft.parent, sum(4 * array.size for array in jax.tree.leaves(sim)))
        _write_configs(plan, draft)
        arrays = read_arrays()
        for name, file in plan.weights.items():
            write_state_dict(draft / name, as_state_dict(file.table, file.prepare(arrays)), file.nested_under)
    for difference in plan.differences:
        log.warning("%s", difference)
    if plan.arguments:
        log.info("In upstream's code, pass %s", plan.arguments)


def _require_writable(out: Path, overwrite: bool) -> list[Path]:
    """Gives what a new export would replace."""
    require_place(out)
    if not (out / RECORD).is_file():
        require_free(out)
        return []
    files = [out / name for name in (RECORD, *read_record(out).files)]
    ours = {*files, *(file.parent for file in files)}
    found = [path for entry in contents(out) for path in [entry, *([] if entry.is_symlink() else entry.rglob("*"))]]
    if others := sorted(path.relative_to(out) for path in found if path not in ours):
        raise InputError(f"{out} holds {listing(others, 3)} besides an export; choose another path, or remove it")
    if not overwrite:
        raise InputError(f"{out} already holds an export; to replace it, pass --overwrite or overwrite=True")
    return contents(out)


def _open(source: Simulator | str | os.PathLike[str]) -> tuple[Simulator, Callable[[], Arrays]]:
    """The simulator or only its shapes, and a way to its arrays."""
    if isinstance(source, Simulator):
        _require_built_in(family_of(source), type(source).__name__)
        return source, lambda: named_arrays(source)
    folder = checkpoint.find_checkpoint(Path(source))
    description = checkpoint.read_description(folder / checkpoint.DESCRIPTION)
    _require_built_in(description.family, f"the model in {folder}")
    return checkpoint.described(description, folder), lambda: named_arrays(checkpoint.load_on_host(folder))


def _require_built_in(family: str | None, name: str) -> None:
    if family not in _PLANNERS:
        raise InputError(f"{name} is no Walrus, Lola or Poseidon, so there is no PyTorch code to export it for")


def _backbone(sim: Any) -> Simulator:
    if sim.is_probabilistic and sim.noise_config is None:
        raise InputError("a diffusion model has no noise branch to leave out")
    return blank(type(sim), sim.config, sim.binding, None)


def _write_configs(plan: Plan, folder: Path) -> None:
    files = [*plan.weights, *plan.configs, *plan.links]
    record = Record(model=plan.model, binding=plan.binding, differences=plan.differences, files=files)
    folder.mkdir()
    for name, values in (plan.configs | {RECORD: unparse(record)}).items():
        if name.endswith(".json"):
            (folder / name).write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
        else:
            write_yaml(folder / name, values)
    for name, target in plan.links.items():
        (folder / name).symlink_to(target, target_is_directory=True)
