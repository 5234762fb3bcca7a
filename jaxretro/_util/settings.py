"""Typed, immutable settings, and reading them from files."""

import dataclasses
import difflib
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, TypeVar, dataclass_transform, get_args

import pydantic
import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from jaxretro._util.errors import InputError
from jaxretro._util.files import staged

_SHORT = reprlib.Repr()
_SHORT.maxlevel, _SHORT.maxstring = 2, 120

T = TypeVar("T")
Seed = Annotated[int, pydantic.Field(ge=0, lt=2**31)]
Location = Annotated[
    Path,
    # YAML reads a folder named 2024 as a number.
    pydantic.BeforeValidator(lambda value: str(value) if type(value) in (int, float) else value),
    pydantic.AfterValidator(Path.expanduser),
]
#: A mapping in files, and its pairs in memory, which can be hashed.
Table = Annotated[
    tuple[tuple[str, T], ...],
    pydantic.BeforeValidator(lambda value: tuple(value.items()) if isinstance(value, Mapping) else value),
    pydantic.PlainSerializer(lambda pairs: dict(pairs)),
]


@dataclass_transform(frozen_default=True, kw_only_default=True)
def settings(cls: type[T]) -> type[T]:
    """A dataclass that checks its values, and is hashable so that it can be static under `jit`."""
    config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)
    return pydantic.dataclasses.dataclass(cls, config=config, frozen=True, kw_only=True)  # type: ignore[return-value]


def parse(cls: type[T], values: object, source: object, **options: Any) -> T:
    """Builds `cls` from nested mappings, or names what is wrong with them in one line."""
    try:
        return pydantic.TypeAdapter(cls).validate_python(values, **options)
    except pydantic.ValidationError as error:
        problems = "; ".join(_describe(cls, problem) for problem in error.errors()[:3])
        raise InputError(f"{source}: {problems}") from None


def unparse(value: Any) -> dict[str, Any]:
    """The inverse of `parse`, in types that JSON and YAML hold."""
    return pydantic.TypeAdapter(type(value)).dump_python(value, mode="json")


class _Loader(yaml.SafeLoader):
    """Reads 1e-4 as a number and refuses a repeated key, as YAML 1.2 does."""

    def peek(self, index: int = 0) -> str:
        """A tab, or a no-break space from a web page, looks like a space. PyYAML would take neither for one."""
        return " " if (character := super().peek(index)) in "\t\xa0" else character

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        # Here, since later the keys that `<<` brings in, which may be overridden, look like the mapping's own.
        node, seen = super().compose_mapping_node(anchor), set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if (key.tag, key.value) in seen:
                    raise yaml.MarkedYAMLError(problem=f"the key {key.value} is repeated", problem_mark=key.start_mark)
                seen.add((key.tag, key.value))
        return node


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+.0123456789")
)


def read_yaml(path: Path, may_be_empty: bool = False) -> dict[str, Any]:
    """Reads plain data: tags are refused and `${...}` stays text."""
    try:
        with path.open("rb") as file:
            values = yaml.load(file, _Loader)
    except yaml.YAMLError as error:
        remedy = "; save it as UTF-8" * isinstance(error, yaml.reader.ReaderError)
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}{remedy}") from None
    if values is None and may_be_empty:
        return {}
    if not isinstance(values, dict):
        raise InputError(f"{path} should hold `key: value` lines")
    return values


def write_yaml(path: Path, values: Mapping[str, Any]) -> None:
    with staged(path) as draft:
        draft.write_text(yaml.safe_dump(values, sort_keys=False), encoding="utf-8")


def shipped(name: str) -> dict[str, Any]:
    """The contents of `configs/<name>.yaml`."""
    return yaml.load(files("jaxretro.configs").joinpath(f"{name}.yaml").read_bytes(), _Loader)


def shipped_names(folder: str) -> list[str]:
    root = Path(str(files("jaxretro.configs"))) / folder
    return sorted(path.relative_to(root).with_suffix("").as_posix() for path in root.rglob("*.yaml"))


def override(values: Mapping[str, Any], assignments: Sequence[str]) -> dict[str, Any]:
    """Applies `key=value` assignments, in which dots reach into sections."""
    changes: dict[str, Any] = {}
    for assignment in assignments:
        if "=" not in assignment:
            raise InputError(f"expected key=value, got {assignment!r}")
        try:
            change = OmegaConf.to_container(OmegaConf.from_dotlist([assignment]))
        except (OmegaConfBaseException, yaml.YAMLError, TypeError) as error:
            raise InputError(f"cannot apply {assignment}: {' '.join(str(error).split())}") from None
        if repeated := next(_shared_keys(changes, change), None):
            raise InputError(f"{repeated} is given twice, the second time by {assignment}; give it once")
        changes = merged(changes, change)
    return merged(values, changes)


def _shared_keys(first: Any, second: Any, key: str = "") -> Iterator[str]:
    """Those at which merging `second` into `first` would replace a value."""
    if not isinstance(first, Mapping) or not isinstance(second, Mapping):
        yield key.removeprefix(".")
        return
    for name in first.keys() & second.keys():
        yield from _shared_keys(first[name], second[name], f"{key}.{name}")


def merged(values: Any, changes: Any) -> Any:
    """Sections are merged key by key, and all else is replaced."""
    if not isinstance(values, Mapping) or not isinstance(changes, Mapping):
        return changes
    return {**values, **{key: merged(values.get(key), change) for key, change in changes.items()}}


def _keys(kind: Any, prefix: str = "") -> Iterator[str]:
    """The dotted keys of a settings class, and of those within it."""
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        yield prefix + field.name
        for inner in (field.type, *get_args(field.type)):
            yield from _keys(inner, f"{prefix}{field.name}.")


def _describe(cls: type, problem: Mapping[str, Any]) -> str:
    # Pydantic names each choice of a union in the path too.
    key = ".".join(part for part in map(str, problem["loc"]) if not re.match(r"[a-z-]+\[", part))
    match problem["type"]:
        case "unexpected_keyword_argument" | "extra_forbidden":
            nearest = difflib.get_close_matches(key, list(_keys(cls)), n=1)
            return f"unknown key {key}" + (f" (did you mean {nearest[0]}?)" if nearest else "")
        case "missing":
            return f"{key} is missing"
        case "value_error":
            return str(problem["ctx"]["error"])
    return f"{key or 'the value'} is {_SHORT.repr(problem['input'])}: {problem['msg']}"
