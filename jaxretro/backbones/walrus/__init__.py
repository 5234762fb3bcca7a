"""Walrus (McCabe et al. 2025): a space-time transformer over a short history, for any known fields in 2D and 3D."""

from jaxretro.backbones.walrus.config import DatasetConfig, WalrusConfig
from jaxretro.backbones.walrus.draws import as_entries, replace_draws
from jaxretro.backbones.walrus.simulator import Walrus
from jaxretro.core.family import Family
from jaxretro.core.noise import count_members

WALRUS = Family(
    name="walrus",
    simulator=Walrus,
    config=WalrusConfig,
    retrofit_defaults={"extends": "retrofit/walrus"},
    scratch_defaults={"relative": True},
    converter="jaxretro.converters.walrus:CONVERTER",
    exporter="jaxretro.converters.walrus_export:plan_walrus",
    convolves=False,
    create=Walrus.for_data,
    reconfigure=Walrus.reconfigure,
    unused_weights=Walrus.unused_weights,
    replace_draws=lambda sim, drawn, given: replace_draws(drawn, given, sim.history_length),
    count_members=lambda noise: count_members(as_entries(noise).get("noise")),
)

__all__ = ["DatasetConfig", "Walrus", "WalrusConfig"]
