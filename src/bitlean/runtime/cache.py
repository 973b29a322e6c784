"""The key-value caches of sequences, in pages that those with a common start share."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitlean.backends.transformer import PAGE_TOKENS

_LINE = 64
_MOST_PREFIXES, _MOST_BYTES = 16, 2**28


class _Prefix(NamedTuple):
    ids: NDArray[np.int32]
    pages: list[Tensor]


class Pages:
    """Makes pages, and remembers those of the latest sequences. A full page never changes."""

    def __init__(self, page_bytes: int) -> None:
        self.page_bytes = page_bytes
        self._prefixes: list[_Prefix] = []
        self._lock = threading.Lock()

    def _new(self) -> Tensor:
        # NumPy's zeros take no memory until they are written.
        room = np.zeros(self.page_bytes + _LINE, np.uint8)
        first = -room.ctypes.data % _LINE
        return torch.from_numpy(room[first : first + self.page_bytes])

    def extend(self, pages: list[Tensor], tokens: int) -> None:
        while len(pages) * PAGE_TOKENS < tokens:
            pages.append(self._new())

    def recall(self, ids: Sequence[int]) -> tuple[int, list[Tensor]]:
        """Return how many of these tokens have been seen in this order, and their pages."""
        wanted = np.array(ids, np.int32)
        with self._lock:
            found = [(_common(wanted, prefix.ids), prefix.pages) for prefix in self._prefixes]
        count, theirs = max(found, key=lambda pair: pair[0], default=(0, []))
        self.extend(pages := theirs[: count // PAGE_TOKENS], count)
        if count % PAGE_TOKENS:
            pages[-1].numpy()[:] = theirs[count // PAGE_TOKENS].numpy()
        return count, pages

    def remember(self, ids: Sequence[int], pages: list[Tensor]) -> None:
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
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
