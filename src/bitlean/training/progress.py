"""What a job shows while it runs."""

import logging
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from bitlean.training import processes

log = logging.getLogger("bitlean.training")


def bar(name: str, items: Iterable[Any] | None = None, **options: Any) -> "tqdm[Any]":
    gap = 0.1 if sys.stderr and sys.stderr.isatty() else 15  # a log file keeps every redraw
    return tqdm(items, name, mininterval=gap, disable=bool(processes.rank()), **options)


@contextmanager
def silenced() -> Iterator[None]:
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled
