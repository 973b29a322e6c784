"""One reply under way, and a model with all that it takes to start one."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

from bitlean.decoder.model_settings import ModelSettings, model_settings
from bitlean.decoder.sampling import Sampler, Sampling
from bitlean.engine.cache_layout import Memory
from bitlean.engine.language_model import LanguageModel
from bitlean.errors import UserError
from bitlean.formats.floats import Floats
from bitlean.text.prompts import Prompts
from bitlean.text.stream import TextStream, completes_any
from bitlean.text.tokenization import Tokenization


class Generator:
    """What Decoder, the server and calibration share: it checks prompts, and starts replies."""

    def __init__(self, model: LanguageModel, tokenization: Tokenization) -> None:
        self.model, self.tokenization, self.context = model, tokenization, model.spec.max_length
        self.prompts = Prompts(tokenization, self.context)
        self.end_ids = [id for id in tokenization.end_ids if 0 <= id < model.spec.vocabulary]

    @cached_property
    def settings(self) -> ModelSettings:
        """A setting that is refused concerns only replies, and not logits."""
        return model_settings(
            self.tokenization.generation, self.end_ids, self.model.spec.vocabulary
        )

    def start(self, prompt: Any, sampling: Sampling) -> "Generation":
        """Continue a text, or token ids."""
        ids = self.prompts.of_text(prompt) if isinstance(prompt, str) else prompt
        return self._start(ids, sampling, is_chat=False)

    def start_reply(self, chat_ids: list[int], sampling: Sampling) -> "Generation":
        """Answer what `prompts.of_chat` has given. The reply is a text of its own."""
        return self._start(chat_ids, sampling, is_chat=True)

    def _start(self, prompt: Any, sampling: Sampling, is_chat: bool) -> "Generation":
        if not (ids := self.checked(prompt, room=1)):
            raise UserError("the prompt is empty: give at least one token")
        self._check_known(sampling.logit_bias)
        stream = TextStream(self.tokenization, () if is_chat else ids, sampling.stop, is_chat)
        return Generation(self, ids, sampling, stream)

    def checked(self, ids: Any, room: int) -> list[int]:
        """The model must know them, and have `room` in its context after them."""
        if not isinstance(ids, list | tuple):
            raise TypeError(f"a prompt is a text or a list of token ids, not {type(ids).__name__}")
        if len(ids) + room > self.context:
            raise self.prompts.too_long(f"{len(ids):,} tokens")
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


class Generation:
    """`ids` are the prompt's and the reply's. The first `cached` of them are in `memory`."""

    def __init__(
        self, generator: Generator, prompt: list[int], sampling: Sampling, stream: TextStream
    ) -> None:
        self.ids, self.prompt_tokens, self.sampling = list(prompt), len(prompt), sampling
        self.cached = 0
        self.memory: Memory | None = None  # while it runs
        self.stops = set[int]()  # the lengths at which that is to be remembered
        self.finish_reason = None if sampling.max_new_tokens else "length"
        self._limit = min(len(prompt) + sampling.max_new_tokens, generator.context)
        self._settings, self._end_ids = generator.settings, generator.end_ids
        self._tokenizer, self._stream = generator.tokenization.tokenizer, stream
        self._sampler = Sampler(sampling, generator.end_ids)

    @property
    def pending(self) -> int:
        """The tokens that the model has yet to read."""
        return len(self.ids) - self.cached

    def advance(self, logits: Floats) -> str:
        """Choose the next token, and return the text that it lets out."""
        for process in self._settings.processors:
            process(logits, self.ids, self.prompt_tokens)
        self.ids.append(token := self._sampler.choose(logits))
        text = "" if token in self._end_ids else self._stream.add(token)
        has_stopped = token in self._end_ids or self._stream.has_stopped
        if has_stopped or completes_any(self._tokenizer, self.ids, self._settings.stop_strings):
            self.finish_reason = "stop"
        elif len(self.ids) == self._limit:
            self.finish_reason = "length"
        return text + self._stream.finish() if self.finish_reason else text
