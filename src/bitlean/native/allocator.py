"""Giving freed memory back to the system."""

import ctypes
import platform


def release_freed_memory() -> None:
    """What was freed is in pieces, which the allocator keeps and weights would not fit."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
