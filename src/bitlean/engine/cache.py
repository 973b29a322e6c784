"""The key-value caches of sequences, in pages that those with a common start share."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitlean.engine.interface import PAGE_TOKENS, Page
from bitlean.formats.floats import aligned_zeros

_MOST_PREFIXES, _MOST_BYTES = 16, 2**28


class _Prefix(NamedTuple):
    ids: NDArray[np.int32]
    pages: list[Page]


class Pages:
    """Makes pages, and remembers those of the latest sequences. A full page never changes."""

    def __init__(self, page_bytes: int) -> None:
        self.page_bytes = page_bytes
        self._prefixes: list[_Prefix] = []
        self._lock = threading.Lock()

    def extend(self, pages: list[Page], tokens: int) -> None:
        """Add pages until there is room for that many tokens."""
        while len(pages) * PAGE_TOKENS < tokens:
            pages.append(aligned_zeros(self.page_bytes))

    def recall(self, ids: Sequence[int]) -> tuple[int, list[Page]]:
        """Return how many of these tokens have been seen in this order, and their pages."""
        wanted = np.array(ids, np.int32)
        with self._lock:
            found = [(_common(wanted, prefix.ids), prefix.pages) for prefix in self._prefixes]
        count, theirs = max(found, key=lambda pair: pair[0], default=(0, []))
        self.extend(pages := theirs[: count // PAGE_TOKENS], count)
        if count % PAGE_TOKENS:
            pages[-1][:] = theirs[count // PAGE_TOKENS]
        return count, pages

    def remember(self, ids: Sequence[int], pages: list[Page]) -> None:
        """The latest stays whatever its size."""
        new = _Prefix(np.array(ids, np.int32), list(pages))
        with self._lock:
            others = [old for old in self._prefixes if _common(new.ids, old.ids) < len(old.ids)]
            self._prefixes, held = [new], {*map(id, pages)}
            for old in others[: _MOST_PREFIXES - 1]:
                held |= {*map(id, old.pages)}
                if len(held) * self.page_bytes <= _MOST_BYTES:
                    self._prefixes.append(old)


def _common(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    """The length of the start that both share."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
