"""What the readers tell their caller: an error, or a line of the log."""

import logging
from collections.abc import Iterable

from bitlean.errors import UserError

log = logging.getLogger("bitlean.data")


class DataError(UserError):
    """Data that cannot be read as it is. The message names the place and the remedy."""


class RowError(DataError):
    """One that leaving out a row would mend."""

    def __init__(self, message: str, line: int = 0) -> None:
        super().__init__(message)
        self.line = line


def printable(text: str) -> str:
    """On one line, and without what would steer a terminal or is not allowed in XML."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def quoted(value: str, limit: int = 40) -> str:
    """For a message, cut if it is long."""
    return repr(value if len(value) <= limit else value[:limit] + "...")


def listed(values: Iterable[str], limit: int = 8) -> str:
    """For a message: the first few in quotes, and the count of the rest."""
    shown = [quoted(value) for value in values]
    return ", ".join(shown[:limit]) + (f" and {len(shown) - limit} more" if shown[limit:] else "")
