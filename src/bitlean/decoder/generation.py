"""One reply under way: from the logits of each step to its next tokens, and an event."""

from typing import Any, NamedTuple

from bitlean.chat.parser import TextParser
from bitlean.decoder.constraint import Constraint
from bitlean.decoder.logprobs import Logprob, Logprobs
from bitlean.decoder.processors import Processor
from bitlean.decoder.reply import Event, Reply, Usage, joined
from bitlean.decoder.sampling import Sampler, Sampling
from bitlean.decoder.speculation import Lookup
from bitlean.engine.cache_layout import PAGE_TOKENS, Memory
from bitlean.engine.language_model import LanguageModel
from bitlean.formats.floats import Floats
from bitlean.text.stream import completes_any


class Rules(NamedTuple):
    """How one reply's tokens are chosen and read."""

    processors: list[Processor]
    constraint: Constraint | None  # which is also the last of those
    parser: TextParser
    logprobs: Logprobs | None  # if they are asked for
    end_ids: list[int]
    stop_strings: tuple[str, ...]  # the model's own
    tokenizer: Any


class Generation:
    """`ids` are the prompt's and the reply's. The first `cached` of them are in `memory`."""

    def __init__(
        self,
        model: LanguageModel,
        adapter: int,
        prompt: list[int],
        sampling: Sampling,
        rules: Rules,
    ) -> None:
        self.ids, self.prompt_tokens, self.sampling = list(prompt), len(prompt), sampling
        self.adapter, self.reused = adapter, 0
        self.memory: Memory | None = None  # while it runs
        self.stops = set[int]()  # the lengths at which that is to be remembered
        self.lookup = Lookup() if sampling.speculate and model.is_batch_invariant else None
        self.limit = min(len(prompt) + sampling.max_new_tokens, model.spec.max_length)
        # The first token that is still to be scored. None comes before the very first.
        self._unscored = (
            len(prompt) if sampling.scored_from is None else max(sampling.scored_from, 1)
        )
        self.finish_reason = None if self._unscored < self.limit else "length"
        self._can_hold, self._rules, self._sampler = (
            model.memories.can_hold,
            rules,
            Sampler(sampling),
        )
        self._has_called, self._reasoned = False, 0

    @property
    def cached(self) -> int:
        return self.memory.length if self.memory else 0

    @property
    def pending(self) -> int:
        """The tokens that the model has yet to read."""
        return len(self.ids) - self.cached

    @property
    def is_scoring(self) -> bool:
        return self._unscored < self.prompt_tokens

    @property
    def first_wanted(self) -> int:
        """The first token whose logits it has a use for."""
        return (self._unscored if self.is_scoring else len(self.ids)) - 1

    @property
    def usage(self) -> Usage:
        return Usage(
            self.prompt_tokens, len(self.ids) - self.prompt_tokens, self.reused, self._reasoned
        )

    @property
    def stop_text(self) -> str | None:
        """The one that has ended it, if any."""
        return self._rules.parser.stop_text

    def reply(self, events: list[Event]) -> Reply:
        whole = joined(events)
        ends = self._rules.end_ids
        logprobs = (
            [one for one in whole.logprobs if one.id not in ends] if self._rules.logprobs else None
        )
        assert self.finish_reason
        return Reply(
            whole.text, whole.reasoning, whole.calls, self.finish_reason, logprobs, self.usage
        )

    def advance(self, logits: Floats, guesses: list[int]) -> Event:
        """Uses up `logits`: those from `first_wanted` on, of which the last follow the guesses."""
        event, rows = Event(), iter(logits)
        while self.is_scoring and (row := next(rows, None)) is not None:
            event.prompt_logprobs += self._scored(self.ids[self._unscored], row)
            self._unscored += 1
        if not self.is_scoring and len(self.ids) == self.limit:
            self.finish_reason = "length"
        known = len(self.ids)
        for count, row in enumerate(rows):
            # A row holds only if the guesses before it were right. Forced tokens need none.
            if self.finish_reason or self.ids[known : known + count] != guesses[:count]:
                break
            if len(self.ids) == known + count:
                self._choose(row, event)
        event.finish_reason = self.finish_reason
        return event

    def _scored(self, token: int, logits: Floats) -> list[Logprob]:
        logprobs = self._rules.logprobs
        return [logprobs.of(token, logits, self.sampling.logprobs or 0)] if logprobs else []

    def _choose(self, logits: Floats, event: Event) -> None:
        rules = self._rules
        raw = logits.copy() if rules.logprobs and rules.processors else logits
        for process in rules.processors:
            process(logits, self.ids, self.prompt_tokens)
        self._append(token := self._sampler.choose(logits), event)
        event.logprobs += self._scored(token, raw)
        # A forced token has no logits of its own.
        if rules.constraint and not (rules.logprobs or self.finish_reason):
            for token in rules.constraint.forced():
                self._append(token, event)
                if self.finish_reason:
                    break

    def _append(self, token: int, event: Event) -> None:
        rules, parser, constraint = self._rules, self._rules.parser, self._rules.constraint
        self.ids.append(token)
        if not (has_ended := token in rules.end_ids):
            self._reasoned += parser.is_reasoning()
            parser.add(token, event)
            if constraint:
                constraint.accept(token)
                has_ended = constraint.is_complete
            has_ended |= completes_any(rules.tokenizer, self.ids, rules.stop_strings)
        self._has_called |= bool(event.calls)
        length = len(self.ids)
        is_full = length == self.limit or (length % PAGE_TOKENS == 1 and not self._can_hold(length))
        if has_ended or is_full or parser.stop_text:
            parser.finish(event)
            reason = "tool_calls" if self._has_called else "stop"
            self.finish_reason = reason if has_ended or parser.stop_text else "length"
