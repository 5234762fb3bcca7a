"""Poseidon (Herde et al. 2024): a SwinV2 U-Net from one square state to a later one."""

from jaxretro.backbones.poseidon.config import PoseidonConfig
from jaxretro.backbones.poseidon.simulator import Poseidon
from jaxretro.core.family import Family

POSEIDON = Family(
    name="poseidon",
    simulator=Poseidon,
    config=PoseidonConfig,
    retrofit_defaults={"extends": "retrofit/poseidon"},
    converter="jaxretro.converters.poseidon:CONVERTER",
    exporter="jaxretro.converters.poseidon_export:plan_poseidon",
    convolves=False,
    create=Poseidon.for_data,
    reconfigure=Poseidon.reconfigure,
)

__all__ = ["Poseidon", "PoseidonConfig"]
