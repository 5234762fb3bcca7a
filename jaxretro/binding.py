"""What ties a network to a dataset: its fields, their scales and the time stride."""

from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from pydantic import PositiveFloat, PositiveInt

from jaxretro.errors import InputError, listing
from jaxretro.settings import settings
from jaxretro.trajectory import Trajectory

Transform = Literal["identity", "log", "log1p", "log_eps", "arcsinh"]

_FORWARD_AND_INVERSE: dict[Transform, tuple[Callable[[Array], Array], Callable[[Array], Array]]] = {
    "log": (jnp.log, jnp.exp),
    "log1p": (jnp.log1p, jnp.expm1),
    "log_eps": (lambda x: jnp.log(x + 1e-6), lambda x: jnp.exp(x) - 1e-6),
    "arcsinh": (jnp.arcsinh, jnp.sinh),
}
_LOWER_LIMITS: dict[Transform, float] = {"log": 0, "log1p": -1, "log_eps": -1e-6}


@settings
class Channel:
    """One field component. The network sees `(transform(x) - mean) / std`."""

    name: str
    transform: Transform = "identity"
    mean: float = 0.0
    std: PositiveFloat = 1.0


@settings
class Binding:
    """The channels that a simulator forecasts, and how many data frames one of its steps spans."""

    channels: tuple[Channel, ...]
    time_stride: PositiveInt = 1

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(channel.name for channel in self.channels)

    def locate(self, trajectory: Trajectory) -> list[int]:
        """Where the trajectory keeps each of our channels."""
        if trajectory.names is None:
            raise InputError(f"{trajectory.source} has no field names; pass names=. Needed: {listing(self.names)}")
        if missing := [name for name in self.names if name not in trajectory.names]:
            raise InputError(
                f"{trajectory.source} lacks the fields {listing(missing)}; it has {listing(trajectory.names)}"
            )
        return [trajectory.names.index(name) for name in self.names]

    def select(self, trajectory: Trajectory) -> Float[np.ndarray | Array, "time *space channel"]:
        """Reads our channels, in our order."""
        where = self.locate(trajectory)
        fields = trajectory.fields
        return fields if where == list(range(fields.shape[-1])) else fields[..., where]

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

    def _moments(self, ndim: int) -> tuple[np.ndarray, np.ndarray]:
        mean, std = zip(*((channel.mean, channel.std) for channel in self.channels), strict=True)
        return np.array(mean, np.float32, ndmin=ndim), np.array(std, np.float32, ndmin=ndim)

    def _transform(self, fields: Float[Array, "... channel"], inverse: bool) -> Float[Array, "... channel"]:
        for transform, functions in _FORWARD_AND_INVERSE.items():
            chosen = np.array([channel.transform == transform for channel in self.channels], ndmin=fields.ndim)
            if chosen.any():
                # The inner `where` keeps the other channels' NaNs out of the gradient.
                fields = jnp.where(chosen, functions[inverse](jnp.where(chosen, fields, 1)), fields)
        return fields
