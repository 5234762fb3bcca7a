"""Lola (Rozet et al. 2025): a masked transformer over short windows, in an autoencoder's latent space or on pixels."""

from jaxretro.backbones.lola.config import AutoencoderConfig, LabelConfig, LolaConfig, MaskConfig, TransformerConfig
from jaxretro.backbones.lola.simulator import Lola

__all__ = ["AutoencoderConfig", "LabelConfig", "Lola", "LolaConfig", "MaskConfig", "TransformerConfig"]
