"""Packages that only some jobs need."""

from importlib import import_module
from typing import Any

from packaging.version import Version

from jaxretro._util.errors import InputError

OLDEST_TORCH = "2.10"


def import_extra(name: str, extra: str = "convert") -> Any:
    package = name.partition(".")[0]
    try:
        module = import_module(name)
    except ModuleNotFoundError:
        raise InputError(
            f"this needs {package}: install jaxretro's `{extra}` extra, or `pip install {package}`"
        ) from None
    if package == "torch":  # many have it already, and so never meet the extra's bound
        _require_safe_torch(import_module("torch").__version__)
    return module


def _require_safe_torch(version: str) -> None:
    if Version(version) < Version(OLDEST_TORCH):  # its pre-releases too, most of which lack the fix
        raise InputError(
            f"torch {version} is too old: before {OLDEST_TORCH}, a crafted checkpoint can run code despite "
            f'weights_only=True (CVE-2026-24747). Run `pip install "torch>={OLDEST_TORCH}"`, or convert in another '
            "environment; the converted checkpoint needs no torch"
        )
