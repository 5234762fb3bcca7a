"""A simulator to a folder that upstream's code loads."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

import jax

from jaxretro import checkpoint
from jaxretro._util.errors import InputError, listing
from jaxretro._util.extras import import_extra
from jaxretro._util.files import claim, require_free, require_space, staged
from jaxretro._util.partials import contents
from jaxretro._util.settings import unparse, write_yaml
from jaxretro.converters.branch import CODE, DESCRIPTION, NOISE, EnsemblePlan, branch_rows
from jaxretro.converters.record import RECORD, Record, read_record
from jaxretro.converters.table import Row, as_state_dict
from jaxretro.converters.torch_file import on_disk, write_state_dict
from jaxretro.core.binding import Binding
from jaxretro.core.family import family_of, find_family
from jaxretro.core.simulator import Simulator
from jaxretro.core.weights import Arrays, named_arrays, with_arrays
from jaxretro.layers.building import blank

log = logging.getLogger(__name__)


class WeightFile(NamedTuple):
    """A PyTorch or safetensors file of an export.

    Attributes:
        table: where each of its tensors comes from.
        nested_under: the keys under which a PyTorch file keeps them.
        prepare: turns our arrays into those that the table names, where upstream holds the model in another form.
    """

    table: Sequence[Row]
    nested_under: tuple[str, ...] = ()
    prepare: Callable[[Arrays], Arrays] = dict


@dataclass
class ExportPlan:
    """What a family's exporter gives for `(sim, out)`. It reads no weights, so refusals come before any reading.

    Attributes:
        weights: the weight files, by their paths within `out`.
        configs: likewise, the contents of YAML and JSON files.
        links: likewise, the targets of links to folders.
        model: settings of ours that the configs lack, which `jaxretro.json` then keeps.
        binding: the fields and scales, if the same holds for them.
        differences: how upstream's code would compute something else.
        lost_with_noise: further differences, which count only if a noise branch was left out.
        arguments: what upstream takes with each call, and so the user has to pass.
        ensemble: where PyTorch's code has no place for the noise, the hooks by which `ensemble.py` adds it.
    """

    weights: dict[str, WeightFile]
    configs: dict[str, dict[str, Any]]
    links: dict[str, str] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)
    binding: Binding | None = None
    differences: list[str] = field(default_factory=list)
    lost_with_noise: list[str] = field(default_factory=list)
    arguments: str | None = None
    ensemble: EnsemblePlan | None = None


Exporter = Callable[[Any, Path], ExportPlan]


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
    earlier = claim(out, overwrite, "an export", _earlier_export)
    plan, sim, read_arrays = planned(source, out.resolve(), allow_differences, without_noise)
    with staged(out, earlier) as draft:
        size = sum(max(4, array.dtype.itemsize) * array.size for array in jax.tree.leaves(sim))
        require_space(draft.parent, 2 * size, "an export and its scratch copy")
        _write_configs(plan, sim, draft)
        _write_weights(plan, sim, read_arrays, draft)
    if plan.arguments:
        log.info("In upstream's code, pass %s", plan.arguments)


def planned(
    source: Simulator | str | os.PathLike[str], out: Path, allow_differences: bool, without_noise: bool = False
) -> tuple[ExportPlan, Simulator, Callable[[], Arrays]]:
    """The plan, the simulator or only its shapes, and a way to its arrays."""
    exporter, whole, read_arrays = _open(source)
    sim = _backbone(whole) if without_noise else whole
    plan = exporter(sim, out)
    if without_noise and whole.is_probabilistic:
        plan.differences.extend(plan.lost_with_noise)
    if plan.differences and not allow_differences:
        raise InputError(
            f"upstream's code would not compute what this simulator does: {'; and '.join(plan.differences)}. "
            "To export it even so, pass --allow-differences or allow_differences=True"
        )
    import_extra("torch")
    for difference in plan.differences:
        log.warning("%s", difference)
    if whole.calibration and (cause := _against_calibration(plan, sim)):
        log.warning("The calibration is left behind, so the members have the network's own spread: %s", cause)
        sim = sim.with_calibration(None)
    if plan.ensemble and plan.ensemble.hooks:
        plan.weights[NOISE] = WeightFile(list(branch_rows(sim)))
    return plan, sim, read_arrays


def described(plan: ExportPlan, sim: Simulator, arrays: Arrays) -> dict[str, Any]:
    """The contents of `ensemble.json`."""
    assert plan.ensemble is not None
    name, file = next(iter(plan.weights.items()))
    return {"weights": name, "nested_under": file.nested_under} | plan.ensemble.describe(with_arrays(sim, arrays))


def _against_calibration(plan: ExportPlan, sim: Simulator) -> str | None:
    if sim.calibration is None:
        return "it goes with the noise branch"
    if plan.ensemble is None or plan.ensemble.fields is None:
        return "upstream's code makes this model's rollouts"
    if sim.calibration.perturbation or sim.calibration.symmetries:
        return f"it is for ensembles with {sim.calibration.sampling}, and in PyTorch members differ only in their noise"
    return None


def _earlier_export(out: Path) -> list[Path]:
    if not (out / RECORD).is_file():
        require_free(out)
        return []
    files = [out / name for name in (RECORD, *read_record(out).files)]
    files += out.glob(f"__pycache__/{Path(CODE).stem}.*.pyc")  # Python's, from importing it
    ours = {*files, *(file.parent for file in files)}
    found = [path for entry in contents(out) for path in [entry, *([] if entry.is_symlink() else entry.rglob("*"))]]
    if others := sorted(path.relative_to(out) for path in found if path not in ours):
        raise InputError(f"{out} holds {listing(others, 3)} besides an export; choose another path, or remove it")
    return contents(out)


def _open(source: Simulator | str | os.PathLike[str]) -> tuple[Exporter, Simulator, Callable[[], Arrays]]:
    """Its family's exporter, the simulator or only its shapes, and a way to its arrays."""
    if isinstance(source, Simulator):
        return _exporter_of(family_of(source), type(source).__name__), source, lambda: named_arrays(source)
    folder = checkpoint.find_checkpoint(Path(source))
    description = checkpoint.read_description(folder / checkpoint.DESCRIPTION)
    exporter = _exporter_of(description.family, f"the model in {folder}")
    return exporter, checkpoint.described(description, folder), lambda: named_arrays(checkpoint.load_on_host(folder))


def _exporter_of(family: str | None, model: str) -> Exporter:
    if family is None:
        raise InputError(f"{model} is of no family, so there is no PyTorch code to export it for")
    if (name := find_family(family).exporter) is None:
        raise InputError(f"{model} is of the family {family}, which has no exporter")
    return resolve_name(name)


def _backbone(sim: Any) -> Simulator:
    if sim.is_probabilistic and sim.noise_config is None:
        raise InputError("a diffusion model has no noise branch to leave out")
    return blank(type(sim), sim.config, sim.binding, None)


def _write_weights(plan: ExportPlan, sim: Simulator, read_arrays: Callable[[], Arrays], folder: Path) -> None:
    arrays = read_arrays()
    if plan.ensemble:
        _write_json(folder / DESCRIPTION, described(plan, sim, arrays))
        shutil.copyfile(Path(__file__).with_name(CODE), folder / CODE)
    tensors = {
        name: on_disk(as_state_dict(file.table, file.prepare(arrays)), folder.parent)
        for name, file in plan.weights.items()
    }
    del arrays  # makes room for the pages that the writers touch
    for name, file in plan.weights.items():
        write_state_dict(folder / name, tensors[name], file.nested_under)


def _write_configs(plan: ExportPlan, sim: Simulator, folder: Path) -> None:
    files = [*plan.weights, *plan.configs, *plan.links, *((CODE, DESCRIPTION) if plan.ensemble else ())]
    noise = sim.noise_config if plan.ensemble else None
    record = Record(model=plan.model, binding=plan.binding, noise=noise, differences=plan.differences, files=files)
    for name in (RECORD, *files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name, values in (plan.configs | {RECORD: unparse(record)}).items():
        if name.endswith(".json"):
            _write_json(folder / name, values)
        else:
            write_yaml(folder / name, values)
    for name, target in plan.links.items():
        (folder / name).symlink_to(target, target_is_directory=True)


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
