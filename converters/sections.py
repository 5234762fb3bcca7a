"""Reading upstream's configs so that no key goes unread."""

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from pydantic import BaseModel, model_validator

from jaxretro._util.errors import InputError
from jaxretro._util.settings import parse

T = TypeVar("T")


class Section(BaseModel, extra="forbid"):
    """A part of a config that shapes the result. Each key is a field, or is listed as `inert`, or is refused."""

    #: Keys that change no forecast, separated by spaces. A subclass adds to its parents'.
    inert: ClassVar[str] = ""

    @classmethod
    def inert_keys(cls) -> set[str]:
        return {key for parent in cls.__mro__ for key in vars(parent).get("inert", "").split()}

    @model_validator(mode="before")
    @classmethod
    def _without_inert_keys(cls, values: Any) -> Any:
        if not isinstance(values, Mapping):
            return values
        return {key: value for key, value in values.items() if key not in cls.inert_keys()}


def read_config(cls: type[T], values: object, source: object) -> T:
    try:
        return parse(cls, values, source)
    except InputError as error:
        if "unknown key" not in str(error):
            raise
        raise InputError(
            f"{error}. The code that jaxretro follows has no such key, so it may change the result. If you know that "
            "it does not, delete it from a copy of the config, and name that with --config or config="
        ) from None
