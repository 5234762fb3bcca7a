"""Poseidon's sizes and options. Checkpoints store these, so a key's meaning never changes."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from jaxretro._util.settings import settings
from jaxretro.backbones.walrus.config import Conventions

Side = Annotated[PositiveInt, Field(le=4096)]


@settings
class Absent:
    """An input that the data lacks, such as the density of an incompressible flow. It starts as `value` everywhere.

    Unless it is `held` there, the network's own output for it is the next step's input.
    """

    place: NonNegativeInt
    value: float
    held: bool = False


@settings
class PoseidonConfig:
    """By default Poseidon-L. See `docs/poseidon.md` for the meaning of each setting."""

    inputs: PositiveInt = 4
    outputs: PositiveInt = 4
    size: Side | tuple[Side, Side] = 128
    patch: PositiveInt = 4
    width: PositiveInt = 192
    depths: Annotated[tuple[Annotated[PositiveInt, Field(le=256)], ...], Field(min_length=1)] = (8, 8, 8, 8)
    heads: tuple[PositiveInt, ...] = (3, 6, 12, 24)
    skips: tuple[Annotated[NonNegativeInt, Field(le=256)], ...] = (2, 2, 2, 0)
    window: Annotated[int, Field(ge=2, le=64)] = 16
    mlp_ratio: PositiveFloat = 4.0
    qkv_bias: bool = True
    positions: bool = False
    conditioned: bool = True
    epsilon: PositiveFloat = 1e-5

    lead_time: NonNegativeFloat = 0.05
    residual: bool = False
    output: Literal["increment", "state"] = "increment"
    noise_form: Literal["preserving", "paper"] = "preserving"
    drop_path: Annotated[float, Field(ge=0, lt=1)] = 0.0
    trainer: Conventions | None = None
    order: tuple[str, ...] = ()
    absent: tuple[Absent, ...] = ()

    def __post_init__(self) -> None:
        if not len(self.depths) == len(self.heads) == len(self.skips):
            raise ValueError("depths, heads and skips need one entry per level")
        if any(self.width_at(level) % heads for level, heads in enumerate(self.heads)):
            raise ValueError(f"the heads must divide their level's width, which starts at {self.width} and doubles")
        cell = self.patch * 2 ** (self.levels - 1)
        if any(side % cell or side < 2 * cell for side in self.grid):
            raise ValueError(f"the image size must be a multiple of {cell}, and at least {2 * cell}; got {self.size}")
        if self.order and not len(self.order) == len(set(self.order)) == self.inputs:
            raise ValueError(f"the channels must be {self.inputs} different names; got {', '.join(self.order)}")
        places = [each.place for each in self.absent]
        if places != sorted(set(places) & set(range(self.outputs))):
            raise ValueError("the places of absent channels must rise, and be among the outputs")
        if self.residual and self.outputs > self.inputs:
            raise ValueError("a residual output needs at least as many inputs as outputs")

    @property
    def levels(self) -> int:
        return len(self.depths)

    @property
    def grid(self) -> tuple[int, int]:
        return (self.size, self.size) if isinstance(self.size, int) else self.size

    def width_at(self, level: int) -> int:
        return self.width * 2**level

    def sides_at(self, level: int) -> tuple[int, int]:
        """In tokens."""
        rows, columns = (side // self.patch // 2**level for side in self.grid)
        return rows, columns
