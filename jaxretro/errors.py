"""The errors that the command line reports in one line."""

from collections.abc import Iterable


class InputError(ValueError):
    """A file, setting or argument that cannot be used. The message names it and says why."""


class DivergenceError(RuntimeError):
    """Training keeps giving non-finite gradients."""


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, for a message."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest if words else "none"


def by(shape: Iterable[int]) -> str:
    """A grid or shape as people write it: 512x128."""
    return "x".join(map(str, shape)) or "a scalar"
