"""Walrus (McCabe et al. 2025): a space-time transformer over a short history, for any known fields in 2D and 3D."""

from jaxretro.backbones.walrus.config import DatasetConfig, WalrusConfig
from jaxretro.backbones.walrus.simulator import Walrus

__all__ = ["DatasetConfig", "Walrus", "WalrusConfig"]
