"""A model with all that it takes to start a reply. Decoder, the server and calibration share it."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from numbers import Integral
from typing import Any

from bitlean.chat.parser import ChatParser, TextParser
from bitlean.chat.prompting import Chats, Prompt, with_schema
from bitlean.decoder.constraint import Constraint, Grammars
from bitlean.decoder.generation import Generation, Rules
from bitlean.decoder.logprobs import Logprobs
from bitlean.decoder.model_settings import ModelSettings, model_settings
from bitlean.decoder.processors import end_reasoning, of_sampling
from bitlean.decoder.sampling import Sampling
from bitlean.engine.language_model import LanguageModel
from bitlean.errors import UserError
from bitlean.text.prompts import ContextError, Prompts
from bitlean.text.tokenization import Tokenization


class Generator:
    """Each adapter has one of its own, on the same model."""

    def __init__(self, model: LanguageModel, tokenization: Tokenization, adapter: int = 0) -> None:
        self.model, self.tokenization, self.context = model, tokenization, model.spec.max_length
        self.prompts, self._adapter = Prompts(tokenization, self.context), adapter
        self.end_ids = [id for id in tokenization.end_ids if 0 <= id < model.spec.vocabulary]

    @cached_property
    def settings(self) -> ModelSettings:
        """A setting that is refused concerns only replies, and not logits."""
        return model_settings(
            self.tokenization.generation, self.end_ids, self.model.spec.vocabulary
        )

    @cached_property
    def chats(self) -> Chats:
        return Chats(self.tokenization, self.prompts)

    @cached_property
    def logprobs(self) -> Logprobs:
        return Logprobs(self.tokenization.tokenizer)

    @cached_property
    def _grammars(self) -> Grammars:
        return Grammars(self.tokenization, self.model.spec.vocabulary, self.end_ids)

    def prompt(self, given: Any, schema: Any = None) -> Prompt:
        """Of a text or of token ids, which the reply continues."""
        ids = self.checked(self.prompts.of_text(given) if isinstance(given, str) else given, room=0)
        return Prompt(ids) if schema is None else with_schema(ids, schema, self.tokenization)

    def start(
        self, prompt: Any, sampling: Sampling, defaults: Mapping[str, Any] | None = None
    ) -> Generation:
        """`prompt` is a Prompt, or what makes one. `defaults` yield to the model's own settings."""
        ids, expected, needs_grammar = prompt if isinstance(prompt, Prompt) else self.prompt(prompt)
        only_scores = sampling.scored_from is not None and not sampling.max_new_tokens
        if not (ids := self.checked(ids, room=0 if only_scores else 1)):
            raise UserError("the prompt is empty: give at least one token")
        self._check_known(sampling.logit_bias)
        settings = self.settings
        sampling = sampling.filled({**(defaults or {}), **settings.sampling})
        constraint = None
        if expected and needs_grammar:
            constraint = Constraint(self._grammars.matcher(expected), sampling.is_greedy)
        processors = [*settings.biases, *of_sampling(sampling, self.end_ids), *settings.bans]
        if not expected:
            parser = TextParser(self.tokenization, ids, sampling.stop)
        else:
            parser = ChatParser(self.tokenization, sampling.stop, expected)
            if (most := sampling.reasoning_tokens) is not None and expected.syntax.reasoning:
                closer = self.prompts.of_text(expected.syntax.reasoning.closer, is_whole=False)
                processors.append(partial(end_reasoning, parser.is_reasoning, closer, most))
        rules = Rules(
            [*processors, constraint] if constraint else processors,
            constraint,
            parser,
            None if sampling.logprobs is None else self.logprobs,
            self.end_ids,
            settings.stop_strings,
            self.tokenization.tokenizer,
        )
        return Generation(self.model, self._adapter, ids, sampling, rules)

    def checked(self, ids: Any, room: int) -> list[int]:
        """The model must know them, and have `room` in its context and its cache after them."""
        if not isinstance(ids, list | tuple):
            raise TypeError(f"a prompt is a text or a list of token ids, not {type(ids).__name__}")
        if len(ids) + room > self.context:
            raise self.prompts.too_long(f"{len(ids):,} tokens")
        if not (memories := self.model.memories).can_hold(len(ids)):
            raise ContextError(
                f"the prompt's {len(ids):,} tokens need {memories.size(len(ids)) / 2**20:,.1f} MiB "
                f"and a little more, and the cache has {memories.budget.limit / 2**20:,.1f} MiB: "
                "shorten it, or raise --cache-memory (in Python, cache_memory)"
            )
        self._check_known(ids)
        return [*map(int, ids)]

    def _check_known(self, ids: Sequence[Any] | Mapping[Any, Any]) -> None:
        vocabulary = self.model.spec.vocabulary
        for id in ids:
            if not (isinstance(id, int | Integral) and 0 <= int(id) < vocabulary):
                raise UserError(
                    f"{id!r} is none of the model's token ids, 0 to {vocabulary - 1:,}: use its "
                    "own tokenizer"
                )
