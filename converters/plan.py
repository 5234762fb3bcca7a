"""What exporting a simulator would write. It follows from the settings alone, so refusals come before any reading."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxretro.converters.table import Row
from jaxretro.core.binding import Binding
from jaxretro.core.weights import Arrays


class WeightFile(NamedTuple):
    """`prepare` turns our arrays into those that the table names, where upstream holds the model in another form."""

    table: Sequence[Row]
    nested_under: tuple[str, ...] = ()
    prepare: Callable[[Arrays], Arrays] = dict


@dataclass
class Plan:
    """Files and links are by their paths within the folder. `model`, `binding` and `differences` are a `Record`'s."""

    weights: dict[str, WeightFile]
    configs: dict[str, dict[str, Any]]
    links: dict[str, str] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)
    binding: Binding | None = None
    differences: list[str] = field(default_factory=list)
    #: What upstream takes with each call, and so the user has to pass.
    arguments: str | None = None
