"""The untrained model that a run from scratch starts with, also when it resumes."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxtyping import Array, Key

from jaxretro._util.settings import unparse
from jaxretro.backbones import build, family_config, scratch_defaults
from jaxretro.checkpoint import DESCRIPTION, find_checkpoint, read_description, saved_steps
from jaxretro.core.simulator import Simulator
from jaxretro.core.trajectory import Trajectory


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
    if begun is None or begun.family not in (family, f"{family}_diffusion"):
        return build(family, values, data, key, autoencoder)
    config = unparse(family_config(begun.family, begun.config or {}))
    sim = build(family, {**values, **{name: config[name] for name in scratch_defaults(family)}}, data, key, autoencoder)
    if autoencoder is None and sim.names == begun.binding.names:
        sim.binding = dataclasses.replace(
            sim.binding, channels=begun.binding.channels, constants=begun.binding.constants
        )
    return sim
