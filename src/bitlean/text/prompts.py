"""From a language model's prompts and chats to tokens."""

from collections.abc import Mapping, Sequence
from typing import Any

from bitlean.errors import UserError
from bitlean.text.escaping import Escaping
from bitlean.text.template import rendered
from bitlean.text.tokenization import Tokenization
from bitlean.text.tokenizer import HALF_A_PAIR

# No tokenizer's tokens are that long on average, and splitting a longer text would take seconds.
_MOST_CHARACTERS_PER_TOKEN = 64


class ContextError(UserError):
    """A prompt does not fit."""


class Prompts:
    """`context` is the most tokens that the model takes."""

    def __init__(self, tokenization: Tokenization, context: int) -> None:
        self._tokenization, self._context = tokenization, context
        self.escaping = Escaping(tokenization.tokenizer, tokenization.template or "")

    def of_text(self, text: str, is_whole: bool = True) -> list[int]:
        """With the special tokens that it spells, and those that stand around a whole text."""
        self._check_length(text)
        try:
            return list(self._tokenization.tokenizer.encode(text, add_special_tokens=is_whole).ids)
        except (TypeError, UnicodeError):
            raise UserError(HALF_A_PAIR) from None

    def of_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> list[int]:
        """A message that spells a special token is text, and cannot end its turn."""
        return self.of_rendered(self.rendered(self.escaping.escaped(messages), variables))

    def rendered(self, escaped: list[Any], variables: Mapping[str, Any]) -> str:
        if not (template := self._tokenization.template):
            raise UserError("this model has no chat template: give it plain text to continue")
        given = {**self._tokenization.special, "add_generation_prompt": True, **variables}
        return rendered(template, escaped, given, "Check the messages' roles and their order")

    def of_rendered(self, text: str) -> list[int]:
        self._check_length(text)
        tokenization = self._tokenization
        ids, bos = self.escaping.encode(text).ids, tokenization.id_of("bos_token")
        if tokenization.chats_get_bos and bos is not None and ids[:1] != [bos]:
            ids.insert(0, bos)
        return ids

    def too_long(self, size: str) -> ContextError:
        return ContextError(
            f"the prompt has {size}, and the model's context has {self._context:,} tokens, the "
            "reply included: shorten it"
        )

    def _check_length(self, text: str) -> None:
        if len(text) > _MOST_CHARACTERS_PER_TOKEN * self._context:
            raise self.too_long(f"{len(text):,} characters")
