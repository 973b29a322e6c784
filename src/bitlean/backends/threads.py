"""Using torch in a forked child, whose parent's threads are gone."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

# OpenMP believes that this thread still has its parent's pool, and would wait for it for ever.
_forked_thread: int | None = None


def _note_fork() -> None:
    global _forked_thread
    _forked_thread = threading.get_ident()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def is_forked_thread() -> bool:
    return threading.get_ident() == _forked_thread


def safe_from_fork(work: Callable[[], Result]) -> Result:
    """Do work that uses torch. A new thread gets a new pool."""
    if not is_forked_thread():
        return work()
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(work).result()
