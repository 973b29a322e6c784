"""What the readers tell their caller: an error, or a line of the log."""

import logging
from collections.abc import Iterable

log = logging.getLogger("bitlean.data")


class DataError(ValueError):
    """A file that cannot be read as it is. The message names the place and the remedy."""


def quoted(value: str, limit: int = 40) -> str:
    return repr(value if len(value) <= limit else value[:limit] + "...")


def listed(values: Iterable[str], limit: int = 8) -> str:
    shown = [quoted(value) for value in values]
    return ", ".join(shown[:limit]) + (f" and {len(shown) - limit} more" if shown[limit:] else "")
