"""Poseidon's folders, as `transformers` or Walrus's trainer saves them, to a simulator."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import parse
from jaxretro.backbones.poseidon import Poseidon, PoseidonConfig
from jaxretro.backbones.poseidon.simulator import raw_binding, require_channels
from jaxretro.converters.channels import Data, standardised, training_data
from jaxretro.converters.converting import Converter
from jaxretro.converters.pdegym import as_upstream
from jaxretro.converters.poseidon_config import scot_settings, wrapped_settings
from jaxretro.converters.poseidon_keys import poseidon_rows
from jaxretro.converters.record import restored
from jaxretro.converters.source import POSEIDON_CONFIG, Source, lone_weights, named_weights, numbered
from jaxretro.converters.table import filled
from jaxretro.converters.torch_file import read_state_dict, without_prefix
from jaxretro.converters.walrus_run import read_weights
from jaxretro.converters.walrus_trainer import network_of
from jaxretro.core.binding import Binding, Channel
from jaxretro.layers.building import blank

log = logging.getLogger(__name__)

CONFIG = POSEIDON_CONFIG
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_OUTPUTS = {"state": "state", "change": "increment"}


def convert_poseidon(source: Source, **options: Any) -> Poseidon:
    return _convert_wrapped(source, **options) if network_of(source.values) else _convert_scot(source, **options)


def _convert_scot(
    source: Source,
    lead_time: float | None = None,
    channels: Sequence[str] | None = None,
    data: Data | None = None,
    binding: Binding | None = None,
    predicts: str | None = None,
) -> Poseidon:
    settings, as_loaded = scot_settings(source.values, source.config), dict[str, Any]()
    if data is not None and channels is None and binding is None:
        as_loaded, binding = as_upstream(data, parse(PoseidonConfig, settings, source.config).inputs, lead_time)
    elif channels is not None or data is not None:
        if channels is None or data is None or binding is not None:
            raise InputError("give --channels together with --data, or else --binding")
        binding = standardised(channels, training_data(data))
    model, recorded = restored(source, settings, None, **{"lead_time": lead_time} | as_loaded)
    if predicts is not None:
        if predicts not in _OUTPUTS:
            raise InputError(f"predicts must be {' or '.join(_OUTPUTS)}; got {predicts!r}")
        if binding is None:
            raise InputError("predicts describes a Poseidon that is trained already, so it needs a binding too")
        model["output"] = _OUTPUTS[predicts]
    elif binding is not None and recorded is None:
        model["output"] = "state"
    config = parse(PoseidonConfig, model, source.config)
    sim = blank(Poseidon, config, _checked(config, binding) or recorded or raw_binding(config), None)
    weights = _find_weights(source.path)
    return filled(sim, {weights: (list(poseidon_rows(config)), read_state_dict(weights))})


def _convert_wrapped(
    source: Source, channels: Sequence[str] | None = None, binding: Binding | None = None, **others: Any
) -> Poseidon:
    if others:
        raise InputError(f"{source.path} is a Poseidon in Walrus's trainer, which takes no {listing(others)}")
    if channels is not None and binding is not None:
        raise InputError("give --channels or --binding, not both")
    settings, own = wrapped_settings(source.values, source.config)
    config = parse(PoseidonConfig, settings | {"order": channels or ()}, source.config)
    if given := _checked(config, binding):
        _require_conventions(config, given)
        # What the binding leaves at its default is the run's.
        stated = {key: value for key, value in vars(given).items() if value != getattr(Binding(), key)}
        own = dataclasses.replace(own, **stated)
    weights, state = read_weights(source.path)
    sim = blank(Poseidon, config, own, None)
    return filled(sim, {weights: (list(poseidon_rows(config)), without_prefix(state, "inner_model."))})


def _require_conventions(config: PoseidonConfig, binding: Binding) -> None:
    """A binding may stand in for the statistics of a run of Walrus's trainer, but not contradict its config."""
    trainer, channels = config.trainer, binding.channels + binding.constants
    assert trainer is not None
    transforms = dict(trainer.transforms + (trainer.datasets[0].transforms if len(trainer.datasets) == 1 else ()))
    remedy = "; to give only the order of its channels, use --channels"
    for each in channels:
        wanted = transforms.get(each.name) or transforms.get(each.name.rpartition("_")[0], each.transform)
        if each.transform != wanted:
            raise InputError(f"this run takes {wanted}({each.name}), and the binding does not{remedy}")
        if trainer.normalisation == "sample" and each != Channel(name=each.name, transform=each.transform):
            raise InputError(f"this run scales each sample by itself, but the binding scales {each.name}{remedy}")
        if not trainer.centred and (each.mean or each.delta_mean):
            raise InputError(f"this run takes no mean off, but the binding has one for {each.name}{remedy}")


def _checked(config: PoseidonConfig, binding: Any) -> Binding | None:
    if binding is None:
        return None
    if not isinstance(binding, Binding) or binding.by_position:
        raise InputError("binding must be a Binding that names its channels, such as standardising_binding gives")
    names = binding.names + binding.of_constants.names
    if repeated := sorted({name for name in names if names.count(name) > 1}):
        raise InputError(f"the binding names {listing(repeated)} twice")
    require_channels(config, binding, "the binding")
    return binding


def _find_weights(path: Path) -> Path:
    """A run that has not finished stands for its latest checkpoint."""
    if path.is_file():
        return path
    for folder in (path, *numbered(path, "checkpoint-")):
        if weights := named_weights(folder, WEIGHT_FILES) or lone_weights(folder):
            if weights not in (path / name for name in WEIGHT_FILES):
                log.info("Reading %s", weights)
            return weights
    raise InputError(f"{path} has neither {' nor '.join(WEIGHT_FILES)}, nor another weight file")


CONVERTER = Converter(
    recognises=lambda source: network_of(source.values) == "ScOTWrapper" or "skip_connections" in source.values,
    convert=convert_poseidon,
    options=("lead_time", "channels", "data", "binding", "predicts"),
    hub={f"camlab-ethz/Poseidon-{size}": (CONFIG, *WEIGHT_FILES) for size in "TBL"},
)
