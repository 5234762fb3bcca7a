"""What files do not say of themselves: the known layouts, and a user's `dataset.yaml`."""

import fnmatch
import functools
import re
from collections.abc import Mapping
from dataclasses import field
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from jaxretro._util.errors import InputError, listing
from jaxretro._util.settings import Location, parse, read_yaml, settings, shipped, shipped_names
from jaxretro.core.origins import DESCRIPTION
from jaxretro.core.symmetries import Symmetries
from jaxretro.data.reading.arrays import Store

SPLITS = ("train", "valid", "test")
#: The split that each name stands for.
SPLIT_NAMES = {split: split for split in SPLITS} | {"val": "valid", "validation": "valid"}
SPLIT_NAMES |= {"training": "train", "testing": "test"}
WELL, PLAIN = "well", "plain"

_AS_EDITORS_SAVE_IT = re.compile(r"dataset\.ya?ml(\.txt)?", re.IGNORECASE)
_PIECE = re.compile(r"[a-z]+_\d+")

# YAML reads a name such as 2024 as a number.
Text = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value)]
Names = Annotated[tuple[Text, ...], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]
Share = Annotated[int, Field(ge=0, strict=True)] | Annotated[float, Field(gt=0, lt=1, strict=True)] | Names
Scalar = float | tuple[float, ...] | str


@settings
class Splits:
    """Each is a count, a fraction, or names of files and runs. `train` comes first, and by default takes the rest."""

    by: Literal["trajectory", "time"] = "trajectory"
    train: Share | None = None
    valid: Share | None = None
    test: Share | None = None
    gap: NonNegativeInt | None = None

    def __post_init__(self) -> None:
        if (self.by == "time") != (self.gap is not None):
            raise ValueError("splits take `by: time` together with `gap`, the frames to leave out between them")
        named = {isinstance(share, tuple) for share in self.shares.values()}
        if True in named and (False in named or self.by == "time"):
            raise ValueError("splits that list files or runs cannot also count trajectories or frames")

    @property
    def are_named(self) -> bool:
        return any(isinstance(share, tuple) for share in self.shares.values())

    @property
    def shares(self) -> dict[str, Any]:
        return {split: getattr(self, split) for split in SPLITS if getattr(self, split) not in (None, 0)}


def _with_usual_names(splits: Any) -> Any:
    return {SPLIT_NAMES.get(key, key): each for key, each in splits.items()} if isinstance(splits, Mapping) else splits


@settings
class Layout:
    """The keys of `dataset.yaml`, which docs/describing.md explains. A name that ends in `?` may be absent."""

    name: Text | None = None
    path: Location | None = None
    layout: str | None = None
    files: Names = ()
    groups: Text | None = None
    join: Literal["time", "trajectory", "fields"] | None = None
    dimensions: tuple[str, ...] | dict[Text, str | tuple[str, ...]] = ()
    axes: Names = ()
    channels: tuple[str | None, ...] | dict[Text, tuple[str | None, ...]] = ()
    fields: Names | dict[str, Text] = ()
    time: PositiveFloat | str | None = None
    coordinates: dict[str, PositiveFloat | tuple[float, ...] | str] = field(default_factory=dict)
    scalars: dict[str, Scalar | dict[Text, Scalar] | None] = field(default_factory=dict)
    boundaries: Any = None
    mask: str | None = None
    fill_value: Annotated[float, Field(allow_inf_nan=True)] | None = None
    units: dict[str, Text] = field(default_factory=dict)
    attributes: dict[str, dict[str, Text]] = field(default_factory=dict)
    splits: Annotated[Splits | None, BeforeValidator(_with_usual_names)] = None
    symmetries: Symmetries | None = None

    @property
    def chosen(self) -> dict[str, str]:
        """The fields to read, from the name that each gets to the one that it has. Empty for all."""
        return self.fields if isinstance(self.fields, dict) else {name: name for name in self.fields}


@settings
class Signature:
    """A `name` in the file's name, or a piece's path; and patterns that `arrays` match, with or without their shape."""

    name: str | None = None
    arrays: tuple[str, ...] = ()

    def matches(self, store: Store, called: str) -> bool:
        if self.name and not _mentions(called, self.name):
            return False
        return all(
            fnmatch.filter(map(str, store.arrays.values()) if "(" in each else store.arrays, each)
            for each in self.arrays
        )


@settings
class Known(Layout):
    """A layout in configs/layouts.

    Attributes:
        when: how its files are recognised.
        steady: whether they hold no time series.
        names: the name of the field in each array, where it is not the array's.
        labelled: whether every labelled dimension but time is a space axis.
        last_frame: the attribute that holds the number of the last frame that was written.
        trajectories: how many there are in the published data, on which its `splits` are defined.
    """

    when: Signature = field(default_factory=Signature)
    steady: bool = False
    names: dict[str, str] = field(default_factory=dict)
    labelled: bool = False
    last_frame: str | None = None
    trajectories: PositiveInt | None = None


@functools.cache
def _known() -> dict[str, dict[str, Any]]:
    return {name: values for file in shipped_names("layouts") for name, values in shipped(f"layouts/{file}").items()}


@functools.cache
def _signature(name: str) -> Signature:
    return parse(Signature, _known()[name]["when"], name)


def recognise(store: Store) -> str:
    """A piece is called after the nearest folder that has a dataset's name."""
    names = [name for layout in _known() if (name := _signature(layout).name)]
    parts = reversed(store.path.parts) if _PIECE.fullmatch(store.path.stem) else [store.path.name]
    called = next((part for part in parts if any(_mentions(part, name) for name in names)), "")
    return next((layout for layout in _known() if _signature(layout).matches(store, called)), PLAIN)


def _mentions(text: str, name: str) -> bool:
    return name in text and bool(re.search(rf"(?<![a-zA-Z0-9]){re.escape(name)}(?![a-zA-Z0-9])", text))


def combined(name: str, told: Mapping[str, Any], source: object) -> Known:
    """A known layout with what the user has `told` on top."""
    if name != PLAIN and name not in _known():
        raise InputError(f"{source}: there is no layout {name!r}; the choices are {listing([PLAIN, *_known()], 99)}")
    published = {"trajectories": None} if "splits" in told else {}
    return parse(Known, overlaid(_known().get(name, {}), told) | published | {"layout": name}, source)


def overlaid(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    tables = [key for key in ("scalars", "coordinates", "units", "attributes") if key in values and key in changes]
    return {**values, **changes, **{key: {**values[key], **changes[key]} for key in tables}}


def find_description(folder: Path) -> Path | None:
    found = sorted(each for each in folder.glob("[dD]*") if _AS_EDITORS_SAVE_IT.fullmatch(each.name))
    if len(found) > 1:
        raise InputError(f"{folder} has both {found[0].name} and {found[1].name}; keep one, as {DESCRIPTION}")
    return found[0] if found else None


def read_description(path: Path) -> dict[str, Any]:
    try:
        return checked(read_yaml(path, may_be_empty=True), path)
    except OSError as error:
        raise InputError(f"{path} cannot be opened: {error.strerror}") from None


def checked(values: Mapping[str, Any], source: object) -> dict[str, Any]:
    """Without the keys that were left empty. Only `splits` means something so: that the published ones are off."""
    values = {key: value for key, value in values.items() if value is not None or key == "splits"}
    parse(Layout, values, source)
    return values
