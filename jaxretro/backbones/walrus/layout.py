"""What the network's shapes and choice of weights depend on, besides the batch."""

from collections.abc import Iterator
from dataclasses import dataclass

import jax
import numpy as np

from jaxretro._util.errors import InputError, by, listing
from jaxretro.backbones.walrus.config import WalrusConfig
from jaxretro.backbones.walrus.fields import group_fields, row_names
from jaxretro.backbones.walrus.geometry import Axis, read_axes
from jaxretro.core.binding import Binding
from jaxretro.core.trajectory import Trajectory


@jax.tree_util.register_static
@dataclass(frozen=True)
class Layout:
    """Each layout is compiled on its own.

    Attributes:
        rows: in the field map, of the channels that are forecast and then of the constant ones and `offsets`.
        offsets: the values of the zero components that upstream would add, where a dataset's mean is taken off them.
        zero_channels: how many of those components stay zero. They are never computed, but they count.
        forecast_share: of upstream's forecast channels, those that are not such zeros.
    """

    grid: tuple[int, ...]
    axes: tuple[Axis, ...]
    dimension: int
    rows: tuple[int, ...]
    forecast_channels: int
    offsets: tuple[float, ...]
    zero_channels: int
    forecast_share: float

    @property
    def missing_slots(self) -> tuple[int, ...]:
        return tuple(sorted({0, 1, 2} - {axis.slot for axis in self.axes}))

    @property
    def lengths(self) -> tuple[int, ...]:
        return tuple(axis.length for axis in self.axes)

    @property
    def tokens(self) -> tuple[int, ...]:
        return tuple(axis.tokens for axis in self.axes)

    @property
    def tokens_by_slot(self) -> tuple[int, ...]:
        tokens = {axis.slot: axis.tokens for axis in self.axes}
        return tuple(tokens.get(slot, 1) for slot in range(3))


def read_layout(config: WalrusConfig, binding: Binding, trajectory: Trajectory) -> Layout:
    (varying, varying_zeros), (constant, constant_zeros) = (
        row_names(config, channels, trajectory) for channels in (binding.channels, binding.constants)
    )
    known = dict(config.fields)
    if unknown := [name for name in varying + constant if name not in known]:
        raise InputError(
            f"this Walrus has never seen the fields {listing(unknown)} of {trajectory.source}; "
            "retrofitting or training it on that data adds them"
        )
    axes = read_axes(config, trajectory)
    offsets = {name: value for name, value in _offsets(config, binding, trajectory) if value and name in known}
    layout = Layout(
        grid=trajectory.grid,
        axes=axes,
        dimension=config.forced_dimension or len(axes),
        rows=tuple(known[name] for name in (*varying, *constant, *offsets)),
        forecast_channels=len(varying),
        offsets=tuple(offsets.values()),
        zero_channels=len(varying_zeros + constant_zeros) - len(offsets),
        forecast_share=len(varying) / len(varying + varying_zeros),
    )
    if config.positions and not np.all(
        np.equal(config.positions, layout.tokens_by_slot) | np.equal(config.positions, 1)
    ):
        raise InputError(
            f"{trajectory.source} gives {by(layout.tokens_by_slot)} tokens with jitter={config.jitter}, "
            f"but this Walrus has an absolute position embedding for {by(config.positions)}"
        )
    return layout


def _offsets(config: WalrusConfig, binding: Binding, trajectory: Trajectory) -> Iterator[tuple[str, float]]:
    """Zero components are normalised like the rest of their field."""
    channels = {channel.name: channel for channel in binding.channels + binding.constants}
    for field in group_fields(config, list(channels), trajectory):
        sibling = channels[next(iter(field.components))]
        yield from ((name, -sibling.mean / sibling.std) for name in field.zeros)
