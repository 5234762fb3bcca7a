"""A trained simulator back in the user's own PyTorch module."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from jaxretro._util.errors import InputError
from jaxretro._util.extras import import_extra
from jaxretro.converters.exporting import described, planned
from jaxretro.converters.table import as_state_dict
from jaxretro.core.simulator import Simulator

if TYPE_CHECKING:
    import torch

    from jaxretro.converters.ensemble import Ensemble


def to_torch(
    sim: Simulator | str | os.PathLike[str], module: "torch.nn.Module", *, allow_differences: bool = False
) -> "Ensemble":
    """A copy of the module with the simulator's weights and noise branch, called as `ensemble(x, noise=z)`.

    Its `rollout` forecasts in physical units, with the simulator's scales and calibration.

    Args:
        sim: a simulator, a checkpoint or a run folder: from `from_torch`, or a retrofitted Poseidon or Walrus.
        module: the network that it came from, with any weights. It is left as it was, and another one is refused.
        allow_differences: as in `export`.
    """
    torch = import_extra("torch")
    from jaxretro.converters import ensemble

    if not isinstance(module, torch.nn.Module):
        raise InputError(f"to_torch takes a simulator and then a torch.nn.Module, and not a {type(module).__name__}")
    if not isinstance(sim, Simulator | str | os.PathLike):
        raise InputError(f"to_torch takes a simulator or its folder first, and not a {type(sim).__name__}")
    plan, sim, read_arrays = planned(sim, Path.cwd(), allow_differences)
    if plan.ensemble is None:
        raise InputError(f"PyTorch's code runs this {type(sim).__name__} without hooks; write its files with export")
    arrays = read_arrays()
    weights, *noise = (
        {key: torch.from_numpy(each.read()) for key, each in as_state_dict(file.table, file.prepare(arrays)).items()}
        for file in plan.weights.values()
    )
    description = described(plan, sim, arrays)
    try:
        return ensemble.build(module, description, weights, noise[0] if noise else {})
    except ValueError as error:
        raise InputError(str(error)) from error
