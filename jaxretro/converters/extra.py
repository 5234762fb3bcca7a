"""The packages that only converting needs."""

from importlib import import_module
from typing import Any

from jaxretro.errors import InputError


def import_extra(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError:
        name = name.partition(".")[0]
        raise InputError(
            f"converting needs {name}: install jaxretro's `convert` extra, or `pip install {name}`"
        ) from None
