"""The command line. It parses and prints; the work is done elsewhere."""

import logging
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from jaxretro._util.errors import DivergenceError, InputError
from jaxretro.cli.commands import app


class _StandardError(logging.Handler):
    """Looks `sys.stderr` up at each message, since a progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage(), file=sys.stderr)


def main() -> None:
    with reporting():
        app(prog_name="jaxretro")


@contextmanager
def reporting() -> Iterator[None]:
    """Prints the log, and exits with one line on an error that the user can mend."""
    log = logging.getLogger("jaxretro")
    log.handlers, log.propagate = [_StandardError()], False
    log.setLevel(logging.INFO)
    if not shutil.which("nvidia-smi"):
        # The dry-run extra brings CUDA's plugin, whose failure to start is no news where there is no driver.
        logging.getLogger("jax._src.xla_bridge").addFilter(lambda record: "plugin configuration" not in str(record.msg))
    try:
        yield
    except (InputError, DivergenceError, OSError, MemoryError) as error:
        message = f"error: {str(error) or type(error).__name__}"
        if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
            print(message, file=sys.stderr, flush=True)
            os._exit(1)  # a plain exit would wait for the other processes, which wait for this one
        sys.exit(message)
