"""Lola's sizes and options. Checkpoints store these, so a key's meaning never changes."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from jaxretro.settings import settings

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
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.05

    def __post_init__(self) -> None:
        if self.width % 2 or self.width % (self.heads * (2 if self.rope else 1)):
            raise ValueError(f"a width of {self.width} does not split into {self.heads} heads of even width")


@settings
class LabelConfig:
    """A label is these constant scalars, then two boundary codes per axis.

    `scalars` gives their names in any case, or only their number for a run that recorded no names; they are then taken
    in the data's order. Those named in `logged` enter as natural logarithms.
    """

    scalars: tuple[str, ...] | NonNegativeInt = ()
    logged: tuple[str, ...] = ()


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
