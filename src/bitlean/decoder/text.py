"""From prompts and chats to tokens, and from tokens to text as they come."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from bitlean.encoder.chat_template import rendered
from bitlean.errors import UserError
from bitlean.runtime.tokenization import Tokenization

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_CHAT = 'a chat is a list of messages such as {"role": "user", "content": "Hello"}'


class ContextError(UserError):
    """A prompt does not fit."""


class Prompts:
    def __init__(self, tokenization: Tokenization, context: int) -> None:
        self._tokenization, self._context = tokenization, context
        added = tokenization.tokenizer.get_added_tokens_decoder().values()
        special = [
            re.escape(token.content) for token in added if token.special and token.content[1:]
        ]
        self._special = re.compile(f"(?=(?:{'|'.join(special) or '(?!)'}))(.)", re.DOTALL)

    def of_text(self, text: str, with_start: bool = True) -> list[int]:
        # No tokenizer's tokens are that long on average, and splitting it would take seconds.
        if len(text) > 64 * self._context:
            raise self.too_long(f"{len(text):,} characters")
        try:
            (found,) = self._tokenization.tokenizer.encode_batch_fast(
                [text], add_special_tokens=with_start
            )
        except (TypeError, UnicodeError):
            raise UserError(
                "a text has half of a surrogate pair: decode its bytes rightly"
            ) from None
        return list(found.ids)

    def too_long(self, size: str) -> ContextError:
        return ContextError(
            f"the prompt has {size}, and the model's context has {self._context:,} tokens, the "
            "reply included: shorten it"
        )

    def of_chat(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]
    ) -> list[int]:
        """A message that spells a special token is text, and cannot end its turn."""
        if not (template := self._tokenization.template):
            raise UserError("this model has no chat template: give it plain text to continue")
        if not (isinstance(messages, list | tuple) and messages):
            raise UserError(_CHAT)
        cut, turns = secrets.token_hex(8), []
        for message in messages:
            keys = ("role", "content")
            if not (
                isinstance(message, Mapping) and all(type(message.get(k)) is str for k in keys)
            ):
                raise UserError(_CHAT)
            texts = [key for key in message if type(message[key]) is str]
            turns.append(
                {**message, **{k: self._special.sub(rf"\g<1>{cut}", message[k]) for k in texts}}
            )
        given = {**self._tokenization.special, "add_generation_prompt": True, **variables}
        try:
            text = rendered(template, turns, given, "Check the messages' roles and their order")
        except ValueError as error:
            raise UserError(str(error)) from None
        if len(pieces := text.split(cut)) > self._context:
            raise self.too_long(f"over {len(pieces) - 1:,} tokens")
        return [id for piece in pieces for id in self.of_text(piece, with_start=False)]


class TextStream:
    """Holds back half a character, and whatever may be the start of a stop string."""

    def __init__(self, tokenizer: Any, before: Sequence[int], stop: tuple[str, ...]) -> None:
        self._tokenizer, self._stop = tokenizer, stop
        # A token's text depends on what precedes it: SentencePiece drops a first space.
        self._ids, self._held = list(before[-4:]), ""
        while self._ids and _UNFINISHED in self._decode():
            del self._ids[0]
        self._given, self._given_ids = len(self._decode()), len(self._ids)
        self.has_stopped = False

    def _decode(self) -> str:
        return str(self._tokenizer.decode(self._ids))

    def add(self, token: int) -> str:
        self._ids.append(token)
        if (text := self._decode()).endswith(_UNFINISHED) or len(text) <= self._given:
            return ""
        self._held += text[self._given :]
        del self._ids[: self._given_ids]
        self._given, self._given_ids = len(self._decode()), len(self._ids)
        return self._release()

    def _release(self) -> str:
        held = self._held
        if places := [place for stop in self._stop if (place := held.find(stop)) >= 0]:
            self.has_stopped, self._held = True, ""
            return held[: min(places)]
        starts = (i for i in range(len(held)) if any(s.startswith(held[i:]) for s in self._stop))
        self._held = held[(end := next(starts, len(held))) :]
        return held[:end]

    def finish(self) -> str:
        """Of a character that the reply ends within, nothing is given."""
        if self.has_stopped:
            return ""
        self._held += self._decode()[self._given :].rstrip(_UNFINISHED)
        return self._release() + self._held
