"""Describing a checkpoint, a run or a dataset in a few lines."""

import json
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from jaxretro import checkpoint
from jaxretro._util.errors import InputError, by, listing
from jaxretro._util.settings import read_yaml
from jaxretro.core.cells import cell_widths
from jaxretro.core.family import nearest_family
from jaxretro.core.origins import DESCRIPTION
from jaxretro.core.scales import FILE
from jaxretro.core.weights import describe_parameters
from jaxretro.data.audit import audit
from jaxretro.data.augmentation import describe_symmetries
from jaxretro.data.dataset import Dataset, splits_of
from jaxretro.data.reading.folders import left_out
from jaxretro.data.reading.layout import PLAIN
from jaxretro.data.statistics import read_statistics
from jaxretro.data.symmetry_check import contradictions
from jaxretro.training.run_folder import count_skipped, read_metrics, validation_losses

_ALL, _SAMPLED = 10**6, 100


class Problem(str):
    """A line that reports something wrong, so that a caller can tell it from those that describe."""


def inspect_path(path: Path, with_audit: bool) -> Iterator[str]:
    if (path / checkpoint.DESCRIPTION).is_file() or checkpoint.saved_steps(path) or path.name == checkpoint.BEST:
        yield from _describe_checkpoint(checkpoint.find_checkpoint(path))
        if checkpoint.saved_steps(path):
            yield from _describe_run(path)
        return
    if path.suffix in (".pt", ".pth", ".bin", ".safetensors"):
        raise InputError(f"{path} holds PyTorch weights; they go through `jaxretro convert` first")
    splits = splits_of(path)
    for split, data in splits.items():
        yield from _describe_data(split, data)
    first = next(iter(splits.values()))
    read = [file for data in splits.values() for file in data.paths]
    for other in left_out(first.origin.source.path, read):
        yield (
            f"Left out, as it is no split: {other}"
            if other.is_dir() and first.origin.source.splits
            else f"Left out: {other}"
        )
    count, problems = 0, chain(_check_statistics(first), _check_symmetries(first, with_audit))
    for count, problem in enumerate(chain(problems, audit(splits) if with_audit else ()), 1):  # noqa: B007
        yield Problem(f"Problem: {problem}")
    if with_audit:
        yield f"Audit: {count or 'no'} problem{'' if count == 1 else 's'} found"


def _check_statistics(data: Dataset) -> Iterator[str]:
    if path := data.origin.statistics_file:
        try:
            read_statistics(path, data.origin.fields)
        except InputError as error:
            yield str(error)


def _check_symmetries(data: Dataset, by_reading: bool) -> Iterator[str]:
    try:
        yield from contradictions(data) if by_reading and data.origin.symmetries else ()
    except InputError as error:
        yield f"the symmetries cannot be checked: {error}"


def _describe_checkpoint(folder: Path) -> Iterator[str]:
    """Reads no weights."""
    description = checkpoint.read_description(folder / checkpoint.DESCRIPTION)
    binding, noise = description.binding, description.noise
    yield f"{folder}: {description.family or 'a model of your own'}, in {description.precision}"
    if description.hub_commit:
        yield f"  From the hub: {description.hub_commit}"
    yield f"  Noise: {f'{noise.features} features, blocks {noise.blocks}' if noise else 'none (deterministic)'}"
    fields = "bare arrays, by position" if binding.by_position else listing(binding.names, _ALL)
    yield f"  Fields: {fields if binding.channels else 'those of the data that it meets'}"
    yield f"  Constant fields: {listing(binding.of_constants.names, _ALL)}"
    yield f"  Time stride: {binding.time_stride}" + (f"; grid: {by(binding.grid)}" if binding.grid else "")
    unit = f" {binding.time_unit}" if binding.step and binding.time_unit else ""
    yield f"  Interval between frames: {binding.interval or 'not recorded'}{unit}"
    yield f"  Calibration: {description.calibration or 'none'}"
    if description.family:
        sim = checkpoint.described(description, folder)
        yield f"  Frames given: {sim.history_length}"
        yield f"  Parameters: {describe_parameters(sim)}"
        settings = (f"model.{key}: {json.dumps(value)}" for key, value in (description.config or {}).items())
        summary = nearest_family(sim).summary
        yield from (f"  {line}" for line in (summary(sim) if summary else settings))


def _describe_run(run: Path) -> Iterator[str]:
    steps = checkpoint.saved_steps(run)
    yield f"Run: step {steps[-1]} of {read_yaml(run / 'config.yaml').get('steps')}; checkpoints at {listing(steps)}"
    lines = read_metrics(run, steps[-1])
    yield f"  Skipped steps: {count_skipped(lines)}"
    if losses := [(loss, step) for step, loss in validation_losses(lines).items()]:
        yield "  Validation loss: {:.5g} at step {}; best {:.5g} at step {}".format(*losses[-1], *min(losses))


def _describe_data(split: str, data: Dataset) -> Iterator[str]:
    trajectories = list(data)
    first, frames = trajectories[0], _extremes(map(len, trajectories))
    count = _counted(len(data), "trajectory", "trajectories")
    files = {path.parent if path.is_dir() else path for path in data.paths}  # a Zarr store has a folder for each array
    yield f"{data.name}, {split}: {count} of {frames} frames, in {_counted(len(files), 'file', 'files')}"
    yield f"  Layout: {'described by its dimensions' if data.layout == PLAIN else data.layout}"
    axes = (
        axis + " (uneven)" * (widths is not None) for axis, widths in zip(first.axes, cell_widths(first), strict=True)
    )
    yield f"  Grid: {by(data.grid)}; axes: {listing(axes)}"
    intervals = _extremes((each.interval for each in trajectories if each.interval), ".4g")
    units = data.origin.attributes_of("time").get("units", "").partition(" since ")[0]
    yield f"  Interval between frames: {f'{intervals} {units}'.strip() if intervals else 'unknown'}"
    yield f"  Fields: {listing(data.names, _ALL)}"
    scalars = [*first.scalars, *(f"{name} (varying)" for name in first.varying_scalars)]
    yield f"  Constant fields: {listing(data.constant_names, _ALL)}; scalars: {listing(scalars, _ALL)}"
    yield from (f"  Left out: {array}" for array in data.files[0].left_out)
    for boundaries in dict.fromkeys(each.boundaries for each in trajectories):
        ends = ("/".join(dict.fromkeys(end.name.lower() for end in pair)) for pair in boundaries or ())
        named = listing(map(" ".join, zip(first.axes, ends, strict=False)))
        yield f"  Boundaries: {named if boundaries else f'not given; Walrus and rolls need them, in {DESCRIPTION}'}"
    shares = _extremes((each.solid.mean() for each in trajectories[:_SAMPLED] if each.has_solid), ".1%")
    yield f"  Solid cells: {shares or 'none'}" + f" in the first {_SAMPLED}" * (bool(shares) and len(data) > _SAMPLED)
    yield f"  Symmetries: {describe_symmetries(first)}"
    yield f"  Statistics: {FILE if data.origin.statistics_file else 'computed when needed, and then kept'}"


def _extremes(values: Iterable[float], form: str = "") -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(format(value, form) for value in ordered[:1] + ordered[-1:]))


def _counted(count: int, one: str, several: str) -> str:
    return f"{count} {one if count == 1 else several}"
