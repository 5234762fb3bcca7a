"""What leaves a system's trajectories as likely as they were."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, PositiveInt

from jaxretro._util.settings import Table, settings

Axes = Annotated[
    tuple[str, ...] | Literal["all"],
    BeforeValidator(lambda value: [value] if isinstance(value, str) and value != "all" else value),
]


@settings
class Symmetries:
    """Axes and fields go by name.

    Attributes:
        flips: the axes that may be reversed.
        rolls: the periodic axes along which fields may be shifted; `all` takes all of those.
        swaps: whether axes may change places: those of `equal` length, or `all`.
        periods: for an axis that rolls only by whole periods, such as those of a forcing, the cells in one.
        pseudoscalars: the fields that change sign in a mirror, such as vorticity. A pseudovector is listed here too.
        vectors: the components, in the order of the axes, of each vector that is not named as `velocity_x` is.
    """

    flips: Axes = ()
    rolls: Axes = ()
    swaps: Literal["none", "equal", "all"] = "none"
    periods: Table[PositiveInt] = ()
    pseudoscalars: tuple[str, ...] | None = None
    vectors: tuple[tuple[str, ...], ...] | None = None
