"""The untrained model that a run from scratch starts with, also when it resumes."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxtyping import Array, Key

from jaxretro._util.settings import unparse
from jaxretro.checkpoint import DESCRIPTION, find_checkpoint, read_description, saved_steps
from jaxretro.core.family import find_family
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory
from jaxretro.layers.building import build


def new_model(
    run: Path | None,
    family: str,
    values: Mapping[str, Any],
    data: Sequence[Trajectory],
    key: Key[Array, ""],
    autoencoder: Simulator | None = None,
) -> Simulator:
    """A run that has begun keeps the label and the scales that it then took from its data."""
    begun = read_description(find_checkpoint(run) / DESCRIPTION) if run and saved_steps(run) else None
    earlier = find_family(begun.family) if begun and begun.family else None
    if begun is None or earlier is None or not issubclass(earlier.simulator, find_family(family).simulator):
        return build(family, values, data, key, autoencoder)
    config = unparse(earlier.parse(begun.config))
    sim = build(family, {**values, **{name: config[name] for name in earlier.scratch_defaults}}, data, key, autoencoder)
    if autoencoder is None and sim.names == begun.binding.names:
        sim.binding = dataclasses.replace(
            sim.binding, channels=begun.binding.channels, constants=begun.binding.constants
        )
    return sim
