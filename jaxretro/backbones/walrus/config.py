"""Walrus's sizes and options. Checkpoints store these, so a key's meaning never changes."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from jaxretro._util.settings import Table, settings
from jaxretro.core.binding import Transform

Patch = Literal[1, 2, 4, 8, 12, 16, 24, 32]
Rate = Annotated[float, Field(ge=0, lt=1)]

#: The first rows of the field map stand for the channels that mark walls, open ends and the inside.
WALL_ROW, OPEN_ROW, INSIDE_ROW = range(3)
RESERVED_ROWS = 3


@settings
class DatasetConfig:
    """How a dataset entered the checkpoint's training, by field name and in frames.

    `folder` is its folder's name if that is not `name`, and `statistics` the file that the run names for its scales.
    """

    name: str
    transforms: Table[Transform] = ()
    history: PositiveInt | None = None
    folder: str | None = None
    statistics: str | None = None


@settings
class Conventions:
    """What Walrus's trainer does to fields on their way into a network and out of it, be that a Walrus or another."""

    history: PositiveInt = 6
    normalisation: Literal["sample", "dataset"] = "sample"
    centred: bool = False
    epsilon: PositiveFloat = 1e-5
    relative: bool = False
    masked: bool = True
    transforms: Table[Transform] = ()
    datasets: tuple[DatasetConfig, ...] = ()

    #: Whether the network sees Cartesian 2D data as 3D, with zeros for the components along the third axis.
    inflates: ClassVar[bool] = False


@settings
class WalrusConfig(Conventions):
    """By default the paper's single-system model. See `docs/walrus.md` for the meaning of each setting."""

    inflates: ClassVar[bool] = True

    fields: Table[NonNegativeInt] = ()
    width: PositiveInt = 1088
    blocks: PositiveInt = 8
    heads: PositiveInt = 16
    time_heads: PositiveInt | None = None
    hidden: PositiveInt | None = None
    inner: PositiveInt = 352
    dimensions: Annotated[tuple[Literal[1, 2, 3], ...], Field(min_length=1)] = (2, 3)
    forced_dimension: Literal[1, 2, 3] | None = None
    rotary: Literal["fixed", "learned", "learned_per_axis"] = "fixed"
    positions: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None

    causal: bool = True
    patch: Patch | tuple[Patch, ...] | None = None
    jitter: bool = True
    periodic_jitter: Literal["axis", "patch"] = "axis"
    noise_per_frame: bool = False
    output: Literal["increment", "state"] = "increment"

    drop_path: Rate = 0.05
    field_drop: Rate = 0.0
    unscored_frames: NonNegativeInt = 1

    def __post_init__(self) -> None:
        if self.width % (2 * self.heads) or self.width % (self.time_heads or self.heads):
            raise ValueError(f"a width of {self.width} does not split into {self.heads} heads of even width")
        if self.forced_dimension not in (None, *self.dimensions):
            raise ValueError(f"there is no encoder for {self.forced_dimension} axes")

    @property
    def rows(self) -> int:
        return max([RESERVED_ROWS, *(row + 1 for _, row in self.fields)])
