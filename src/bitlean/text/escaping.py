"""Keeping users' text text: a special token that is typed into a message must not end its turn.

The tokenizer must still see the whole prompt at once, since a word's tokens depend on what stands
before it. So a twin of it reads such a prompt, which lacks the special tokens, and knows those of
the template by secret aliases.
"""

import os
import re
from bisect import bisect_right
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer

from bitlean.errors import UserError
from bitlean.text.tokenizer import HALF_A_PAIR

_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")


class Tokens(NamedTuple):
    ids: list[int]
    offsets: list[tuple[int, int]]  # in the escaped text


def is_tag(token: str) -> bool:
    return token[:1] + token[-1:] in ("<>", "[]")


def with_texts_changed(value: Any, change: Callable[[str], str]) -> Any:
    """A copy, in which all keys and texts have gone through `change`."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return dict(with_texts_changed([*value.items()], change))
    if isinstance(value, list | tuple):
        return [with_texts_changed(item, change) for item in value]
    return value


class Escaping:
    """Tags are tokens such as <tool_call>, which give a chat its structure and are not special."""

    def __init__(self, tokenizer: Any, template: str = "") -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self._special = {
            id: token.content
            for id, token in self._added.items()
            if token.special
            or (is_tag(text := token.content) and ("tool" in text.lower() or text in template))
        }
        self._secret = os.urandom(8).hex()  # which no text can guess
        self._mark = f"x{self._secret}x"

    def escaped(self, value: Any, with_tags: bool = False) -> Any:
        """With a mark inside each special token, in a text or in all texts of a message."""
        tokens = [t for id, t in self._special.items() if with_tags or self._added[id].special]
        firsts = {token[0] for token in tokens}

        def escape(text: str) -> str:
            if not any(first in text for first in firsts):
                return text
            found = [re.escape(token) for token in tokens if len(token) > 1 and token in text]
            starts = f"(?s)(?=(?:{'|'.join(found)}))(.)"
            return re.sub(starts, rf"\g<1>{self._mark}", text) if found else text

        return with_texts_changed(value, escape)

    def encode(self, text: str) -> Tokens:
        """Tokenize a text that has escaped parts. No special token is put around it."""
        try:
            found = self._tokenizer.encode(text, add_special_tokens=False)
        except (TypeError, UnicodeError):
            raise UserError(HALF_A_PAIR) from None
        tokens = Tokens(found.ids, found.offsets)
        spans = [(id, *span) for id, span in zip(*tokens, strict=True) if id in self._special]
        edits = [
            (place, place + len(self._special[id]), self._alias(id))
            for id, start, end in spans
            if (place := text.find(self._special[id], start, end)) >= 0
        ]
        # A special token that is not spelled out is an unknown word, or the work of a normalizer.
        if self._mark not in text and len(edits) == len(spans):
            return tokens
        edits += [(*match.span(), "") for match in re.finditer(self._mark, text)]
        return self._encode_edited(text, sorted(edits))

    def _encode_edited(self, text: str, edits: list[tuple[int, int, str]]) -> Tokens:
        pieces, done, length = [], 0, 0
        places, shifts = [0], [0]  # from each place of the edited text on, how far `text` is ahead
        for start, end, replacement in edits:
            pieces += [text[done:start], replacement]
            length, done = length + start - done + len(replacement), end
            places.append(length)
            shifts.append(done - length)
        twin, true_ids = self._twin
        found = twin.encode("".join(pieces) + text[done:], add_special_tokens=False)
        offsets = [
            (
                start + shifts[bisect_right(places, start) - 1],
                end + shifts[bisect_right(places, end) - 1],
            )
            for start, end in found.offsets
        ]
        return Tokens([true_ids.get(id, id) for id in found.ids], offsets)

    def _alias(self, id: int) -> str:
        """It starts and ends as the token does, for neighbours that are single words."""
        text = self._special[id]
        return f"{text[0]}{self._secret}{id}z{text[-1]}"

    @cached_property
    def _twin(self) -> tuple[Any, dict[int, int]]:
        """With the true id of each of its added tokens."""
        twin: Any = Tokenizer(self._tokenizer.model)  # which is shared, not copied
        twin.normalizer, twin.pre_tokenizer = (
            self._tokenizer.normalizer,
            self._tokenizer.pre_tokenizer,
        )
        texts = {
            id: self._alias(id) if id in self._special else token.content
            for id, token in self._added.items()
        }
        twin.add_tokens(
            [
                AddedToken(texts[id], **{flag: getattr(token, flag) for flag in _FLAGS})
                for id, token in self._added.items()
            ]
        )
        return twin, {twin.token_to_id(text): id for id, text in texts.items()}
