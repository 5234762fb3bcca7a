"""The steps from a module to a graph with its noise sites."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.export import ExportedProgram

from jaxretro._util.errors import InputError
from jaxretro.backbones.imported import Site, Weight
from jaxretro.backbones.imported.graph import Type
from jaxretro.converters.capture.builder import Value, emit, lifted, needed_by, written
from jaxretro.converters.capture.channels import channel_axis
from jaxretro.converters.capture.constants import Reads, answered, constant_reads
from jaxretro.converters.capture.modes import with_partial_transforms
from jaxretro.converters.capture.modules import twin
from jaxretro.converters.capture.program import export
from jaxretro.converters.capture.sites import Place, automatic_places, chosen_places, marked, survey, with_decoder
from jaxretro.converters.capture.translation import translate


class Captured(NamedTuple):
    graph: tuple[str, ...]
    weights: tuple[Weight, ...]
    arrays: list[np.ndarray]
    sites: tuple[Site, ...]


def capture(
    module: nn.Module, inputs: tuple[torch.Tensor, ...], wanted: Mapping[str, int | None] | tuple[Site, ...] | None
) -> Captured:
    """`inputs` hold two samples. The sites `wanted` are patterns with their axes, or those of an earlier capture."""
    outputs = survey(module, inputs)
    axes: dict[Place, int | None]
    if wanted is None:
        axes = {place: None if place[0] else 1 for place in automatic_places(module, outputs)}
    elif isinstance(wanted, tuple):
        axes = {(site.path, site.call): site.axis for site in wanted if (site.path, site.call) in outputs}
    else:
        axes = chosen_places(wanted, outputs)
    places = list(axes)
    program, module = _exported(module, tuple(each[:1] for each in inputs), places)
    found: dict[Value, Site] = {}

    def modulate(y: Value, index: int) -> Value:
        y, place = lifted(y), places[index]
        _, batch_axis, outer = outputs[place]
        axis = channel_axis(y) if axes[place] is None else axes[place]
        if axis is None or axis == batch_axis:
            axis = 1 if y.ndim == inputs[0].ndim and batch_axis == 0 else y.ndim - 1 - (batch_axis == y.ndim - 1)
        value = emit("modulate", y, axis, *(Value(Type("float32", (y.shape[axis],))) for _ in range(2)))
        found[value] = Site(
            path=place[0], call=place[1], axis=axis, channels=y.shape[axis], batch_axis=batch_axis, outer=outer
        )
        return value

    result, keys = translate(program, module, {"noise_site": modulate})
    used = [value for value in needed_by(result) if value in found]
    for index, value in enumerate(used):
        value.arguments[2].name, value.arguments[3].name = f"scale{index}", f"shift{index}"
    sites = [found[value] for value in used]
    return Captured(
        *written(with_partial_transforms(result), keys),
        tuple(with_decoder(sites, outputs) if wanted is None else sites),
    )


def _exported(
    module: nn.Module, inputs: tuple[torch.Tensor, ...], places: Sequence[Place]
) -> tuple[ExportedProgram, nn.Module]:
    """With the twin that was exported: an export swaps a module's lists and dicts, and may leave fake tensors there."""

    def attempt(reads: Reads) -> tuple[ExportedProgram, nn.Module]:
        copy = twin(module)
        with answered(copy, reads) if reads else nullcontext(), marked(copy, places):
            return export(copy, inputs), copy

    try:
        return attempt([])
    except InputError:
        if not (reads := constant_reads(twin(module), inputs)):
            raise
    return attempt(reads)
