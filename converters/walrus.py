"""Walrus's released files and run folders to a simulator."""

from collections.abc import Sequence

from jaxretro._util.settings import parse
from jaxretro.backbones.walrus import Walrus, WalrusConfig
from jaxretro.converters.converting import Converter
from jaxretro.converters.record import restored
from jaxretro.converters.sections import read_config
from jaxretro.converters.source import WALRUS_CONFIG, WEIGHT_SUFFIXES, Source
from jaxretro.converters.table import filled
from jaxretro.converters.walrus_config import Run
from jaxretro.converters.walrus_keys import walrus_rows
from jaxretro.converters.walrus_run import read_weights
from jaxretro.converters.walrus_trainer import network_of
from jaxretro.core.binding import Binding
from jaxretro.layers.building import blank

CONFIG = WALRUS_CONFIG


def convert_walrus(
    source: Source, context: int | None = None, jitter: bool | None = None, patch: int | Sequence[int] | None = None
) -> Walrus:
    run = read_config(Run, source.values, source.config)
    binding = Binding(time_stride=run.data.module_parameters.min_dt_stride)
    values, binding = restored(source, run.translate(context), binding, jitter=jitter, patch=patch)
    config, noise = parse(WalrusConfig, values, source.config), run.model.noise()
    run.trainer.check(source.config, is_random=config.jitter or noise is not None)
    weights, state = read_weights(source.path)
    sim = blank(Walrus, config, binding, noise)
    return filled(sim, {weights: (list(walrus_rows(config, noise)), state)})


CONVERTER = Converter(
    recognises=lambda source: network_of(source.values) not in (None, "ScOTWrapper"),
    convert=convert_walrus,
    options=("context", "jitter", "patch"),
    hub={
        "polymathic-ai/walrus": (CONFIG, "walrus.pt", "walrus.safetensors"),
        "polymathic-ai/walrus_ft_*": (CONFIG, "coalesced.pth", "walrus.pt", *(f"*{end}" for end in WEIGHT_SUFFIXES)),
    },
)
