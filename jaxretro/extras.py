"""Packages that only some jobs need."""

from importlib import import_module
from typing import Any

from jaxretro.errors import InputError


def import_extra(name: str, extra: str = "convert") -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError:
        name = name.partition(".")[0]
        raise InputError(f"this needs {name}: install jaxretro's `{extra}` extra, or `pip install {name}`") from None
