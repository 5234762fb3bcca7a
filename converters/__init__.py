"""PyTorch checkpoints to simulators, and back. Both ways need the `convert` extra."""

import inspect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from jaxretro._util.errors import InputError, listing
from jaxretro.converters import lola, poseidon, walrus
from jaxretro.converters.exporting import export
from jaxretro.converters.hub import locate
from jaxretro.converters.source import family_of, followed, open_source
from jaxretro.core.binding import Binding
from jaxretro.core.simulator import Simulator

__all__ = ["convert", "export"]

_CONVERTERS: dict[str | None, Callable[..., Simulator]] = {
    "Lola": lola.convert_lola,
    "Poseidon": poseidon.convert_poseidon,
    "Poseidon in Walrus's trainer": poseidon.convert_wrapped_poseidon,
    "Walrus": walrus.convert_walrus,
}


def convert(
    source: str | os.PathLike[str],
    *,
    config: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    autoencoder: str | os.PathLike[str] | None = None,
    context: int | None = None,
    jitter: bool | None = None,
    patch: int | Sequence[int] | None = None,
    lead_time: float | None = None,
    channels: Sequence[str] | None = None,
    data: str | os.PathLike[str] | None = None,
    binding: Binding | None = None,
    predicts: Literal["state", "change"] | None = None,
) -> Simulator:
    """Converts a PyTorch checkpoint exactly. Nothing in the files is run as code.

    Args:
        source: a weight file, a run or checkpoint folder, or a hub id. Its config tells the family.
        config: the config's file, if it is not where upstream keeps it.
        revision: for a hub id, a branch, a tag or a commit. The simulator records the commit as `hub_commit`.
        autoencoder: Lola's autoencoder, as a run folder or weight file, if `source` does not hold or link to it.
        context: how many frames a rollout gives the network. By default as the config says, or else 1.
        jitter: whether Walrus shifts its patches at random; as its config says by default.
        patch: Walrus's patch size, for all axes or for each; by default it follows from the grid.
        lead_time: how far one application of Poseidon advances, in its own units; 0.05 by default.
        channels: for a Poseidon that is trained on your system already, the names of its inputs, in order.
        data: the dataset whose mean and deviation standardise those. A run of Walrus's trainer has rules of its own.
        binding: in place of both, its channels in order, with their scales.
        predicts: whether such a Poseidon gives the next `state`, the default, or the `change` to it.
    """
    path = Path(source)
    is_link = path.name in ("best", "last") and "checkpoints" in path.absolute().parts[-3:]
    path, commit = locate(followed(path) if is_link else path, revision)
    opened = open_source(path, None if config is None else Path(config))
    family = family_of(opened.values)
    options: dict[str, object] = {"autoencoder": autoencoder, "context": context, "jitter": jitter, "patch": patch}
    options |= {"lead_time": lead_time, "channels": channels, "data": data, "binding": binding, "predicts": predicts}
    given = {name: value for name, value in options.items() if value is not None}
    if foreign := [name for name in given if name not in inspect.signature(_CONVERTERS[family]).parameters]:
        raise InputError(f"{source} is a {family}, which takes no {listing(foreign)}")
    sim = _CONVERTERS[family](opened, **given)
    sim.hub_commit = commit
    return sim
