"""What commands tell the user, apart from their results."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from bitlean.errors import UserError


def note(message: str) -> None:
    """Of the processes that torchrun starts, only the first tells it."""
    if "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0":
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


@contextmanager
def refusing() -> Iterator[None]:
    """The library's refusals become the command's."""
    try:
        yield
    except (ValueError, NotImplementedError, ModuleNotFoundError) as error:
        raise UserError(str(error)) from error
