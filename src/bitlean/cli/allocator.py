"""How a command collects garbage, and keeps freed memory."""

import ctypes
import gc
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for them


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Imports and rows make millions of objects and no garbage, and a full collection walks all."""
    thresholds = gc.get_threshold()
    gc.set_threshold(50_000, 20, 1000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def keep_freed_memory() -> None:
    """glibc gives each step's gradients back to the system, and the next faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 2**28)
        libc.mallopt(_TRIM_THRESHOLD, 2**30)
