"""The memory that the caches of all sequences share, of one model or of several."""

import re
import threading
import weakref
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from bitlean.engine.cache_layout import Page
from bitlean.errors import UserError
from bitlean.formats.floats import aligned_zeros
from bitlean.native.threads import control_groups

_SHARE = 0.5  # of the free memory
_LEAST = 2**26  # by default. Short chats stay below it, and never ask the system.
_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


class Budget:
    """It counts each page from when it is taken until nothing refers to it."""

    def __init__(self, limit: int | None = None) -> None:
        """By default, a share of what is free when the caches first grow large."""
        self._given, self.used = limit, 0
        self._lock = threading.RLock()  # a page may be collected while this thread has it
        self._keepers: list[weakref.ref[Any]] = []
        self.line: list[object] = []  # the schedulers whose sequences wait, which take turns

    @cached_property
    def limit(self) -> int:
        return self._given or max(int(_SHARE * free_memory()), _LEAST)

    def holds(self, size: int) -> bool:
        """If nothing else were in it."""
        return (size <= _LEAST and not self._given) or size <= self.limit

    def add_keeper(self, keeper: Any) -> None:
        """It has `forget_oldest`, and `oldest_use`, which is None if there is nothing to forget."""
        with self._lock:
            self._keepers = [*(one for one in self._keepers if one()), weakref.ref(keeper)]

    def make_room(self, size: int) -> bool:
        """Forget the prompts that were used longest ago, until so many more bytes fit."""
        while size and not self.holds(self.used + size):
            keepers = filter(None, (one() for one in self._keepers))
            uses = {keeper: use for keeper in keepers if (use := keeper.oldest_use())}
            if not uses:
                return False
            min(uses, key=uses.__getitem__).forget_oldest()
        return True

    def take(self, size: int) -> Page:
        page = aligned_zeros(size)
        if size:
            self._count(size)
            weakref.finalize(page, self._count, -size).atexit = False
        return page

    def _count(self, size: int) -> None:
        with self._lock:
            self.used += size


_OF_THE_PROCESS = Budget()


def budget_of(given: "int | str | Budget | None") -> Budget:
    """From bytes, or from a text such as "2GiB"."""
    if given is None or isinstance(given, Budget):
        return given or _OF_THE_PROCESS
    if not (size := parsed_size(str(given))):
        raise UserError(f"the cache's memory must be a size such as 2GiB or 500MB, not {given!r}")
    return Budget(size)


def parsed_size(text: str) -> int | None:
    if not (match := _SIZE.fullmatch(text.strip())):
        return None
    power = " kmgt".index((match[2] or " ").lower())
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)


def free_memory(root: Path = Path("/")) -> int:
    """The machine's, or less in a container with a limit."""
    import psutil  # slow to import

    free, mount = [psutil.virtual_memory().available], root / "sys/fs/cgroup"
    for group in control_groups("memory", root):
        for file in (
            mount / group / "memory.max",
            mount / "memory" / group / "memory.limit_in_bytes",
        ):
            with suppress(OSError, ValueError):  # no such file, or "max"
                free.append(int(file.read_text()) - psutil.Process().memory_info().rss)
    return int(min(free))
