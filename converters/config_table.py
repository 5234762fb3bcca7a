"""Config tables, and the engine that runs one in either direction.

A table has the shape of upstream's config, with a `Key` in place of each value. A key that it lacks is refused.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, with_config
from typing_extensions import TypedDict  # pydantic takes Python's own only from 3.12

from jaxretro._util.errors import InputError
from jaxretro._util.settings import merged, parse

#: In place of a default, it makes a key required. In place of a value to write, it leaves the key out.
ABSENT: Any = object()

Values = dict[str, Any]


@dataclass(frozen=True)
class Key:
    """One of upstream's keys.

    Attributes:
        kind: the type of the values that convert.
        default: upstream's.
        ours: our setting, with dots between sections. By default it has the key's value.
        choices: ours for each of upstream's values, where they differ in name only.
        read: gives that setting from the key's section.
        write: the value to export, or a function that gives it from all our settings.
    """

    kind: Any = Any
    default: Any = ABSENT
    ours: str | None = None
    read: Callable[[Values], Any] | None = None
    write: Any = None
    choices: Mapping[Any, Any] | None = None


ConfigTable = Mapping[str, "Key | ConfigTable"]


class OptionalSection(dict[str, Key | ConfigTable]):
    """A section that a config may leave out."""


def inert(names: str) -> ConfigTable:
    """Keys that change no forecast, separated by spaces."""
    return dict.fromkeys(names.split(), Key(Any, None))


def only(value: Any, written: bool = False) -> Key:
    """An option of which we implement upstream's default alone."""
    return Key(Literal[value], value, write=value if written else None)


def schema(table: ConfigTable, extra: Literal["forbid", "ignore"] = "forbid") -> Any:
    """The type that checks a section, and fills in its defaults."""
    keys = {
        name: key if isinstance(key, Key) else Key(schema(key), {} if isinstance(key, OptionalSection) else ABSENT)
        for name, key in table.items()
    }
    defaults = {name: key.default for name, key in keys.items() if key.default is not ABSENT}
    section = TypedDict("section", {name: key.kind for name, key in keys.items()})  # type: ignore[misc]
    completed = BeforeValidator(lambda values: defaults | values if isinstance(values, dict) else values)
    return Annotated[with_config(extra=extra)(section), completed]


def read_config(table: ConfigTable, values: object, source: object, check: Callable[[Values], Values] = dict) -> Values:
    """The values of the table's keys. Others pass at the top level only, where the optimiser and the logs have theirs.

    `check` raises a `ValueError` for values that do not go together, and otherwise gives them back.
    """
    try:
        return parse(Annotated[schema(table, "ignore"), AfterValidator(check)], values, source)  # type: ignore[arg-type]
    except InputError as error:
        if "unknown key" not in str(error):
            raise
        raise InputError(
            f"{error}. The code that jaxretro follows has no such key, so it may change the result. If you know that "
            "it does not, delete it from a copy of the config, and name that with --config or config="
        ) from None


def to_ours(table: ConfigTable, values: Values) -> Values:
    """Our settings, from what `read_config` gave."""
    settings: Values = {}
    for name, key in table.items():
        if not isinstance(key, Key):
            settings = merged(settings, to_ours(key, values[name]))
        elif key.ours:
            setting = key.read(values) if key.read else values[name]
            setting = key.choices[setting] if key.choices else setting
            for part in reversed(key.ours.split(".")):
                setting = {part: setting}
            settings = merged(settings, setting)
    return settings


def to_theirs(table: ConfigTable, settings: object) -> Values:
    """Upstream's config, from an object that has our settings as attributes."""
    values: Values = {}
    for name, key in table.items():
        if not isinstance(key, Key):
            values[name] = to_theirs(key, settings)
        elif key.write is not None:
            values[name] = key.write(settings) if callable(key.write) else key.write
        elif key.ours:
            setting = attrgetter(key.ours)(settings)
            values[name] = {ours: theirs for theirs, ours in key.choices.items()}[setting] if key.choices else setting
    return {name: value for name, value in values.items() if value is not ABSENT}
