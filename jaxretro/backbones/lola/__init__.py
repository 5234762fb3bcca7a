"""Lola (Rozet et al. 2025): a masked transformer over short windows, in an autoencoder's latent space or on pixels."""

from jaxretro.backbones.lola.config import (
    AutoencoderConfig,
    DiffusionConfig,
    LabelConfig,
    LolaConfig,
    LolaDiffusionConfig,
    MaskConfig,
    ReconstructionConfig,
    TransformerConfig,
)
from jaxretro.backbones.lola.diffusion import LolaDiffusion
from jaxretro.backbones.lola.reconstruction import LolaAutoencoder
from jaxretro.backbones.lola.simulator import Lola

__all__ = [
    "AutoencoderConfig",
    "DiffusionConfig",
    "LabelConfig",
    "Lola",
    "LolaAutoencoder",
    "LolaConfig",
    "LolaDiffusion",
    "LolaDiffusionConfig",
    "MaskConfig",
    "ReconstructionConfig",
    "TransformerConfig",
]
