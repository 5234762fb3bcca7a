"""Replaces FFTs of which only a few modes are used, as in an FNO, by small matmuls.

A spectral layer slices some modes from a spectrum, and writes its results into zeros. Computing only those is several
times less work than the transforms, and no whole spectrum is ever held.
"""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from jaxretro.backbones.imported.graph import map_leaves
from jaxretro.converters.capture.builder import Value, emit, needed_by
from jaxretro.converters.capture.rules import sliced

#: The places to keep along some axes.
Places = Mapping[int, tuple[int, ...]]

_MOST_MODES = 64  # on one axis; an FFT is as quick for more
_LONGEST_AXIS = 2**13  # the matrices are stored
_DEEPEST = 32


def with_partial_transforms(result: Value) -> Value:
    rewriter = _Rewriter()
    for value in needed_by(result):
        rewriter.new[value] = rewriter.rewritten(value)
    _support.cache_clear()
    return rewriter.new[result]


class _Rewriter:
    def __init__(self) -> None:
        self.new: dict[Value, Value] = {}
        # The corners of a spectrum share their first matmul.
        self.first_stage = functools.cache(_real_to_modes)

    def rewritten(self, value: Value) -> Value:
        if value.op == "slice" and (source := _spectrum(value)):
            places = {axis: tuple(range(value.shape[axis])) for axis in source.arguments[1]}
            if _are_few(places, source):
                return self.picked(value, places)
        if value.op == "irfft":
            modes, axes, last = value.arguments
            places = {axis: tuple(sorted(_support(modes, axis))) for axis in axes}
            if _are_few(places, modes) and places[axes[-1]][-1] <= last // 2:
                return _from_modes(self.picked(modes, places), places, value.shape)
        if not value.op:
            return value
        return emit(value.op, *map_leaves(lambda x: self.new[x] if isinstance(x, Value) else x, value.arguments))

    def picked(self, value: Value, places: Places, depth: int = 0) -> Value:
        """The value at these places, from as little of its operands as will do."""

        def of(operand: Value, axis: int = -1, at: Sequence[int] = ()) -> Value:
            return self.picked(operand, {**places, axis: tuple(at)} if at else places, depth + 1)

        match _pattern(value, depth):
            case ("rfft", x, axes) if set(axes) == set(places):
                modes = self.first_stage(self.new[x], axes[-1], places[axes[-1]])
                for axis in axes[:-1]:
                    modes = emit("resample", modes, axis, _waves(places[axis], x.shape[axis]).conj())
                return modes
            case ("full", shape, fill, dtype):
                return emit("full", [len(places.get(axis, range(n))) for axis, n in enumerate(shape)], fill, dtype)
            case ("multiply", Value() as x, float() | int() as factor):
                return emit("multiply", of(x), factor)
            case ("roll", x, axis, shift) if axis in places:
                return of(x, axis, [(at - shift) % x.shape[axis] for at in places[axis]])
            case ("slice", x, axis, start, _, step) if axis in places:
                return of(x, axis, [start + at * step for at in places[axis]])
            case ("write", x, axis, values, start, step) if axis in places:
                written = range(start, x.shape[axis], step)[: values.shape[axis]]
                parts = [
                    of(values, axis, [written.index(at) for at in run]) if inside else of(x, axis, list(run))
                    for inside, run in itertools.groupby(places[axis], written.__contains__)
                ]
                return _joined(parts, axis)
        whole = self.new[value]
        for axis, at in places.items():
            runs = [[place for _, place in run] for _, run in itertools.groupby(enumerate(at), lambda x: x[1] - x[0])]
            whole = _joined([sliced(whole, axis, run[0], run[-1] + 1) for run in runs], axis)
        return whole


def _pattern(value: Value, depth: int) -> Any:
    return (value.op, *value.arguments) if depth < _DEEPEST else None


def _joined(parts: list[Value], axis: int) -> Value:
    return emit("concatenate", parts, axis) if len(parts) > 1 else parts[0]


def _are_few(places: Places, spectrum: Value) -> bool:
    pairs = [(len(at), spectrum.shape[axis]) for axis, at in places.items()]
    are_small = all(0 < count <= _MOST_MODES and length <= _LONGEST_AXIS for count, length in pairs)
    return are_small and any(count < length for count, length in pairs)


def _spectrum(value: Value) -> Value | None:
    """The transform that this is a part of."""
    axes = set()
    while value.op in ("slice", "roll", "multiply") and isinstance(value.arguments[1], float | int):
        axes |= set() if value.op == "multiply" else {value.arguments[1]}
        value = value.arguments[0]
    return value if value.op == "rfft" and axes <= set(value.arguments[1]) else None


@functools.cache  # a write reads its target twice
def _support(value: Value, axis: int, depth: int = 0) -> set[int]:
    """The places along the axis at which the value may be other than zero."""

    def of(operand: Value) -> set[int]:
        return _support(operand, axis, depth + 1)

    match _pattern(value, depth):
        case ("full", _, 0, _):
            return set()
        case ("roll", x, along, shift):
            return {(at + shift * (along == axis)) % x.shape[axis] for at in of(x)}
        case ("slice", x, along, start, stop, step):
            found = of(x)
            return {at for at, old in enumerate(range(start, stop, step)) if old in found} if along == axis else found
        case ("write", x, along, values, start, step):
            return of(x) | ({start + at * step for at in of(values)} if along == axis else of(values))
    return set(range(value.shape[axis]))


def _waves(modes: Sequence[int], length: int) -> torch.Tensor:
    """`(mode, point)`."""
    return torch.from_numpy(np.exp(2j * np.pi / length * (np.outer(modes, np.arange(length)) % length)))


def _real_to_modes(x: Value, axis: int, modes: tuple[int, ...]) -> Value:
    waves = _waves(modes, x.shape[axis])
    parts = emit("resample", x, axis, torch.cat([waves.real, -waves.imag]))
    return emit("complex", sliced(parts, axis, 0, len(modes)), sliced(parts, axis, len(modes)))


def _from_modes(modes: Value, places: Places, shape: tuple[int, ...]) -> Value:
    *others, last = places
    for axis in others:
        modes = emit("resample", modes, axis, _waves(places[axis], shape[axis]).T)
    # Each mode stands for its mirror image too, unless it is its own.
    counts = torch.tensor([2 if 2 * mode % shape[last] else 1 for mode in places[last]])
    waves = counts[:, None] * _waves(places[last], shape[last])
    parts = emit("concatenate", [emit("real", modes), emit("imag", modes)], last)
    return emit("resample", parts, last, torch.cat([waves.real, -waves.imag]).T)
