"""Lola's sizes and options. Checkpoints store these, so a key's meaning never changes."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxretro._util.settings import settings
from jaxretro.core.binding import Channel
from jaxretro.core.noise import DiffusionConfig

Rate = Annotated[float, Field(ge=0, lt=1)]
Saturation = Literal["softclip2", "softclip", "tanh", "arcsinh", "rmsnorm"] | None


@settings
class AutoencoderConfig:
    """One entry of `widths`, `blocks` and `heads` per level, from fine to coarse. No heads means no attention."""

    latent_channels: PositiveInt
    widths: tuple[PositiveInt, ...]
    blocks: tuple[NonNegativeInt, ...]
    heads: tuple[NonNegativeInt, ...]
    ffn_factor: PositiveInt = 1
    saturation: Saturation = "softclip2"
    periodic: bool = False

    def __post_init__(self) -> None:
        if not 0 < len(self.widths) == len(self.blocks) == len(self.heads):
            raise ValueError("the autoencoder's widths, blocks and heads need one entry per level")
        if any(heads and width % heads for width, heads in zip(self.widths, self.heads, strict=True)):
            raise ValueError("the autoencoder's heads must divide their level's width")

    @property
    def reduction(self) -> int:
        return 2 ** (len(self.widths) - 1)


@settings
class ReconstructionConfig:
    """An autoencoder in training. `space_axes` and `channels`, with their scales, default to the data's."""

    autoencoder: AutoencoderConfig
    space_axes: Annotated[int, Field(ge=1, le=3)] | None = None
    channels: tuple[Channel, ...] = ()
    dropout: Rate = 0.05
    latent_noise: NonNegativeFloat = 0.0


@settings
class TransformerConfig:
    """`patch` has one entry for time and one for each space axis."""

    patch: Annotated[tuple[PositiveInt, ...], Field(min_length=2, max_length=4)]
    width: PositiveInt = 1024
    blocks: PositiveInt = 16
    heads: PositiveInt = 8
    embedding: PositiveInt = 256
    ffn_factor: PositiveInt = 4
    qk_norm: bool = True
    rope: bool = True
    dropout: Rate = 0.05

    def __post_init__(self) -> None:
        if self.width % 2 or self.width % (self.heads * (2 if self.rope else 1)):
            raise ValueError(f"a width of {self.width} does not split into {self.heads} heads of even width")


@settings
class LabelConfig:
    """A label is these constant scalars, then two boundary codes per axis.

    `scalars` gives their names in any case, or only their number for a run that recorded no names; they are then taken
    in the data's order. A new model may ask for `all` of its data's, or for those `varying` between trajectories.
    Those in `logged` enter as natural logarithms. `scales` then has a mean and a deviation for each, which a new model
    may take from its `data`. Without `boundaries`, the codes are zeros.
    """

    scalars: tuple[str, ...] | NonNegativeInt | Literal["all", "varying"] = ()
    logged: tuple[str, ...] = ()
    scales: tuple[tuple[float, PositiveFloat], ...] | Literal["data"] = ()
    boundaries: bool = True

    def __post_init__(self) -> None:
        count = len(self.scalars) if isinstance(self.scalars, tuple) else self.scalars
        if self.scales not in ((), "data") and len(self.scales) != count:
            raise ValueError("the label's scales need a mean and a deviation for each of its scalars")


@settings
class MaskConfig:
    """A training window gives `least + Poisson(rate) mod (window - least)` frames: the first ones with probability
    `forward`, otherwise the last."""

    rate: Annotated[NonNegativeFloat, Field(le=100)] = 1.0
    forward: Annotated[float, Field(ge=0, le=1)] = 0.66
    least: NonNegativeInt = 1


@settings
class LolaConfig:
    """A rollout gives `context` frames of each `window` and predicts the rest. No autoencoder means pixel space."""

    transformer: TransformerConfig
    autoencoder: AutoencoderConfig | None = None
    label: LabelConfig | None = None
    mask: MaskConfig = MaskConfig()
    window: PositiveInt = 5
    context: PositiveInt = 1

    def __post_init__(self) -> None:
        if max(self.context, self.mask.least) >= self.window:
            raise ValueError(f"a window of {self.window} frames must be longer than the frames that it is given")
        if self.window % self.transformer.patch[0]:
            raise ValueError(f"a window of {self.window} frames does not split into {self.transformer.patch[0]}s")

    @property
    def space_axes(self) -> int:
        return len(self.transformer.patch) - 1

    @property
    def label_features(self) -> int:
        if self.label is None:
            return 0
        scalars = self.label.scalars
        return (scalars if isinstance(scalars, int) else len(scalars)) + 2 * self.space_axes


@settings
class LolaDiffusionConfig(LolaConfig):
    diffusion: DiffusionConfig = DiffusionConfig()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.transformer.embedding % 2:
            raise ValueError(f"diffusion needs an even embedding; got {self.transformer.embedding}")
