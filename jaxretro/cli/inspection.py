"""Describing a checkpoint, a run or a dataset in a few lines."""

import json
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from jaxretro import checkpoint
from jaxretro._util.errors import InputError, by, listing
from jaxretro._util.settings import read_yaml
from jaxretro.core.family import nearest_family
from jaxretro.core.scales import FILE
from jaxretro.core.weights import describe_parameters
from jaxretro.data.audit import audit
from jaxretro.data.dataset import Dataset, find_splits, open_data, unused_folders
from jaxretro.data.statistics import read_statistics
from jaxretro.training.run_folder import count_skipped, read_metrics, validation_losses

_ALL = 10**6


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
    splits = {split: open_data(path, split) for split in find_splits(path)} or {"train": open_data(path)}
    for split, data in splits.items():
        yield from _describe_data(split, data)
    yield from (f"Left out, as it is no split: {folder}" for folder in unused_folders(path))
    count, problems = 0, _check_statistics(next(iter(splits.values())))
    for count, problem in enumerate(chain(problems, audit(splits) if with_audit else ()), 1):  # noqa: B007
        yield Problem(f"Problem: {problem}")
    if with_audit:
        yield f"Audit: {count or 'no'} problem{'' if count == 1 else 's'} found"


def _check_statistics(data: Dataset) -> Iterator[str]:
    if (path := data.origin.root / FILE).is_file():
        try:
            read_statistics(path, data.origin.fields)
        except InputError as error:
            yield str(error)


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
    yield f"  Interval between frames: {binding.interval or 'not recorded'}"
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
    lengths = sorted({file.frames for file in data.files})
    frames = lengths[0] if len(lengths) == 1 else f"{lengths[0]} to {lengths[-1]}"
    yield f"{data.name}, {split}: {len(data)} trajectories of {frames} frames, in {len(data.files)} files"
    yield f"  Grid: {by(data.grid)}"
    intervals = sorted(filter(None, (trajectory.interval for trajectory in data)))
    extremes = dict.fromkeys(f"{interval:.4g}" for interval in intervals[:1] + intervals[-1:])
    yield f"  Interval between frames: {' to '.join(extremes) or 'unknown'}"
    yield f"  Fields: {listing(data.names, _ALL)}"
    yield f"  Constant fields: {listing(data.constant_names, _ALL)}; scalars: {listing(data.files[0].scalars, _ALL)}"
    for boundaries in dict.fromkeys(each for file in data.files for each in file.boundaries):
        ends = ("/".join(dict.fromkeys(end.name.lower() for end in pair)) for pair in boundaries)
        yield f"  Boundaries: {listing(map(' '.join, zip(data.files[0].coordinates, ends, strict=True)))}"
    yield f"  Statistics: {FILE if (data.origin.root / FILE).is_file() else 'computed when needed'}"
