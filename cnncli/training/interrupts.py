"""Ctrl-C and SIGTERM."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def _handling(handler: Callable[[int, Any], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return
    before = {number: signal.signal(number, handler) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def terminating_as_interrupt() -> Any:
    """SIGTERM raises KeyboardInterrupt, as Ctrl-C does."""
    return _handling(signal.default_int_handler)


@contextmanager
def deferred() -> Iterator[list[int]]:
    """The first signal is only noted in the list, so that a step can end and be saved. Another Ctrl-C raises."""
    received: list[int] = []

    def note(number: int, _: Any) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    with _handling(note):
        yield received
