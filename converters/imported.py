"""A file of weights, and the user's own code that builds their module, to a simulator."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import parse
from jaxretro.backbones.imported import Imported, Site
from jaxretro.converters.branch import with_exported_branch
from jaxretro.converters.channels import Data, standardised, training_data
from jaxretro.converters.factory import make_module
from jaxretro.converters.imported_export import WEIGHTS
from jaxretro.converters.importing import from_torch
from jaxretro.converters.record import RECORD, read_record
from jaxretro.converters.saved_weights import load_into
from jaxretro.converters.source import lone_weights, named_weights
from jaxretro.core.binding import Binding
from jaxretro.core.simulator import Simulator
from jaxretro.core.weights import named_arrays, with_arrays
from jaxretro.layers.building import blank

log = logging.getLogger(__name__)

OPTIONS = ("data", "key", "channels", "binding", "history", "predicts", "scalars", "sites")


def convert_module(
    path: Path,
    model: Any,
    data: Data | None = None,
    key: str | None = None,
    channels: Sequence[str] | None = None,
    binding: Binding | None = None,
    **call: Any,
) -> Simulator:
    """`call` goes to `from_torch`."""
    if data is None:
        raise InputError("a module is captured on its data's grid and scales; name the dataset with --data or data=")
    if channels is not None and binding is not None:
        raise InputError("give --channels or --binding, not both")
    weights, train = find_weights(path), training_data(data)
    module = make_module(model)
    load_into(module, weights, key)
    if weights.name == WEIGHTS and "sites" in read_record(weights.parent).model:
        if given := [*call, *["channels"] * bool(channels), *["binding"] * bool(binding)]:
            raise InputError(
                f"{weights.parent / RECORD} describes this export; leave out {listing(given)}, or remove it"
            )
        return _as_exported(module, train, weights.parent)
    return from_torch(module, train, binding=binding if channels is None else standardised(channels, train), **call)


def find_weights(path: Path) -> Path:
    weights = path if path.is_file() else named_weights(path, [WEIGHTS]) or lone_weights(path)
    if weights is None:
        raise InputError(f"{path} has no weight file")
    return weights


def _as_exported(module: Any, train: Data, folder: Path) -> Simulator:
    record = read_record(folder)
    log.info("Taking the fields, scales, settings and any noise branch from the export in %s", folder)
    sites = parse(tuple[Site, ...], record.model.pop("sites"), folder / RECORD)
    call = {name: record.model.get(name) for name in ("history", "predicts", "scalars")}
    axes = {site.path: site.axis for site in sites} or None
    sim = from_torch(module, training_data(train), binding=record.binding, sites=axes, **call)  # type: ignore[arg-type]
    if [dataclasses.replace(site, in_decoder=False) for site in sites] != list(sim.config.sites):
        raise InputError(f"this module, or this data's grid, has other noise sites than the export in {folder}")
    empty = blank(Imported, dataclasses.replace(sim.config, sites=sites), sim.binding, None)
    return with_exported_branch(with_arrays(empty, named_arrays(sim)), folder)
