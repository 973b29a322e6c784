"""Giving freed memory back to the system."""

import ctypes
import platform


def release_freed_memory() -> None:
    """What training freed is in pieces that another model's weights would not fit."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
