"""How a process that only trains collects garbage, and keeps freed memory."""

import ctypes
import gc
import platform
import sys
from importlib import import_module
from types import ModuleType

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for them


def import_for_good(name: str) -> ModuleType:
    """Imports make a million objects and no garbage, and each full collection walks them all."""
    if name not in sys.modules and gc.isenabled():
        gc.disable()
        try:
            import_module(name)
            gc.freeze()
        finally:
            gc.enable()
    return import_module(name)


def keep_freed_memory() -> None:
    """glibc gives each step's gradients back to the system, and the next faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 2**28)
        libc.mallopt(_TRIM_THRESHOLD, 2**30)


def release_freed_memory() -> None:
    """What training freed is in pieces that another model's weights would not fit."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
