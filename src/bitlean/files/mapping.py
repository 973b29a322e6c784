"""Files that are mapped into memory, and what tells one version of a file from the next."""

import mmap
import os
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Identity(NamedTuple):
    """Any write to a file moves `changed`, which unlike `modified` no program can set back."""

    path: str
    inode: int
    size: int
    modified: int  # both in nanoseconds
    changed: int

    @classmethod
    def of(cls, path: Path | str, status: os.stat_result | None = None) -> "Identity":
        status = status or Path(path).stat()
        times = status.st_mtime_ns, status.st_ctime_ns
        return cls(os.path.realpath(path), status.st_ino, status.st_size, *times)


class MappedFile:
    """If it is `writable`, changes stay in this process, and never reach the file."""

    def __init__(self, path: Path, writable: bool = False, in_huge_pages: bool = False) -> None:
        self.path, self._writable = path, writable
        with path.open("rb") as file:
            self.identity = Identity.of(path, os.fstat(file.fileno()))
            if not self.identity.size:
                raise ValueError("it is empty")
            access = mmap.ACCESS_COPY if writable else mmap.ACCESS_READ
            self.data = mmap.mmap(file.fileno(), 0, access=access)
        if in_huge_pages and hasattr(mmap, "MADV_HUGEPAGE"):
            with suppress(OSError):  # the kernel has none
                self.data.madvise(mmap.MADV_HUGEPAGE)

    def view(self, offset: int, size: int) -> NDArray[np.uint8]:
        """Its pages leave this process's memory once it and all views of it are gone."""
        array = np.frombuffer(self.data, np.uint8, size, offset)
        if size and not self._writable and hasattr(mmap, "MADV_DONTNEED"):
            start = offset - offset % mmap.PAGESIZE
            release = partial(self.data.madvise, mmap.MADV_DONTNEED, start, offset + size - start)
            weakref.finalize(array, release).atexit = False
        return array
