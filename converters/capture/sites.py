"""Choosing where noise enters a module, and marking those places for the export."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from jaxretro._util.errors import InputError, listing
from jaxretro.backbones.imported import Site
from jaxretro.converters.capture.modules import run
from jaxretro.core.members import divisors

_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)
_NAMED_AS_A_NORM = re.compile(r"Norm(?!al|.*(Attention|Block|Conv|Linear|MLP|Mlp))")
_PROBES = 32

#: A module's path, and the number of its call.
Place = tuple[str, int]


class Output(NamedTuple):
    """What a call gave for one sample, and how a batch lies in it."""

    shape: tuple[int, ...]
    batch_axis: int
    outer: int


@torch.library.custom_op("jaxretro::noise_site", mutates_args=())
def _mark(y: torch.Tensor, index: int) -> torch.Tensor:
    return y.clone()


_mark.register_fake(lambda y, index: torch.empty_like(y))


@contextmanager
def hooked(
    module: nn.Module, paths: Iterable[str], change: Callable[[Place, torch.Tensor], torch.Tensor]
) -> Iterator[None]:
    """For one forward pass, `change` replaces the real tensor that each of these modules gives, or gives first."""
    calls = Counter[str]()

    def hook(path: str, layer: nn.Module, arguments: Any, output: Any) -> Any:
        calls[path] += 1
        y = output[0] if type(output) in (tuple, list) and output else output
        if not isinstance(y, torch.Tensor) or not y.is_floating_point() or not y.numel():
            return None
        changed = change((path, calls[path] - 1), y)
        return changed if y is output else type(output)([changed, *output[1:]])

    with ExitStack() as hooks:
        for path in dict.fromkeys(paths):
            hooks.enter_context(module.get_submodule(path).register_forward_hook(partial(hook, path)))
        yield


def marked(module: nn.Module, places: Sequence[Place]) -> Any:
    numbers = {place: index for index, place in enumerate(places)}
    return hooked(module, (path for path, _ in places), lambda at, y: _mark(y, numbers[at]) if at in numbers else y)


def survey(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> dict[Place, Output]:
    """The calls whose output could take each sample's own noise, in the order in which they end. The batch is two."""
    paths = [path for path, _ in module.named_modules()]
    alone: dict[Place, tuple[torch.Size, list[torch.Tensor]]] = {}
    outputs: dict[Place, Output] = {}

    def remember(place: Place, y: torch.Tensor) -> torch.Tensor:
        alone[place] = y.shape, [_probe(y, axis) for axis in range(y.ndim)]
        return y

    def compare(place: Place, y: torch.Tensor) -> torch.Tensor:
        shape, probes = alone.get(place, ((), []))
        grown = [axis for axis in range(y.ndim) if y.shape[axis] != shape[axis]] if len(shape) == y.ndim > 1 else []
        if len(grown) == 1 and y.shape[axis := grown[0]] == 2 * shape[axis]:
            both = _probe(y, axis)

            def distance(outer: int) -> float:
                return (both.reshape(outer, 2, -1)[:, 0].flatten() - probes[axis].flatten()).norm().item()

            outputs[place] = Output(tuple(shape), axis, min(divisors(shape[axis]), key=distance))
        return y

    for record, batch in ((remember, 1), (compare, 2)):
        with hooked(module, paths, record):
            run(module, tuple(each[:batch] for each in inputs))
    return outputs


def _probe(y: torch.Tensor, axis: int) -> torch.Tensor:
    """A few lines of entries along the axis."""
    y, generator = y.movedim(axis, 0), torch.Generator().manual_seed(0)
    places: list[Any] = [torch.randint(size, (_PROBES,), generator=generator) for size in y.shape[1:]]
    return y[:, *places].clone()


def automatic_places(module: nn.Module, outputs: Mapping[Place, Output]) -> list[Place]:
    """The norms; or without any, the outermost repeated blocks; or the layers with weights; or else the module."""
    places = [place for place in outputs if place[0]]
    layers = {path: module.get_submodule(path) for path, _ in places}
    weighted = [place for place in places if _has_weights(layers[place[0]])]
    # Noise after the last weights could only scale and shift the result.
    leaves = _outermost(weighted, inverted=True)
    inner = weighted[: weighted.index(leaves[-1])] if leaves else []

    def kind(path: str) -> tuple[str, Any]:
        return path.rpartition(".")[0], _kind(layers[path])

    kinds = Counter(kind(path) for path, _ in weighted)
    norms = [
        place
        for place in places
        if isinstance(layer := layers[place[0]], _NORMS) or _NAMED_AS_A_NORM.search(type(layer).__name__)
    ]
    repeated = _outermost(
        [place for place in weighted if kinds[kind(place[0])] > 1 and not _is_stack(layers[place[0]])]
    )
    blocks = [place for place in repeated if place in inner]
    return _outermost(norms, inverted=True) or blocks or leaves[:-1] or leaves or [("", 0)]


def _has_weights(layer: nn.Module) -> bool:
    return next(layer.parameters(), None) is not None


def _kind(layer: nn.Module) -> Any:
    """A `Sequential` can be anything, so it is known by what it holds."""
    return tuple(map(_kind, layer)) if type(layer) is nn.Sequential else type(layer)


def _is_stack(layer: nn.Module) -> bool:
    """Whether it only lines up repeated blocks, as an encoder and a decoder may both do."""
    if type(layer) is not nn.Sequential:
        return False
    blocks = Counter(_kind(each) for each in layer if any(map(_has_weights, each.children())))
    return max(blocks.values(), default=0) > 1


def _outermost(places: Sequence[Place], inverted: bool = False) -> list[Place]:
    paths = {path for path, _ in places}
    nested = {(outer, inner) for inner in paths for outer in _parents(inner) if outer in paths}
    dropped = {outer if inverted else inner for outer, inner in nested}
    return [place for place in places if place[0] not in dropped]


def _parents(path: str) -> list[str]:
    return [path[:index] for index, letter in enumerate(path) if letter == "."]


def chosen_places(patterns: Mapping[str, int | None], outputs: Mapping[Place, Output]) -> dict[Place, int | None]:
    """With the channel axis that the user gave. A `*` stands for one part of a path, or for some of it."""

    def matches(path: str, pattern: str) -> bool:
        return path == pattern or (path != "" and path.count(".") == pattern.count(".") and fnmatchcase(path, pattern))

    axes = {}
    for pattern, axis in patterns.items():
        if not (places := [place for place in outputs if matches(place[0], pattern)]):
            raise InputError(
                f"sites: {pattern!r} names no module that is called and gives a real tensor for each sample; "
                f"those that do are {listing(dict.fromkeys(path for path, _ in outputs if path), 40)}"
            )
        for place in places:
            shape, batch_axis, _ = outputs[place]
            if axis is not None and (not -len(shape) <= axis < len(shape) or axis % len(shape) == batch_axis):
                raise InputError(f"sites: {place[0]} gives {shape} for one sample, so axis {axis} holds no channels")
            axes[place] = None if axis is None else axis % len(shape)
    return {place: axes[place] for place in outputs if place in axes}


def with_decoder(sites: Sequence[Site], outputs: Mapping[Place, Output]) -> list[Site]:
    """Marks the sites at which the grid has grown again, after it shrank."""
    points = [torch.Size(outputs[site.path, site.call].shape).numel() // site.channels for site in sites]
    on_grid = [index for index, site in enumerate(sites) if len(outputs[site.path, site.call].shape) > 2]
    if not on_grid:
        return list(sites)
    start = min(on_grid, key=points.__getitem__)
    coarsest = points[start]
    if max(points[:start], default=0) <= coarsest:
        return list(sites)
    return [
        dataclasses.replace(site, in_decoder=index > start and count > coarsest)
        for index, (site, count) in enumerate(zip(sites, points, strict=True))
    ]
