"""Checking the texts that a task is given, and turning them into sequences."""

import warnings
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from bitlean.encoder.tokenizer import Sequence, Tokenizer

Item = TypeVar("Item")

MAX_CHARACTERS = 10_000_000  # of a text that is read to its end
# Of a text that is cut anyway, only this much is tokenized. Real tokens are far shorter.
_CHARACTERS_PER_TOKEN = 256
_TOKENIZED_AT_ONCE = 1024


class TruncationWarning(UserWarning):
    """Some text was longer than the model reads."""


def checked_texts(texts: Any, pairs: bool = False) -> list[Any]:
    """Each is a str, or with `pairs` may be two. A lone str is a list of one."""
    if isinstance(texts, str):
        return [texts]
    if (
        isinstance(texts, bytes | dict | set)
        or not isinstance(texts, Iterable)
        or getattr(texts, "ndim", 1) > 1 + pairs
    ):
        raise TypeError(f"a text or a list of texts is needed, not {type(texts).__name__}")
    items = list(texts)
    for index, item in enumerate(items):
        is_pair = pairs and isinstance(item, tuple | list) and len(item) == 2
        if not all(isinstance(text, str) for text in (item if is_pair else [item])):
            wanted = "a str or a pair of them" if pairs else "a str"
            raise TypeError(
                f"text {index} is {item!r:.40}, and must be {wanted}: convert it, or leave it out"
            )
    return items


def check_readable(texts: list[str]) -> None:
    for index, text in enumerate(texts):
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"text {index} has over {MAX_CHARACTERS:,} characters: split it")


def chunks(items: Iterable[Item]) -> Iterator[list[Item]]:
    remaining = iter(items)
    while chunk := list(islice(remaining, _TOKENIZED_AT_ONCE)):
        yield chunk


class Truncator:
    """For one call of a task, which warns once however many texts it cuts."""

    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        self._tokenizer, self._max_length = tokenizer, max_length
        self.has_cut = False

    def sequences(self, items: Iterable[Any]) -> Iterator[Sequence]:
        limit = self._max_length * _CHARACTERS_PER_TOKEN
        for chunk in chunks(items):
            groups = [(item,) if isinstance(item, str) else item for item in chunk]
            texts = [text for group in groups for text in group]
            self.has_cut |= any(len(text) > limit for text in texts)
            ids = iter(self._tokenizer.split([self._tokenizer.cut(text, limit) for text in texts]))
            for group in groups:
                sequence, was_cut = self._tokenizer.fit(islice(ids, len(group)), self._max_length)
                self.has_cut |= was_cut
                yield sequence

    def warn(self, stacklevel: int = 3) -> None:
        if self.has_cut:
            message = (
                f"texts of over {self._max_length} tokens are cut there: split them to read all"
            )
            warnings.warn(message, TruncationWarning, stacklevel=stacklevel)
