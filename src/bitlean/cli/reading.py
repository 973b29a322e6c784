"""What the readers of users' files have to say, as a command's notes and errors."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from bitlean.cli.messages import UserError, note
from bitlean.data.messages import DataError, log


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


@contextmanager
def reporting() -> Iterator[None]:
    level, propagates = log.level, log.propagate
    log.addHandler(notes := _Notes())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    except DataError as error:
        raise UserError(str(error)) from error
    finally:
        log.removeHandler(notes)
        log.setLevel(level)
        log.propagate = propagates
