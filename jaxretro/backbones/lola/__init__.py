"""Lola (Rozet et al. 2025): a masked transformer over short windows, in an autoencoder's latent space or on pixels."""

import dataclasses

import jax
import numpy as np

from jaxretro.backbones.lola.config import (
    AutoencoderConfig,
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
from jaxretro.core.family import Family

LOLA = Family(
    name="lola",
    simulator=Lola,
    config=LolaConfig,
    retrofit_defaults={"extends": "retrofit/lola"},
    scratch_defaults={"label": {"scalars": "varying", "scales": "data"}},
    converter="jaxretro.converters.lola:CONVERTER",
    exporter="jaxretro.converters.lola_export:plan_lola",
    convolves=False,
    create=Lola.for_data,
    create_on_autoencoder=Lola.for_data,
    as_denoiser=LolaDiffusion.from_lola,
)
DIFFUSION = dataclasses.replace(
    LOLA,
    name="lola_diffusion",
    simulator=LolaDiffusion,
    config=LolaDiffusionConfig,
    retrofit_defaults=None,
    converter=None,
    create=LolaDiffusion.for_data,
    create_on_autoencoder=LolaDiffusion.for_data,
    replace_draws=LolaDiffusion.replace_draws,
    count_members=lambda noise: (*np.shape(jax.tree.leaves(noise)[0]), 1, 1)[1],
)
AUTOENCODER = Family(
    name="lola_autoencoder",
    simulator=LolaAutoencoder,
    config=ReconstructionConfig,
    retrofit_defaults=None,
    exporter="jaxretro.converters.lola_export:plan_autoencoder",
    create=LolaAutoencoder.for_data,
    reconfigure=LolaAutoencoder.reconfigure,
)

__all__ = [
    "AutoencoderConfig",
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
