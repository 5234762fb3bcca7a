"""Turning SIGTERM and Ctrl-C into a request to stop after the current step."""

import signal
import threading
from typing import Any, NoReturn, Self


class StopRequest:
    """While this context is open, `signal` is the last one received, or 0. A second Ctrl-C interrupts at once."""

    def __init__(self, listen: bool) -> None:
        self.signal = 0
        in_main = threading.current_thread() is threading.main_thread()  # only there can Python handle signals
        self._caught = (signal.SIGTERM, signal.SIGINT) if listen and in_main else ()

    def __enter__(self) -> Self:
        self._earlier = {number: signal.signal(number, self._handle) for number in self._caught}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._earlier.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _handle(self, number: int, _: Any) -> None:
        if number == self.signal == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number


def exit_as_for(number: int) -> NoReturn:
    """What the signal would have done, had we not caught it."""
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
