"""Which channels are the components of a vector or a tensor, by The Well's naming: `velocity_x`, `C_xy`."""

import itertools
from collections.abc import Iterator, Sequence


def components(field: str, axes: Sequence[str], order: int) -> list[str]:
    """Row by row."""
    return [f"{field}_{''.join(index)}" for index in itertools.product(axes, repeat=order)]


def find_tensors(names: Sequence[str], axes: Sequence[str]) -> Iterator[tuple[str, int]]:
    """The name and the order, 1 or 2, of each field that has all of its components among `names`."""
    for name, order in itertools.product(names, (1, 2)):
        field = name.removesuffix("_" + axes[0] * order)
        if field != name and set(components(field, axes, order)) <= set(names):
            yield field, order


def lone_channels(names: Sequence[str], axes: Sequence[str]) -> list[str]:
    """Those that belong to no whole vector or tensor."""
    grouped = {name for field, order in find_tensors(names, axes) for name in components(field, axes, order)}
    return [name for name in names if name not in grouped]
