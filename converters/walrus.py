"""Walrus's released files and run folders to a simulator."""

from collections.abc import Sequence

from jaxretro._util.settings import parse
from jaxretro.backbones.walrus import Walrus, WalrusConfig
from jaxretro.converters.converting import Converter
from jaxretro.converters.record import restored
from jaxretro.converters.source import WALRUS_CONFIG, WEIGHT_SUFFIXES, Source
from jaxretro.converters.table import filled
from jaxretro.converters.walrus_config import read_run, walrus_settings
from jaxretro.converters.walrus_keys import walrus_rows
from jaxretro.converters.walrus_run import read_weights
from jaxretro.converters.walrus_trainer import check_trainer, network_of
from jaxretro.core.binding import Binding
from jaxretro.layers.building import blank

CONFIG = WALRUS_CONFIG


def convert_walrus(
    source: Source, context: int | None = None, jitter: bool | None = None, patch: int | Sequence[int] | None = None
) -> Walrus:
    run = read_run(source.values, source.config)
    settings, noise = walrus_settings(run, context)
    binding = Binding(time_stride=settings.pop("time_stride"))
    settings, binding = restored(source, settings, binding, jitter=jitter, patch=patch)
    config = parse(WalrusConfig, settings, source.config)
    check_trainer(run["trainer"], source.config, is_random=config.jitter or noise is not None)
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
