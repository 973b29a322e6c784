"""Sequences that generate together. They join and leave between steps."""

from collections import deque
from collections.abc import Iterator

from bitlean.decoder.generation import Generation
from bitlean.engine.interface import PAGE_TOKENS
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
        sizes = self._shares()
        chunks = [
            Chunk(one.ids[one.cached : one.cached + size], one.cached, one.pages)
            for one, size in sizes.items()
        ]
        events = []
        for (one, size), logits in zip(sizes.items(), self._model.step(chunks), strict=True):
            one.cached += size
            if not one.pending:
                events.append((one, one.advance(logits)))
            if one.sampling.reuse_prefix and (one.finish_reason or one.cached == one.prompt_tokens):
                self._model.pages.remember(one.ids[: one.cached], one.pages)
            if one.finish_reason:
                one.pages = []
        return events

    def _admit(self) -> None:
        """Let those that wait start, each from what the cache has of its prompt."""
        deferred: list[Generation] = []
        while self.waiting and len(self.running) < self._most and len(deferred) < self._most:
            if (new := self.waiting.popleft()).finish_reason:
                continue
            if new.sampling.reuse_prefix:
                new.cached, new.pages = self._model.pages.recall(new.ids[:-1])
                if any(self._will_have(other, new) for other in self.running):
                    new.pages = []
                    deferred.append(new)
                    continue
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
