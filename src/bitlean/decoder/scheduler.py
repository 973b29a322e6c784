"""Sequences that generate together. They join and leave between steps."""

from collections import deque
from collections.abc import Iterator

from bitlean.decoder.generation import Generation
from bitlean.engine.cache_layout import PAGE_TOKENS
from bitlean.engine.language_model import Chunk, LanguageModel

# Tokens of prompts in one step. Others' streams pause for that long.
_ALONE, _BESIDE_STREAMS = 512, 128


class Scheduler:
    """For one thread. A sequence whose `finish_reason` is set from outside leaves too."""

    def __init__(self, model: LanguageModel, most: int = 32) -> None:
        self._model, self._most = model, most
        self.waiting, self.running = deque[Generation](), list[Generation]()

    def __bool__(self) -> bool:
        return bool(self.waiting or self.running)

    def run(self) -> Iterator[tuple[Generation, str]]:
        while self:
            yield from self.step()

    def step(self) -> list[tuple[Generation, str]]:
        """Return those that have a new token, with the text that it lets out."""
        self.running = [one for one in self.running if not one.finish_reason]
        self._admit()
        if not self.running:
            return []
        memories, chunks = self._model.memories, {}
        for one, size in self._shares().items():
            assert one.memory
            size = min([size, *(stop - one.cached for stop in one.stops if stop > one.cached)])
            chunks[one] = Chunk(one.ids[one.cached : one.cached + size], one.memory)
        events = []
        for (one, chunk), logits in zip(
            chunks.items(), self._model.step([*chunks.values()]), strict=True
        ):
            one.cached += len(chunk.ids)
            if not one.pending:
                events.append((one, one.advance(logits)))
            if one.sampling.reuse_prefix and (one.finish_reason or one.cached in one.stops):
                memories.remember(one.ids[: one.cached], chunk.memory)
            if one.finish_reason:
                one.memory = None
            elif memories.is_long(len(one.ids)) != chunk.memory.is_long:
                one.cached, one.memory = (
                    0,
                    memories.new(len(one.ids)),
                )  # its keys turn otherwise now
        return events

    def _admit(self) -> None:
        """Let those that wait start, each from what the cache has of its prompt."""
        deferred: list[Generation] = []
        while self.waiting and len(self.running) < self._most and len(deferred) < self._most:
            if (new := self.waiting.popleft()).finish_reason:
                continue
            if new.sampling.reuse_prefix:
                memory, new.stops = self._model.memories.recall(new.ids)
                new.cached = memory.length
                if any(self._will_have(other, new) for other in self.running):
                    deferred.append(new)
                    continue
            else:
                memory = self._model.memories.new(len(new.ids))
            new.memory = memory
            self.running.append(new)
        self.waiting.extendleft(reversed(deferred))

    @staticmethod
    def _will_have(other: Generation, new: Generation) -> bool:
        """Whether `new` can spare a page or more of its prompt by waiting for that of `other`."""
        end = new.cached + PAGE_TOKENS
        is_under_way = other.sampling.reuse_prefix and other.cached < other.prompt_tokens
        return is_under_way and end < len(new.ids) and other.ids[:end] == new.ids[:end]

    def _shares(self) -> dict[Generation, int]:
        """Prompts share a budget evenly, so that neither long nor short ones starve."""
        sizes = {one: 1 for one in self.running if one.pending == 1}
        budget = _BESIDE_STREAMS if sizes else _ALONE
        prompts = sorted((one for one in self.running if one.pending > 1), key=lambda o: o.pending)
        for index, one in enumerate(prompts):
            sizes[one] = min(one.pending, max(budget // (len(prompts) - index), 1))
            budget -= sizes[one]
        return sizes
