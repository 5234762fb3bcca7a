"""What ties a network to a dataset: its fields, their scales and the time between frames."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float
from pydantic import PositiveFloat, PositiveInt

from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import settings
from jaxretro.core.averaging import Resampling
from jaxretro.core.cells import MASK, in_solid
from jaxretro.core.clock import agree, common_interval, converted
from jaxretro.core.trajectory import Trajectory

Transform = Literal["identity", "log", "log10", "log1p", "log_eps", "arcsinh", "asinh", "zeros_like"]

# Each takes NumPy or its JAX twin, and the values.
_FORWARD_AND_INVERSE: dict[Transform, tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]] = {
    "log": (lambda xp, x: xp.log(x), lambda xp, x: xp.exp(x)),
    "log10": (lambda xp, x: xp.log10(x), lambda xp, x: 10.0**x),
    "log1p": (lambda xp, x: xp.log1p(x), lambda xp, x: xp.expm1(x)),
    "log_eps": (lambda xp, x: xp.log(x + 1e-6), lambda xp, x: xp.exp(x) - 1e-6),
    "arcsinh": (lambda xp, x: xp.arcsinh(x), lambda xp, x: xp.sinh(x)),
    "zeros_like": (lambda xp, x: xp.zeros_like(x), lambda xp, x: xp.zeros_like(x)),
}
_FORWARD_AND_INVERSE["asinh"] = _FORWARD_AND_INVERSE["arcsinh"]  # PyTorch's other name, which then names Walrus's rows
_LOWER_LIMITS: dict[Transform, float] = {"log": 0, "log10": 0, "log1p": -1, "log_eps": -1e-6}


@settings
class Channel:
    """One field component. The network sees `(transform(x) - mean) / std`.

    `delta_mean` and `delta_std` describe the change of `transform(x)` in one step, for networks that predict that.
    """

    name: str
    transform: Transform = "identity"
    mean: float = 0.0
    std: PositiveFloat = 1.0
    delta_mean: float = 0.0
    delta_std: PositiveFloat = 1.0


@settings
class Binding:
    """The channels that a simulator forecasts, the constant ones that it reads, and the data frames in one step.

    A foundation model has no channels until it meets data. Finer data is brought down to `grid`, if there is one.
    A raw checkpoint, which knows no names or scales, takes bare arrays `by_position`.

    `interval` is the time between the frames that `time_stride` counts. Training fills it in, unless it is `any`.
    `time_unit` is its unit, such as `hours`, if the data named one.
    """

    channels: tuple[Channel, ...] = ()
    constants: tuple[Channel, ...] = ()
    time_stride: PositiveInt = 1
    grid: tuple[PositiveInt, ...] | None = None
    resampling: Resampling = "average"
    by_position: bool = False
    interval: PositiveFloat | Literal["any"] | None = None
    time_unit: str | None = None

    @property
    def step(self) -> float | None:
        """The time that one step covers, if that is fixed."""
        return None if self.interval is None or self.interval == "any" else self.interval * self.time_stride

    def interval_of(self, trajectory: Trajectory) -> float | None:
        """In our unit of time."""
        return trajectory.interval and converted(trajectory.interval, trajectory.time_unit, self.time_unit)

    def timed_by(self, data: Sequence[Trajectory]) -> "Binding":
        """With the data's interval and its unit, unless we have one."""
        if self.step:
            return self
        own = dataclasses.replace(self, time_unit=data[0].time_unit)
        return dataclasses.replace(own, interval=self.interval or common_interval(map(own.interval_of, data)))

    def paced(self, trajectory: Trajectory) -> "Binding":
        """With the time stride at which the trajectory's frames are one step apart."""
        step, interval = self.step, self.interval_of(trajectory)
        if step is None or interval is None or agree(self.time_stride * interval, step):
            return self
        stride = round(step / interval)
        if not agree(stride * interval, step):
            unit = f" {self.time_unit}" if self.time_unit and trajectory.time_unit else ""
            raise InputError(
                f"{trajectory.source} has frames {interval:.4g}{unit} apart, but this simulator takes steps of "
                f"{step:.4g}, which is no whole multiple of that. If the data's times are right, train it for them "
                "with interval=data, or for all with interval=any; in Python, from sim.with_interval(None) or ('any')"
            )
        return dataclasses.replace(self, time_stride=stride, interval=step / stride)

    def span(self, frames: int) -> int:
        """How many frames of data it takes to hold `frames` at our time stride."""
        return (frames - 1) * self.time_stride + 1

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(channel.name for channel in self.channels)

    @property
    def takes_logarithms(self) -> bool:
        return any(channel.transform in _LOWER_LIMITS for channel in self.channels)

    def matches(self, trajectory: Trajectory) -> bool:
        """Whether the trajectory has exactly our fields."""
        theirs = set(trajectory.names or ()), set(trajectory.constant_names or ())
        return bool(self.names) and theirs == (set(self.names), set(self.of_constants.names))

    def require_adapted(self, trajectory: Trajectory) -> None:
        if self.by_position and trajectory.names is not None:
            raise InputError(
                f"this checkpoint knows no field names or scales, so it takes only bare arrays, and not "
                f"{trajectory.source}. Adapt it first: jaxretro train adapt checkpoint=CHECKPOINT data=DATA --out RUN. "
                "If it is trained on this system already, convert it with --channels or binding= instead"
            )

    def regrid(self, trajectory: Trajectory) -> Trajectory:
        return trajectory if self.grid is None else trajectory.resized(self.grid, self.resampling)

    def locate(self, trajectory: Trajectory) -> list[int]:
        """Where the trajectory keeps each of our channels."""
        self.require_adapted(trajectory)
        if self.by_position:
            return list(range(len(self.channels)))
        if trajectory.names is None:
            raise InputError(f"{trajectory.source} has no field names; pass names=. Needed: {listing(self.names)}")
        return _find("fields", self.names, trajectory.names, trajectory.source)

    def locate_constants(self, trajectory: Trajectory) -> list[int]:
        names = [channel.name for channel in self.constants]
        return _find("constant fields", names, trajectory.constant_names or (), trajectory.source)

    def read_constants(self, trajectory: Trajectory) -> Float[np.ndarray | Array, "*space constant"] | None:
        """Our constant channels, in our order and in physical units."""
        where = self.locate_constants(trajectory)
        fields: Any = trajectory.constant_fields if where else None
        if fields is None:
            return None
        fields, solid = fields[..., where], trajectory.solid
        if solid is not None:  # a constant field may have values there, as a mask does, or not, as a depth
            xp = np if isinstance(fields, np.ndarray) and isinstance(solid, np.ndarray) else jnp
            fields = xp.where(xp.isnan(fields), self.of_constants.filled(fields, solid), fields)
            if MASK in (names := self.of_constants.names):  # Walrus takes it to be 1 in solids; an ocean's is 1 at sea
                is_inverse = solid.any() & ((fields[..., names.index(MASK)] != 0) | solid).all()
                is_mask = np.array([name == MASK for name in names], ndmin=fields.ndim)
                fields = xp.where(is_inverse & is_mask, solid[..., None], fields)
        if isinstance(fields, np.ndarray):
            self.of_constants.check_values(fields, trajectory.source)
        return fields

    @property
    def of_constants(self) -> "Binding":
        """The constant channels as a binding of their own, to normalise them."""
        return Binding(channels=self.constants)

    def select(self, trajectory: Trajectory) -> Float[np.ndarray | Array, "time *space channel"]:
        """Reads our channels, in our order, with solid cells filled."""
        where, trajectory = self.locate(trajectory), self.regrid(trajectory)
        fields = trajectory.fields
        return self.filled(fields if where == list(range(fields.shape[-1])) else fields[..., where], trajectory.solid)

    def filled(self, fields: Float[np.ndarray | Array, "... channel"], solid: Bool[ArrayLike, "*space"] | None) -> Any:
        """With the values in the solid cells that the network sees as zero."""
        if solid is None:
            return fields
        return in_solid(solid, self._transform(self._moments(1)[0], inverse=True, xp=np), fields)

    def check_values(self, fields: Float[np.ndarray, "... channel"], source: str) -> None:
        """Refuses values that would turn into NaN on the way into the network."""
        for index, channel in enumerate(self.channels):
            values, limit = fields[..., index], _LOWER_LIMITS.get(channel.transform, -np.inf)
            if not np.isfinite(values).all():
                raise InputError(f"{source}: {channel.name} has non-finite values")
            if values.min() <= limit:
                raise InputError(
                    f"{source}: {channel.name} falls to {values.min():g}, "
                    f"but the simulator takes its {channel.transform}, which needs values above {limit:g}"
                )

    def normalise(self, fields: Float[Array, "... channel"]) -> Float[Array, "... channel"]:
        mean, std = self._moments(fields.ndim)
        return (self._transform(fields, inverse=False) - mean) / std

    def denormalise(self, fields: Float[Array, "... channel"]) -> Float[Array, "... channel"]:
        mean, std = self._moments(fields.ndim)
        return self._transform(fields * std + mean, inverse=True)

    def transformed(self, fields: Float[np.ndarray, "... channel"]) -> Float[np.ndarray, "... channel"]:
        """What the scales describe. It is computed on the host, and so also under `jit`."""
        return self._transform(fields, inverse=False, xp=np)

    def normalised_zero(self, ndim: int) -> np.ndarray:
        """What a transformed value of zero becomes, to broadcast against `ndim` axes."""
        mean, std = self._moments(ndim)
        return -mean / std

    def delta_moments(self, ndim: int) -> tuple[np.ndarray, np.ndarray]:
        """The mean and scale of one step's change, in normalised units, to broadcast against `ndim` axes."""
        return _columns([(c.delta_mean / c.std, c.delta_std / c.std) for c in self.channels], ndim)

    def _moments(self, ndim: int) -> tuple[np.ndarray, np.ndarray]:
        return _columns([(channel.mean, channel.std) for channel in self.channels], ndim)

    def _transform(self, fields: Float[np.ndarray | Array, "... channel"], inverse: bool, xp: Any = jnp) -> Any:
        for transform, functions in _FORWARD_AND_INVERSE.items():
            chosen = np.array([channel.transform == transform for channel in self.channels], ndmin=fields.ndim)
            if chosen.any():
                # The inner `where` keeps the other channels' NaNs out of the gradient.
                fields = xp.where(chosen, functions[inverse](xp, xp.where(chosen, fields, 1)), fields)
        return fields


def with_constants(frames: Float[Array, "... channel"], constants: Float[Array, "... constant"] | None) -> Array:
    """Each frame with the constant channels after its own."""
    if constants is None:
        return frames
    return jnp.concatenate([frames, jnp.broadcast_to(constants, (*frames.shape[:-1], constants.shape[-1]))], axis=-1)


def _columns(pairs: Sequence[tuple[float, float]], ndim: int) -> tuple[np.ndarray, np.ndarray]:
    means, scales = zip(*pairs, strict=True)
    return np.array(means, np.float32, ndmin=ndim), np.array(scales, np.float32, ndmin=ndim)


def _find(kind: str, wanted: Sequence[str], present: Sequence[str], source: str) -> list[int]:
    if missing := [name for name in wanted if name not in present]:
        raise InputError(f"{source} lacks the {kind} {listing(missing)}; it has {listing(present)}")
    return [present.index(name) for name in wanted]
