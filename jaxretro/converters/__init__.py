"""PyTorch checkpoints to simulators, and back. Both ways need the `convert` extra."""

import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxretro.converters import lola, poseidon, walrus
from jaxretro.converters.exporting import export
from jaxretro.converters.hub import locate
from jaxretro.errors import InputError, listing
from jaxretro.simulator import Simulator

__all__ = ["convert", "export"]


def convert(
    source: str | os.PathLike[str],
    *,
    autoencoder: str | os.PathLike[str] | None = None,
    context: int | None = None,
    jitter: bool | None = None,
    patch: int | Sequence[int] | None = None,
    lead_time: float | None = None,
) -> Simulator:
    """Converts a PyTorch checkpoint exactly. Nothing in the files is run as code.

    Args:
        source: a weight file, a run or checkpoint folder, or a hub id. The config beside it tells the family.
        autoencoder: Lola's autoencoder, as a run folder or weight file, if `source` does not hold or link to it.
        context: how many frames a rollout gives the network. By default 1 for Lola, and as in training for Walrus.
        jitter: whether Walrus shifts its patches at random; as its config says by default.
        patch: Walrus's patch size, for all axes or for each; by default it follows from the grid.
        lead_time: how far one application of Poseidon advances, in its own units; 0.05 by default.
    """
    path = Path(source)
    path = locate(
        walrus.followed(path) if path.parent.name == "checkpoints" and path.name in ("best", "last") else path
    )
    family, converter = _recognise(path)
    options = {"autoencoder": autoencoder, "context": context, "jitter": jitter, "patch": patch, "lead_time": lead_time}
    given = {name: value for name, value in options.items() if value is not None}
    if foreign := [name for name in given if name not in inspect.signature(converter).parameters]:
        raise InputError(f"{source} is a {family} checkpoint, which takes no {listing(foreign)}")
    return converter(path, **given)


def _recognise(path: Path) -> tuple[str, Callable[..., Simulator]]:
    folder = path if path.is_dir() else path.parent
    if (folder / lola.CONFIG).is_file() and not (folder / walrus.CONFIG).is_file():
        return "Lola", lola.convert_lola
    if (folder / poseidon.CONFIG).is_file() and not (folder / walrus.CONFIG).is_file():
        return "Poseidon", poseidon.convert_poseidon
    if walrus.find_config(path):
        return "Walrus", walrus.convert_walrus
    raise InputError(
        f"{folder} has no config.yaml (Lola), {walrus.CONFIG} (Walrus) or {poseidon.CONFIG} (Poseidon); "
        "weights convert only beside their config"
    )
