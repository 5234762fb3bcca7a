"""Poseidon's folders, as `transformers` or Walrus's trainer saves them, to a simulator."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from jaxretro.backbones import blank
from jaxretro.backbones.poseidon import Poseidon, PoseidonConfig
from jaxretro.backbones.poseidon.simulator import raw_binding, require_channels
from jaxretro.binding import Binding
from jaxretro.converters.poseidon_config import Scot, WrappedRun
from jaxretro.converters.poseidon_keys import poseidon_rows
from jaxretro.converters.record import restored
from jaxretro.converters.sections import read_config
from jaxretro.converters.source import POSEIDON_CONFIG, Source, lone_weights, named_weights, numbered
from jaxretro.converters.table import filled
from jaxretro.converters.torch_file import read_state_dict, without_prefix
from jaxretro.converters.walrus_run import read_weights
from jaxretro.errors import InputError, listing
from jaxretro.settings import parse

log = logging.getLogger(__name__)

CONFIG = POSEIDON_CONFIG
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_OUTPUTS = {"state": "state", "change": "increment"}


def convert_poseidon(
    source: Source, lead_time: float | None = None, binding: Binding | None = None, predicts: str | None = None
) -> Poseidon:
    # `transformers` writes keys of its own that vary with its version, and ScOT reads none but those that we know.
    if unknown := sorted(set(source.values) - set(Scot.model_fields) - Scot.inert_keys()):
        log.warning(
            "%s has keys that ScOT does not read, and nor does jaxretro: %s", source.config, listing(unknown, 99)
        )
    scot = parse(Scot, {key: value for key, value in source.values.items() if key not in unknown}, source.config)
    scot.warn_of_dropout(source.config)
    model, recorded = restored(source, scot.translate(), None, lead_time=lead_time)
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


def convert_wrapped_poseidon(source: Source, binding: Binding | None = None) -> Poseidon:
    run = read_config(WrappedRun, source.values, source.config)
    run.trainer.check(source.config, is_random=False)
    run.model.warn_of_dropout(source.config)
    config, own = parse(PoseidonConfig, run.translate(), source.config), run.binding()
    if given := _checked(config, binding):
        # What the binding leaves at its default is the run's.
        stated = {key: value for key, value in vars(given).items() if value != getattr(Binding(), key)}
        own = dataclasses.replace(own, **stated)
    weights, state = read_weights(source.path)
    sim = blank(Poseidon, config, own, None)
    return filled(sim, {weights: (list(poseidon_rows(config)), without_prefix(state, "inner_model."))})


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
