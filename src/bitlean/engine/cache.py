"""The memories of sequences: making room in them, and reusing those of recent prompts."""

import itertools
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bitlean.engine.budget import Budget
from bitlean.engine.cache_layout import PAGE_TOKENS, CacheLayout, Memory, Page, Pool

STEP_TOKENS = 512  # the most that one sequence has in a step
_MOST_PREFIXES = 32
_KEYS_AT_ONCE = 2 * PAGE_TOKENS  # attention reads whole tiles of so many
_SPARE_TOKENS = 128  # before a window, so that a sequence can go back that far
# A chat's next prompt may differ from this one in so many last tokens, which open the reply.
_TAIL_TOKENS = 16

_clock = itertools.count(1)


class _Prefix(NamedTuple):
    ids: NDArray[np.int32]
    memory: Memory  # which no step changes. Its full pages may be shared.
    use: int  # by the clock


class Recalled(NamedTuple):
    """What the cache has of a prompt."""

    memory: Memory | None  # which only `Memories.resume` may touch
    stops: set[int]  # the lengths at which the prompt is worth remembering

    @property
    def length(self) -> int:
        return self.memory.length if self.memory else 0


class Memories:
    """Makes a model's memories, and remembers those of the latest sequences while there is room."""

    def __init__(self, layout: CacheLayout, long_from: int | None, budget: Budget) -> None:
        """A sequence of more than `long_from` tokens shares nothing with shorter ones."""
        self.layout, self._long_from, self.budget = layout, long_from, budget
        self._prefixes: list[_Prefix] = []  # the latest first
        self._lock = threading.Lock()
        budget.add_keeper(self)

    def is_long(self, tokens: int) -> bool:
        return self._long_from is not None and tokens > self._long_from

    def size(self, tokens: int, reused: int = 0) -> int:
        """The bytes that a sequence needs to reach so many tokens, if it shares the first ones."""
        pages = (_new_pages(pool, tokens, reused) * pool.page_bytes for pool in self.layout.pools)
        return self.layout.state_bytes + sum(pages)

    def can_hold(self, tokens: int) -> bool:
        """Alone, beside the page and the state that it is copied from."""
        return self.budget.holds(self.size(tokens) + self.size(1))

    def new(self, tokens: int = 0, adapter: int = 0) -> Memory:
        """An empty one, for a prompt of so many tokens."""
        pages: list[list[Page | None]] = [[] for _ in self.layout.pools]
        state = self.budget.take(self.layout.state_bytes)
        return Memory(pages, state, 0, self.is_long(tokens), adapter)

    def resume(self, recalled: Recalled, tokens: int, adapter: int) -> Memory:
        """With all the pages that the rest of the prompt will take, so that no other gets them."""
        memory, full = self.new(tokens, adapter), recalled.length // PAGE_TOKENS
        for index, pool in enumerate(self.layout.pools):
            count = _new_pages(pool, tokens, recalled.length)
            memory.spare[index] = [self.budget.take(pool.page_bytes) for _ in range(count)]
        if old := recalled.memory:
            memory.state[:], memory.length = old.state, old.length
            memory.pages = [pages[:full] for pages in old.pages]
            self.extend(memory, 0)
            # A full page never changes, so only the last is copied.
            for ours, theirs in zip(memory.pages, old.pages, strict=True):
                for page, last in zip(ours[full:], theirs[full:], strict=True):
                    assert page is not None and last is not None
                    page[:] = last
        return memory

    def lacking(self, memory: Memory, tokens: int) -> int:
        """The bytes that `extend` would take."""
        count, size = -(-(memory.length + tokens) // PAGE_TOKENS), 0
        for index, (pool, pages) in enumerate(zip(self.layout.pools, memory.pages, strict=True)):
            size += max(count - len(pages) - len(memory.spare.get(index, ())), 0) * pool.page_bytes
        return size

    def extend(self, memory: Memory, tokens: int) -> None:
        """Give it pages for so many more."""
        for index, (pool, pages) in enumerate(zip(self.layout.pools, memory.pages, strict=True)):
            while len(pages) * PAGE_TOKENS < memory.length + tokens:
                spare = memory.spare.get(index)
                pages.append(spare.pop() if spare else self.budget.take(pool.page_bytes))

    def advance(self, memory: Memory, tokens: int) -> None:
        """After the model has read so many. Pages that have left a window are let go."""
        memory.length += tokens
        for pool, pages in zip(self.layout.pools, memory.pages, strict=True):
            first = _first_page(pool, memory.length - _SPARE_TOKENS)
            pages[:first] = [None] * first

    def copy_of_state(self, memory: Memory) -> Page | None:
        """If there is room for one."""
        if not self.budget.make_room(len(memory.state)):
            return None
        state = self.budget.take(len(memory.state))
        state[:] = memory.state
        return state

    def recall(self, prompt: Sequence[int], most: int, adapter: int = 0) -> Recalled:
        """Find the longest start of the prompt that can be reused, of up to `most` tokens."""
        wanted, kind = np.array(prompt[:most], np.int32), (self.is_long(len(prompt)), adapter)
        best, count, shared = None, 0, 0
        for ids, memory, _ in self._prefixes:
            if (memory.is_long, memory.adapter) == kind:
                shared = max(shared, common := common_length(wanted, ids))
                if (usable := self._usable(memory, common)) > count:
                    best, count = memory, usable
        # Neither a state nor a window goes back to where two prompts part, so this one stops there.
        tail = [len(prompt) - _TAIL_TOKENS] if self.layout.state_bytes else []
        stops = {stop for stop in (shared, *tail) if stop >= count + PAGE_TOKENS}
        return Recalled(best and self._first(best, count), stops if tail else stops | {len(prompt)})

    def remember(self, ids: Sequence[int], memory: Memory) -> None:
        if (state := self.copy_of_state(memory)) is None:
            return
        kept = replace(self._first(memory, len(ids)), state=state)
        new = _Prefix(np.array(ids, np.int32), kept, next(_clock))
        with self._lock:
            others = [old for old in self._prefixes if not self._replaces(new, old)]
            self._prefixes = [new, *others[: _MOST_PREFIXES - 1]]

    def oldest_use(self) -> int | None:
        return next((prefix.use for prefix in self._prefixes[-1:]), None)

    def forget_oldest(self) -> None:
        with self._lock:
            self._prefixes = self._prefixes[:-1]

    def _replaces(self, new: _Prefix, old: _Prefix) -> bool:
        ours, theirs = new.memory, old.memory
        is_alike = (ours.is_long, ours.adapter) == (theirs.is_long, theirs.adapter)
        return is_alike and self._usable(ours, common_length(new.ids, old.ids)) == len(old.ids)

    def _usable(self, memory: Memory, common: int) -> int:
        """`common`, if the memory can go back to so many tokens, and else 0."""
        if self.layout.state_bytes and common < memory.length:
            return 0
        for pool, pages in zip(self.layout.pools, memory.pages, strict=True):
            if any(page is None for page in pages[_first_page(pool, common) :]):
                return 0
        return common

    @staticmethod
    def _first(memory: Memory, count: int) -> Memory:
        """With the pages of so many tokens, which it shares."""
        pages = [pages[: -(-count // PAGE_TOKENS)] for pages in memory.pages]
        return replace(memory, pages=pages, length=count, spare={})


def _first_page(pool: Pool, position: int) -> int:
    """That a token at this position reads."""
    if pool.window is None:
        return 0
    return max(position - pool.window, 0) // _KEYS_AT_ONCE * _KEYS_AT_ONCE // PAGE_TOKENS


def _new_pages(pool: Pool, tokens: int, reused: int) -> int:
    """The most that a sequence has at once, of those that it does not share."""
    count = -(-tokens // PAGE_TOKENS) - reused // PAGE_TOKENS
    if pool.window is None:
        return count
    return min(
        count, (pool.window + _SPARE_TOKENS + _KEYS_AT_ONCE + STEP_TOKENS) // PAGE_TOKENS + 2
    )


def common_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    """The length of the start that both share."""
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
