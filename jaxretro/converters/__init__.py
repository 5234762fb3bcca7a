"""PyTorch checkpoints to simulators. Reading them needs the `convert` extra."""

import os
from pathlib import Path

from jaxretro.converters.lola import convert_lola
from jaxretro.simulator import Simulator

__all__ = ["convert"]


def convert(
    source: str | os.PathLike[str], *, autoencoder: str | os.PathLike[str] | None = None, context: int = 1
) -> Simulator:
    """Converts a PyTorch checkpoint exactly. Nothing in the files is run as code.

    Args:
        source: a Lola run folder, whose `state.pth` is read, or another weight file inside one.
        autoencoder: the autoencoder's run folder or weight file, if `source` does not hold or link to it.
        context: how many frames of each window a rollout gives.
    """
    return convert_lola(Path(source), None if autoencoder is None else Path(autoencoder), context)
