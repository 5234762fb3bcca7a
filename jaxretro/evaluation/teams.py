"""Keeping every device busy: a thread for each team of them, and a queue that is one chunk deep."""

import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")


def one_behind(launched: Iterable[T]) -> Iterator[T]:
    """Each chunk once the next is queued: waiting for it leaves the device busy, yet the queue cannot grow."""
    waiting: list[T] = []
    try:
        for chunk in launched:
            yield from waiting
            waiting = [chunk]
    except (Exception, KeyboardInterrupt):
        yield from waiting  # it may finish a case, whose scores are then kept
        raise
    yield from waiting


def run_teams(work: Callable[[int], None], teams: int, stopped: threading.Event) -> None:
    if teams == 1:
        return work(0)  # in this thread, which holds the caller's JAX settings
    with ThreadPoolExecutor(teams) as threads:
        futures = [threads.submit(work, team) for team in range(teams)]
        try:
            wait(futures, return_when=FIRST_EXCEPTION)
        finally:
            stopped.set()  # after an error or Ctrl-C, the other teams need not finish
    for future in futures:
        future.result()
