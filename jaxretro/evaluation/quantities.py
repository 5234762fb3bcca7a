"""A user's functions of a frame, such as a Nusselt number, and what they are given."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxretro._util.errors import InputError, by, listing
from jaxretro.core.cells import cell_weights
from jaxretro.core.trajectory import Trajectory

log = logging.getLogger(__name__)

Quantity = Callable[[Any], Any]


class Surroundings(NamedTuple):
    """What a trajectory's frames share, on the scored grid."""

    constants: dict[str, Any]
    coordinates: dict[str, Any]
    scalars: dict[str, Any]
    weights: Any

    @classmethod
    def of(cls, trajectory: Trajectory) -> "Surroundings":
        constants, weights = trajectory.constant_fields, cell_weights(trajectory)
        points = zip(trajectory.axes, trajectory.grid, strict=True)
        return cls(
            {}
            if constants is None
            else dict(zip(trajectory.constant_names or (), np.moveaxis(np.asarray(constants), -1, 0), strict=False)),
            {axis: np.asarray(trajectory.coordinates.get(axis, np.arange(size))) for axis, size in points},
            trajectory.scalars,
            np.ones(trajectory.grid, np.float32) if weights is None else weights,
        )


class _Named:
    """A frame's fields by name. JAX traces functions on this, and `Frame` adds that it is an array."""

    def _hold(self, values: Any, names: tuple[str, ...], axes: tuple[str, ...], surroundings: Surroundings) -> Any:
        self.fields, self.names, self.axes = values, names, axes
        self._constants, self.coordinates, self.scalars, self.weights = surroundings
        return self

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return (np.asarray(self) if isinstance(self, np.ndarray) else self.fields)[key]
        if key in self.names:
            return self.fields[..., self.names.index(key)]
        if key in self.axes:
            return self.coordinates[key].reshape([-1 if axis == key else 1 for axis in self.axes])
        if key in (others := self.scalars | self._constants):
            return others[key]
        raise InputError(f"a frame has no {key!r}; it has {listing([*self.names, *self.axes, *others], 32)}")

    def __contains__(self, key: object) -> bool:
        return key in (
            (*self.names, *self.axes, *self.scalars, *self._constants) if isinstance(key, str) else self[...]
        )

    def __iter__(self) -> Iterator[Any]:
        """Python would index until it fails, which JAX's arrays never do."""
        return iter(self[...])

    def average(self, values: Any) -> Any:
        """The mean of `(*space)` values over the fluid, with each cell weighted by its size.

        Values with further axes, such as the frame itself, keep those.
        """
        xp, space = np if isinstance(self, np.ndarray) else jnp, self.weights.shape
        weights = self.weights.reshape(*space, *[1] * (xp.ndim(values) - len(space)))
        return (xp.where(weights > 0, values, 0) * weights).mean(axis=tuple(range(len(space))))


class Frame(_Named, np.ndarray):  # type: ignore[misc]
    """What a quantity is a function of: one frame, as a `(*space, channel)` array in physical units.

    `frame[name]` is a field or a constant field as `(*space)`, a scalar, or an axis's points shaped to broadcast.
    `frame.average(values)` is their mean over the fluid, by the cells' sizes. Solid cells are NaN.

    Attributes:
        fields: the plain array.
        names: its channels: the fields that are forecast, in the data's order.
        coordinates: each axis's points, by name.
        scalars: the trajectory's parameters, by name.
        weights: `(*space)`, each cell's size, which is 0 if it is solid. They average 1.
    """


class Quantities:
    """Those that JAX can trace run on the device. Any other gets NumPy arrays, a frame at a time."""

    def __init__(self, functions: Mapping[str, Quantity], names: Sequence[str], example: Trajectory) -> None:
        """`names` are the fields of the chunks to come. `example` is on their grid, and its last frame is tried."""
        if not isinstance(functions, Mapping) or not all(
            isinstance(k, str) and callable(f) for k, f in functions.items()
        ):
            raise InputError("quantities must give functions of a frame by name, such as {'Nu': nusselt}")
        self.functions, self._axes = dict(functions), example.axes
        self._fields = tuple(name for name in example.names or names if name in names)
        self._order = [list(names).index(name) for name in self._fields]
        self.trials: dict[str, float] = {}
        self._traced: dict[str, Callable[..., Array]] = {}
        if functions:
            frame = np.asarray(example[-1:].fields)[0][..., [*map(list(example.names or names).index, self._fields)]]
            for name in functions:
                self._try(name, frame, Surroundings.of(example), example.source)

    @property
    def names(self) -> list[str]:
        return list(self.functions)

    def __call__(
        self, chunk: Float[Array, "member frame *space channel"], surroundings: Surroundings
    ) -> Float[np.ndarray | Array, "member frame quantity"]:
        on_host = (
            None if len(self._traced) == len(self.functions) else self._as_given(np.asarray(chunk), surroundings, np)
        )
        columns = [
            self._traced[name](chunk, surroundings) if name in self._traced else self._each(name, on_host, surroundings)
            for name in self.functions
        ]
        return (jnp if self._traced else np).stack(columns, axis=-1)

    def describe(self) -> list[Any]:
        """What changes when a function does: its code, and its value on one frame."""
        codes = [getattr(function, "__code__", None) for function in self.functions.values()]
        plain = [
            code and (code.co_code, code.co_names, [x for x in code.co_consts if np.isscalar(x)]) for code in codes
        ]
        return [self.trials, plain]

    def _try(self, name: str, frame: np.ndarray, surroundings: Surroundings, source: str) -> None:
        try:
            given = self._call(name, frame, surroundings)
            if given is None or np.iscomplexobj(given):
                raise TypeError(f"it gives {given}, and not a real number")
            value = np.asarray(given, float)
        except Exception as error:
            raise InputError(
                f"the quantity {name} fails on a frame of {source}, an array of {by(frame.shape)} that also gives "
                f"fields by name, as in frame[{self._fields[0]!r}]: {type(error).__name__}: {error}"
            ) from error
        if value.size != 1:
            raise InputError(f"the quantity {name} must give one number for a frame, and gives {by(value.shape)}")
        if not np.isfinite(value).all() and not surroundings.weights.all():
            raise InputError(
                f"the quantity {name} is {value.item()} on a frame of {source}. Solid cells are NaN, and "
                "frame.average(values) leaves them out"
            )
        self.trials[name] = value.item()
        program = jax.jit(partial(self._all_at_once, name))
        try:
            program.trace(jax.ShapeDtypeStruct((1, 1, *frame.shape), np.float32), surroundings)
            self._traced[name] = program
        except Exception as error:  # it has just run on NumPy arrays, so this is only about tracing
            log.debug("The quantity %s runs on the host: %s", name, error)

    def _as_given(self, chunk: Any, surroundings: Surroundings, xp: Any) -> Any:
        return xp.where(surroundings.weights[None, None, ..., None] > 0, chunk[..., np.array(self._order)], np.nan)

    def _all_at_once(self, name: str, chunk: Array, surroundings: Surroundings) -> Float[Array, "member frame"]:
        def one(values: Array) -> Array:
            frame = _Named()._hold(values, self._fields, self._axes, surroundings)
            return jnp.asarray(self.functions[name](frame), jnp.float32).reshape(())

        # A frame at a time, so that its memory is small beside the chunk's.
        return jax.lax.map(jax.vmap(one), self._as_given(chunk, surroundings, jnp).swapaxes(0, 1)).T

    def _each(self, name: str, chunk: Any, surroundings: Surroundings) -> Float[np.ndarray, "member frame"]:
        values, fluid = np.full(chunk.shape[:2], np.nan, np.float32), surroundings.weights > 0
        finite = (np.isfinite(chunk) | ~fluid[..., None]).reshape(*values.shape, -1).all(axis=-1)
        for place in zip(*np.nonzero(finite), strict=True):
            with np.errstate(all="ignore"):
                try:
                    values[place] = np.reshape(self._call(name, chunk[place], surroundings), ())
                except Exception as error:
                    raise InputError(
                        f"the quantity {name} fails on a later frame: {type(error).__name__}: {error}. "
                        "Let it give NaN where it is not defined"
                    ) from error
        return values

    def _call(self, name: str, values: np.ndarray, surroundings: Surroundings) -> Any:
        values = values.copy()  # a function may write to it
        return self.functions[name](values.view(Frame)._hold(values, self._fields, self._axes, surroundings))
