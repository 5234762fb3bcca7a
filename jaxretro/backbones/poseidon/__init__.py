"""Poseidon (Herde et al. 2024): a SwinV2 U-Net from one square state to a later one."""

from jaxretro.backbones.poseidon.config import PoseidonConfig
from jaxretro.backbones.poseidon.simulator import Poseidon

__all__ = ["Poseidon", "PoseidonConfig"]
