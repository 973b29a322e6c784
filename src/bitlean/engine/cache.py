"""The memories of sequences: making room in them, and reusing those of recent prompts."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitlean.engine.cache_layout import PAGE_TOKENS, CacheLayout, Memory, Pool
from bitlean.formats.floats import aligned_zeros

_MOST_PREFIXES, _MOST_BYTES = 16, 2**28
_KEYS_AT_ONCE = 2 * PAGE_TOKENS  # attention reads whole tiles of so many
_SPARE_TOKENS = 128  # before a window, so that a sequence can go back that far
# A chat's next prompt may differ from this one in so many last tokens, which open the reply.
_TAIL_TOKENS = 16


class _Prefix(NamedTuple):
    ids: NDArray[np.int32]
    memory: Memory  # which no step changes. Its full pages may be shared.


class Memories:
    """Makes a model's memories, and remembers those of the latest sequences."""

    def __init__(self, layout: CacheLayout, long_from: int | None) -> None:
        """A sequence of more than `long_from` tokens shares nothing with shorter ones."""
        self.layout, self._long_from = layout, long_from
        self._prefixes: list[_Prefix] = []
        self._lock = threading.Lock()

    def is_long(self, tokens: int) -> bool:
        return self._long_from is not None and tokens > self._long_from

    def new(self, tokens: int = 0) -> Memory:
        """An empty one, for a prompt of so many tokens."""
        pages: list[list[NDArray[np.uint8] | None]] = [[] for _ in self.layout.pools]
        return Memory(pages, aligned_zeros(self.layout.state_bytes), is_long=self.is_long(tokens))

    def extend(self, memory: Memory, tokens: int) -> None:
        """Make room for so many more."""
        for pool, pages in zip(self.layout.pools, memory.pages, strict=True):
            while len(pages) * PAGE_TOKENS < memory.length + tokens:
                pages.append(aligned_zeros(pool.page_bytes))

    def advance(self, memory: Memory, tokens: int) -> None:
        """After the model has read so many. Pages that have left a window are let go."""
        memory.length += tokens
        for pool, pages in zip(self.layout.pools, memory.pages, strict=True):
            first = _first_page(pool, memory.length - _SPARE_TOKENS)
            pages[:first] = [None] * first

    def recall(self, prompt: Sequence[int]) -> tuple[Memory, set[int]]:
        """Return a memory with what can be reused of the prompt, short of its last token.

        Also return the lengths at which it is worth remembering.
        """
        wanted, best, shared = np.array(prompt[:-1], np.int32), self.new(len(prompt)), 0
        with self._lock:
            prefixes = [p for p in self._prefixes if p.memory.is_long == best.is_long]
        count = 0
        for ids, memory in prefixes:
            shared = max(shared, common := _common(wanted, ids))
            if (usable := self._usable(memory, common)) > count:
                best, count = memory, usable
        # Neither a state nor a window goes back to where two prompts part, so this one stops there.
        tail = [len(prompt) - _TAIL_TOKENS] if self.layout.state_bytes else []
        stops = {stop for stop in (shared, *tail) if stop >= count + PAGE_TOKENS}
        return (self._copy(best, count) if count else best), (
            stops if tail else stops | {len(prompt)}
        )

    def remember(self, ids: Sequence[int], memory: Memory) -> None:
        """The latest stays whatever its size. The others have a budget for what they add to it."""
        pages, state = list(map(list, memory.pages)), memory.state.copy()
        new = _Prefix(np.array(ids, np.int32), Memory(pages, state, memory.length, memory.is_long))
        with self._lock:
            others = [old for old in self._prefixes if not self._replaces(new, old)]
            self._prefixes, held, total = [new], _arrays_of(new.memory), 0
            for old in others[: _MOST_PREFIXES - 1]:
                own = _arrays_of(old.memory)
                added = sum(size for key, size in own.items() if key not in held)
                if total + added <= _MOST_BYTES:
                    self._prefixes.append(old)
                    held, total = held | own, total + added

    def _replaces(self, new: _Prefix, old: _Prefix) -> bool:
        usable = self._usable(new.memory, _common(new.ids, old.ids))
        return new.memory.is_long == old.memory.is_long and usable == len(old.ids)

    def _usable(self, memory: Memory, common: int) -> int:
        """`common`, if the memory can go back to so many tokens, and else 0."""
        if self.layout.state_bytes and common < memory.length:
            return 0
        for pool, pages in zip(self.layout.pools, memory.pages, strict=True):
            if any(page is None for page in pages[_first_page(pool, common) :]):
                return 0
        return common

    def _copy(self, memory: Memory, count: int) -> Memory:
        """Of its first tokens. A full page never changes, so only the last is copied."""
        copy, full = self.new(), count // PAGE_TOKENS
        copy.state[:], copy.length, copy.is_long = memory.state, count, memory.is_long
        copy.pages = [pages[:full] for pages in memory.pages]
        for ours, theirs in zip(copy.pages, memory.pages, strict=True):
            if count % PAGE_TOKENS and (last := theirs[full]) is not None:
                ours.append(page := aligned_zeros(len(last)))
                page[:] = last
        return copy


def _first_page(pool: Pool, position: int) -> int:
    """That a token at this position reads."""
    if pool.window is None:
        return 0
    return max(position - pool.window, 0) // _KEYS_AT_ONCE * _KEYS_AT_ONCE // PAGE_TOKENS


def _arrays_of(memory: Memory) -> dict[int, int]:
    """The bytes of each, by its identity."""
    arrays = [memory.state, *(page for pages in memory.pages for page in pages)]
    return {id(array): array.nbytes for array in arrays if array is not None}


def _common(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    """The length of the start that both share."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
