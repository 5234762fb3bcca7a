"""Describing a checkpoint, a run or a dataset in a few lines."""

import json
from collections.abc import Iterator
from pathlib import Path

from jaxretro import checkpoint
from jaxretro.data.audit import audit
from jaxretro.data.statistics import FILE
from jaxretro.data.well import WellDataset, find_splits, open_well
from jaxretro.errors import InputError, by, listing
from jaxretro.settings import read_yaml
from jaxretro.training.run_folder import count_skipped, read_metrics, validation_losses
from jaxretro.weights import describe_parameters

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
    splits = {split: open_well(path, split) for split in find_splits(path)} or {"train": open_well(path)}
    for split, data in splits.items():
        yield from _describe_data(split, data)
    if with_audit:
        count = 0
        for count, problem in enumerate(audit(splits), 1):  # noqa: B007
            yield Problem(f"Problem: {problem}")
        yield f"Audit: {count or 'no'} problem{'' if count == 1 else 's'} found"


def _describe_checkpoint(folder: Path) -> Iterator[str]:
    """Reads no weights."""
    description = checkpoint.read_description(folder / checkpoint.DESCRIPTION)
    binding, noise = description.binding, description.noise
    yield f"{folder}: {description.family or 'a model of your own'}, in {description.precision}"
    if description.hub_commit:
        yield f"  From the hub: {description.hub_commit}"
    yield f"  Noise: {f'{noise.features} features, blocks {noise.blocks}' if noise else 'none (deterministic)'}"
    fields = "bare arrays, by position" if binding.by_position else listing(binding.names, _ALL)
    unbound = "the data's, in The Well's order" if description.family == "poseidon" else "any that it knows, by name"
    yield f"  Fields: {fields if binding.channels else unbound}"
    yield f"  Constant fields: {listing(binding.of_constants.names, _ALL)}"
    yield f"  Time stride: {binding.time_stride}" + (f"; grid: {by(binding.grid)}" if binding.grid else "")
    if description.family:
        sim = checkpoint.described(description, folder)
        yield f"  Frames given: {sim.history_length}"
        yield f"  Parameters: {describe_parameters(sim)}"
        yield from (f"  model.{key}: {json.dumps(value)}" for key, value in (description.config or {}).items())


def _describe_run(run: Path) -> Iterator[str]:
    steps = checkpoint.saved_steps(run)
    yield f"Run: step {steps[-1]} of {read_yaml(run / 'config.yaml').get('steps')}; checkpoints at {listing(steps)}"
    lines = read_metrics(run, steps[-1])
    yield f"  Skipped steps: {count_skipped(lines)}"
    if losses := [(loss, step) for step, loss in validation_losses(lines).items()]:
        yield "  Validation loss: {:.5g} at step {}; best {:.5g} at step {}".format(*losses[-1], *min(losses))


def _describe_data(split: str, data: WellDataset) -> Iterator[str]:
    lengths = sorted({file.frames for file in data.files})
    frames = lengths[0] if len(lengths) == 1 else f"{lengths[0]} to {lengths[-1]}"
    yield f"{data.name}, {split}: {len(data)} trajectories of {frames} frames, in {len(data.files)} files"
    yield f"  Grid: {by(data.grid)}"
    yield f"  Fields: {listing(data.names, _ALL)}"
    yield f"  Constant fields: {listing(data.constant_names, _ALL)}; scalars: {listing(data.files[0].scalars, _ALL)}"
    for boundaries in dict.fromkeys(file.boundaries for file in data.files):
        ends = ("/".join(dict.fromkeys(end.name.lower() for end in pair)) for pair in boundaries)
        yield f"  Boundaries: {listing(map(' '.join, zip(data.files[0].coordinates, ends, strict=True)))}"
    yield f"  Statistics: {FILE if (data.origin.root / FILE).is_file() else 'computed when needed'}"
