"""Lola's conditioning vector: a trajectory's constant scalars and boundary codes."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxretro._util.errors import InputError, listing
from jaxretro.backbones.lola.config import LabelConfig
from jaxretro.core.origins import lacking_boundaries
from jaxretro.core.trajectory import Trajectory
from jaxretro.core.weights import Arrays

log = logging.getLogger(__name__)

_WIDE_RANGE = 30  # of the largest value to the smallest, from which a scalar's logarithm tells them apart better
_FIRST_LAYER = "transformer.label.embedding.hidden"


def label_for_data(config: LabelConfig, data: Sequence[Trajectory]) -> LabelConfig | None:
    """Fills in what a new model leaves to its data. It needs no label where nothing tells the trajectories apart."""
    if config.scalars == "all":
        config = dataclasses.replace(config, scalars=tuple(data[0].scalars))
    elif config.scalars == "varying":
        config = _of_what_varies(config, data)
        if not config.scalars and (not config.boundaries or len({each.boundaries for each in data}) == 1):
            return None
        log.info("The label holds what varies between trajectories: %s", listing(config.scalars or ["boundaries"]))  # type: ignore[arg-type]
    if config.scales != "data":
        return config
    columns = np.array([_scalars(config, each)[0] for each in data], np.float64).T
    logged = [name.lower() in config.logged for name in _scalar_names(config, data[0])]
    return dataclasses.replace(config, scales=tuple(map(_moments, columns, logged)))


def _moments(values: Float[np.ndarray, " trajectory"], logged: bool) -> tuple[float, float]:
    """A scalar that never varies is scaled by its size. A logarithm needs no scale, since units only shift it."""
    mean, std = float(values.mean()), float(values.std())
    size = 1.0 if logged else float(np.abs(values).max()) or 1.0
    return mean, std if std > np.finfo(np.float32).eps * size else size


def _of_what_varies(config: LabelConfig, data: Sequence[Trajectory]) -> LabelConfig:
    names = dict.fromkeys(name for each in data for name in each.scalars)
    values = {name: np.unique([each.scalars[name] for each in data if name in each.scalars]) for name in names}
    varying = tuple(name for name in names if len(values[name]) > 1)
    # `logged` goes by names in any case, so two that differ only in that are both logged or neither.
    narrow = {name.lower() for name in varying if not 0 < _WIDE_RANGE * values[name][0] < values[name][-1]}
    logged = dict.fromkeys([*config.logged, *(name.lower() for name in varying if name.lower() not in narrow)])
    known = config.boundaries and all(each.boundaries for each in data)
    return dataclasses.replace(config, scalars=varying, logged=tuple(logged), boundaries=known)


def read_label(config: LabelConfig, trajectory: Trajectory) -> Float[np.ndarray | Array, " feature"]:
    if config.boundaries and trajectory.boundaries is None:
        raise lacking_boundaries(trajectory, "this simulator")
    values, xp = _scalars(config, trajectory)
    if isinstance(config.scales, tuple) and config.scales:
        values = [(value - mean) / std for value, (mean, std) in zip(values, config.scales, strict=True)]
    codes = np.ravel(trajectory.boundaries or ()) if config.boundaries else np.zeros(2 * len(trajectory.grid))
    return xp.array([*values, *codes], np.float32)


def for_plain_labels(config: LabelConfig | None, arrays: Arrays) -> Arrays:
    """The weights that compute the same from a label as upstream builds it: unscaled, and with the boundary codes."""
    if config is None or (not config.scales and config.boundaries):
        return arrays
    kernel, bias = (np.asarray(arrays[f"{_FIRST_LAYER}.{part}"], np.float64) for part in ("kernel", "bias"))
    count = config.scalars if isinstance(config.scalars, int) else len(config.scalars)
    means, stds = np.reshape(config.scales or [(0, 1)] * count, (count, 2)).T
    kernel = np.concatenate([kernel[:count] / stds[:, None], kernel[count:] * config.boundaries])
    folded = {"kernel": kernel, "bias": bias - means @ kernel[:count]}
    return arrays | {f"{_FIRST_LAYER}.{part}": array.astype(np.float32) for part, array in folded.items()}


def _scalars(config: LabelConfig, trajectory: Trajectory) -> tuple[list[Any], Any]:
    """The values before scaling, and the array library that suits them."""
    scalars = [(name, trajectory.scalars[name]) for name in _scalar_names(config, trajectory)]
    # NumPy unless a value is traced: the data loader calls this for every sample.
    xp = jnp if any(isinstance(value, jax.core.Tracer) for _, value in scalars) else np
    values = []
    for name, value in scalars:
        logged = name.lower() in config.logged
        if xp is np and not (np.isfinite(value) and (value > 0 or not logged)):
            raise InputError(
                f"{trajectory.source}: {name} is {value}, but must be {'positive' if logged else 'finite'}"
            )
        values.append(xp.log(value) if logged else value)
    return values, xp


def _scalar_names(config: LabelConfig, trajectory: Trajectory) -> list[str]:
    if isinstance(config.scalars, int):
        if len(trajectory.scalars) != config.scalars:
            raise InputError(
                f"this simulator takes {config.scalars} scalars, but {trajectory.source} has "
                f"{len(trajectory.scalars)}: {listing(trajectory.scalars)}"
            )
        return list(trajectory.scalars)
    spelling = {name.lower(): name for name in trajectory.scalars}
    if missing := [name for name in config.scalars if name.lower() not in spelling]:
        raise InputError(
            f"{trajectory.source} lacks the scalars {listing(missing)}; it has {listing(trajectory.scalars)}"
        )
    return [name if name in trajectory.scalars else spelling[name.lower()] for name in config.scalars]
