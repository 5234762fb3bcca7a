"""Which axis of a value holds its channels. Sizes cannot tell: 64 channels on a grid of 64 are common."""

import math

from jaxretro.backbones.imported.graph import leaves
from jaxretro.backbones.imported.ops import OPS
from jaxretro.converters.capture.builder import Value, needed_by

_CHANNELS_LAST = ("convolution", "transposed_convolution", "linear", "attention")


def channel_axis(result: Value) -> int | None:
    """Follows the channels from the layers that made them, or from the module's input."""
    axes: dict[Value, int | None] = {}
    for value in needed_by(result):
        axes[value] = _own_axis(value, axes)
    return axes[result]


def _own_axis(value: Value, axes: dict[Value, int | None]) -> int | None:
    if not value.op:
        return 1 if value.name == "x" else None
    if value.op in _CHANNELS_LAST:
        return value.ndim - 1
    operands = [each for each in leaves(value.arguments) if isinstance(each, Value)]
    if value.op in ("multiply", "add") and (vector := _weight_axis(value, operands)) is not None:
        return vector
    known = [(each, axis) for each in operands if (axis := axes[each]) is not None]
    if not known:
        return None
    source, axis = max(known, key=lambda pair: pair[0].type.size)
    if value.op == "permute":
        return value.arguments[1].index(axis)
    if value.op == "reshape":
        return _reshaped_axis(source.shape, axis, value.shape)
    return axis + value.ndim - source.ndim if OPS[value.op].kind in ("pointwise", "along") else None


def _weight_axis(value: Value, operands: list[Value]) -> int | None:
    """A learned scale or bias with one long axis, as a norm has, lies along the channels."""
    for each in operands:
        source = each.arguments[0] if each.op == "reshape" else each
        long = [axis for axis, size in enumerate(each.shape) if size > 1]
        if source.learned and len(long) == 1:
            return long[0] + value.ndim - each.ndim
    return None


def _reshaped_axis(old: tuple[int, ...], axis: int, new: tuple[int, ...]) -> int | None:
    """The last of the new axes within the old one, or the one that it is merged into."""
    inner = math.prod(old[axis + 1 :])
    fitting = [at for at in range(len(new)) if math.prod(new[at + 1 :]) <= inner]
    return next((at for at in fitting if new[at] == old[axis]), fitting[0] if fitting else None)
