"""What commands tell the user, apart from their results."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from bitlean.training import processes


def note(message: str) -> None:
    if not processes.rank():
        report(message)


def report(message: str) -> None:
    """Unlike a note, it may concern only this one of several processes."""
    print(message, file=sys.stderr, flush=True)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


@contextmanager
def noting(name: str) -> Iterator[None]:
    """What that part of the library logs becomes the command's notes."""
    log = logging.getLogger(f"bitlean.{name}")
    level, propagates = log.level, log.propagate
    log.addHandler(notes := _Notes())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(notes)
        log.setLevel(level)
        log.propagate = propagates
