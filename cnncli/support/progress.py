"""Notices and progress. Both go to stderr, and only as far as the `cnncli` logger allows."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager, suppress
from typing import TypeVar

from cnncli.support.text import duration, printable

log = logging.getLogger("cnncli")

_PLAIN_LINE_SECONDS = 30

_Batch = TypeVar("_Batch", bound=Sized)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text = "\n".join(map(printable, record.getMessage().split("\n")))
        with suppress(OSError):  # no run should end because nobody reads its notices any more
            if tqdm := sys.modules.get("tqdm"):
                tqdm.tqdm.write(text, file=sys.stderr)  # steps around a bar
            else:
                print(text, file=sys.stderr)


@contextmanager
def reporting(level: int = logging.INFO) -> Iterator[None]:
    """Show messages from this level up. Inside another `reporting`, it can only show fewer."""
    before = log.level, log.propagate, log.handlers
    log.setLevel(max(level, log.level))
    log.propagate, log.handlers = False, log.handlers or [_Notices()]
    try:
        yield
    finally:
        log.setLevel(before[0])
        _, log.propagate, log.handlers = before


class Progress:
    """A bar of images done on a terminal or in a notebook, and elsewhere a plain line now and then."""

    def __init__(
        self, label: str, total: int | None, done: int = 0, delay: float = 0.5, is_wanted: bool = True
    ) -> None:
        self.label, self.total, self.done, self.note = label, total, done, ""
        self.first, self.started = done, time.monotonic()
        self.last_line = self.started if is_wanted else float("inf")
        self.bar = None
        is_watched = sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")
        if is_wanted and log.isEnabledFor(logging.INFO) and is_watched:
            from tqdm import tqdm

            self.bar = tqdm(
                desc=label, total=total, initial=done, unit=" img", leave=False, delay=delay, dynamic_ncols=True
            )

    def advance(self, images: int = 1, note: str | None = None) -> None:
        self.done += images
        self.note = note or self.note
        if self.bar is not None:
            self.bar.set_postfix_str(self.note, refresh=False)
            self.bar.update(images)
        elif (now := time.monotonic()) - self.last_line > _PLAIN_LINE_SECONDS:
            self.last_line, rate = now, (self.done - self.first) / (now - self.started)
            left = f" of {self.total:,}, {duration((self.total - self.done) / rate)} left" if self.total else ""
            log.info(f"{self.label}: {self.done:,} images{left}, {rate:,.0f} img/s {self.note}".rstrip())

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            self.bar.close()


def tracked(batches: Iterable[_Batch], label: str, images: int) -> Iterator[_Batch]:
    """The `batches`, with the progress through their `images` shown."""
    with Progress(label, images) as progress:
        for batch in batches:
            yield batch
            progress.advance(len(batch))
