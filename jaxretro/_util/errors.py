"""The errors that the command line reports in one line."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

#: Scores compare every pair of members, so a larger ensemble would take hours in silence.
MOST_MEMBERS = 4096


class InputError(ValueError):
    """A file, setting or argument that cannot be used. The message names it and says why."""


class MemoryLimitError(InputError, MemoryError):
    """No settings fit the device. The message says what the leanest would need."""


class DivergenceError(RuntimeError):
    """Training keeps giving non-finite gradients."""


@contextmanager
def naming_remedies(remedies: str) -> Iterator[None]:
    """Turns XLA's report of running out of memory into a `MemoryError` that says what would help."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error) and "Out of memory" not in str(error):
            raise
        raise MemoryError(f"the device ran out of memory; {remedies}") from error


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, for a message."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest if words else "none"


def by(shape: Iterable[int]) -> str:
    """A grid or shape as people write it: 512x128."""
    return "x".join(map(str, shape)) or "a scalar"
