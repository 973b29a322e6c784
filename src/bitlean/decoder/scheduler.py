"""Sequences that generate together, within the budget. They join and leave between steps."""

import traceback
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from bitlean.decoder.generation import Generation
from bitlean.decoder.reply import Event
from bitlean.decoder.speculation import MOST_GUESSES
from bitlean.engine.cache import STEP_TOKENS, Recalled, common_length
from bitlean.engine.cache_layout import PAGE_TOKENS, Page
from bitlean.engine.language_model import Chunk, LanguageModel
from bitlean.formats.floats import Floats

# Tokens of prompts in a step beside streams, which pause for that long, or where each gives logits.
_SHORT_STEP = 128
_STREAM_TOKENS = 32  # a reply with so few to read, such as forced ones, counts as a stream


class _Turn(NamedTuple):
    """A sequence's part of a step."""

    chunk: Chunk
    guesses: list[int]  # which end the chunk
    state: Page | None  # as it was before them


class Scheduler:
    """For one thread. A sequence whose `finish_reason` is set from outside leaves too.

    One that `waits` keeps to the budget, and must be stepped until others make room. Else its first
    sequence always runs: the room may be held by a stream that this very thread has paused.
    """

    def __init__(self, model: LanguageModel, most: int = 32, waits: bool = False) -> None:
        self._model, self._memories, self._most, self._waits = model, model.memories, most, waits
        self.waiting, self.running = deque[Generation](), list[Generation]()

    def __bool__(self) -> bool:
        return bool(self.waiting or self.running)

    def run(self) -> Iterator[tuple[Generation, Event]]:
        while self:
            for one, event in self.step():
                if event.error:
                    raise event.error
                yield one, event

    def step(self) -> list[tuple[Generation, Event]]:
        """Return those that have something new."""
        self._dismiss()
        self._admit()
        sizes, turns, events = self._shares(), dict[Generation, _Turn](), []
        # Guesses pay while a step waits for memory, which it does with few rows.
        spare = max(MOST_GUESSES + 1 - sum(sizes.values()), 0) // max(len(sizes), 1)
        try:
            for one in list(self.running):  # the oldest first, since it may take the others' room
                if one.memory and (turn := self._turn(one, sizes[one], spare)):
                    turns[one] = turn
            logits = self._model.step([turn.chunk for turn in turns.values()]) if turns else None
        except Exception as error:
            events, turns = [self._failed(one, error) for one in self.running], {}
        for one, turn in turns.items():
            assert logits is not None
            own, logits = logits[: turn.chunk.wanted], logits[turn.chunk.wanted :]
            try:
                if event := self._advance(one, turn, own):
                    events.append((one, event))
            except Exception as error:
                events.append(self._failed(one, error))
        self._dismiss()
        return events

    @staticmethod
    def _failed(one: Generation, error: Exception) -> tuple[Generation, Event]:
        if error.__traceback__:  # whose frames would hold on to the step's pages
            error.add_note("".join(traceback.format_tb(error.__traceback__)))
        error.__traceback__ = error.__context__ = error.__cause__ = None
        one.finish_reason = "error"
        return one, Event(finish_reason="error", error=error)

    def _dismiss(self) -> None:
        running, self.running = self.running, []
        for one in running:
            if one.finish_reason:
                one.memory = None
            else:
                self.running.append(one)

    def _admit(self) -> None:
        """Let those that wait start in their order, each from what the cache has of its prompt."""
        if not self.waiting:
            return
        line = self._memories.budget.line if self._waits else []
        if self not in line:
            line.append(self)
        if line[0] is not self:
            return
        deferred, count, is_out_of_room = list[Generation](), len(self.running), False
        while self.waiting and len(self.running) < self._most and len(deferred) < self._most:
            if (new := self.waiting.popleft()).finish_reason:
                continue
            recalled = Recalled(None, set())
            if new.sampling.reuse_prefix:
                recalled = self._memories.recall(new.ids, new.first_wanted, new.adapter)
            if any(self._will_have(other, new, recalled.length) for other in self.running):
                deferred.append(new)
            elif self._finds_room(new, recalled.length):
                new.memory = self._memories.resume(recalled, len(new.ids), new.adapter)
                new.stops = recalled.stops | ({new.first_wanted} if new.is_scoring else set())
                new.reused = new.reused if len(new.ids) > new.prompt_tokens else recalled.length
                self.running.append(new)
            else:
                deferred.append(new)
                is_out_of_room = True
                break
        self.waiting.extendleft(reversed(deferred))
        if len(self.running) > count or not is_out_of_room:
            line.remove(self)

    def _finds_room(self, new: Generation, reused: int) -> bool:
        budget, size = self._memories.budget, self._memories.size
        needed = size(len(new.ids), reused)
        if budget.holds(budget.used + needed):
            return True
        # No prompt is forgotten for one that would have to wait all the same.
        may_fit = budget.holds(needed + sum(size(len(one.ids)) for one in self.running))
        return (may_fit and budget.make_room(needed)) or not (self._waits or self.running)

    @staticmethod
    def _will_have(other: Generation, new: Generation, reused: int) -> bool:
        """Whether `new` can spare a page or more of its prompt by waiting for that of `other`."""
        end = reused + PAGE_TOKENS
        can_share = other.sampling.reuse_prefix and new.sampling.reuse_prefix
        is_under_way = other.adapter == new.adapter and other.cached < other.prompt_tokens
        is_alike = end <= new.first_wanted and other.ids[:end] == new.ids[:end]
        return can_share and is_under_way and is_alike

    def _shares(self) -> dict[Generation, int]:
        """Prompts share a budget evenly, so that neither long nor short ones starve."""
        sizes = {
            one: one.pending
            for one in self.running
            if one.pending <= (_STREAM_TOKENS if len(one.ids) > one.prompt_tokens else 1)
        }
        prompts = sorted((one for one in self.running if one not in sizes), key=lambda o: o.pending)
        budget = _SHORT_STEP if sizes or any(one.is_scoring for one in prompts) else STEP_TOKENS
        for index, one in enumerate(prompts):
            sizes[one] = min(one.pending, max(budget // (len(prompts) - index), 1))
            budget -= sizes[one]
        return sizes

    def _turn(self, one: Generation, size: int, most_guesses: int) -> _Turn | None:
        """None if it has to wait for room."""
        memories, memory, start = self._memories, one.memory, one.cached
        assert memory
        size = min([size, *(stop - start for stop in one.stops if stop > start)])
        guesses, state = self._guesses(one, most_guesses) if size == one.pending else ([], None)
        while not memories.budget.make_room(memories.lacking(memory, size + len(guesses))):
            if guesses:
                guesses, state = [], None
            elif len(self.running) == 1 and not self._waits:
                break
            else:
                self._start_again_later(youngest := self.running[-1])
                if youngest is one:
                    return None
        memories.extend(memory, size + len(guesses))
        wanted = min(max(start + size - one.first_wanted, 0), size) + len(guesses)
        return _Turn(Chunk(one.ids[start : start + size] + guesses, memory, wanted), guesses, state)

    def _guesses(self, one: Generation, most: int) -> tuple[list[int], Page | None]:
        """With a copy of the recurrent state, to go back to."""
        length, memories = len(one.ids), self._memories
        most = min(most, one.limit - length - 1)
        if not (one.lookup and one.memory and length > one.prompt_tokens and most > 0):
            return [], None
        # A state that went back first catches up, and keys must not come to turn otherwise.
        if len(one.memory.state) and one.pending > 1:
            return [], None
        if memories.is_long(length + most + 1) != one.memory.is_long:
            return [], None
        if not (guesses := one.lookup.guesses(one.ids, most)):
            return [], None
        state = memories.copy_of_state(one.memory)
        return ([], None) if state is None else (guesses, state)

    def _advance(self, one: Generation, turn: _Turn, logits: Floats) -> Event | None:
        memory, known = turn.chunk.memory, len(one.ids)
        event = one.advance(logits, turn.guesses) if len(logits) else None
        if turn.guesses:
            assert one.lookup and turn.state is not None
            right = common_length(np.array(one.ids[known:]), np.array(turn.guesses))
            one.lookup.learn(len(turn.guesses), right)
            kept = min(known + right, len(one.ids) - 1)
            if len(turn.state) and kept < memory.length:
                memory.state, kept = turn.state, memory.length - len(turn.chunk.ids)
            memory.length = kept
        if one.sampling.reuse_prefix and (one.finish_reason or one.cached in one.stops):
            self._memories.remember(one.ids[: one.cached], memory)
        if not one.finish_reason and self._memories.is_long(len(one.ids)) != memory.is_long:
            self._start_again_later(one)  # its keys turn otherwise now
        return event

    def _start_again_later(self, one: Generation) -> None:
        self.running.remove(one)
        self.waiting.appendleft(one)
        one.memory = None
