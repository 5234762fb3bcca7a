"""Lola's conditioning vector: a trajectory's constant scalars and boundary codes."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxretro.backbones.lola.config import LabelConfig
from jaxretro.errors import InputError, listing
from jaxretro.trajectory import Trajectory


def read_label(config: LabelConfig, trajectory: Trajectory) -> Float[np.ndarray | Array, " feature"]:
    if trajectory.boundaries is None:
        raise InputError(f"{trajectory.source} has no boundaries, which this simulator takes; pass boundaries=")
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
    return xp.array([*values, *np.ravel(trajectory.boundaries)], np.float32)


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
