"""Checking the texts that a task is given, and turning them into sequences."""

import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from numbers import Integral
from typing import Any, TypeVar

from bitlean.encoder.chat_inputs import ChatInputs, Item
from bitlean.text.long_texts import MAX_CHARACTERS
from bitlean.text.tokenizer import Sequence, Tokenizer

Value = TypeVar("Value")

# What is tokenized at once. The library holds about 30 bytes for each character.
_CHUNK_TEXTS, _CHUNK_CHARACTERS = 1024, 2**21
_SECONDS_BEFORE_A_BAR = 2.0


class TruncationWarning(UserWarning):
    """Some text was longer than the model reads."""


def checked_texts(texts: Any, pairs: bool = False) -> list[Any]:
    """Each is a str, or with `pairs` may be two. A lone str is a list of one."""
    if isinstance(texts, str):
        return [texts]
    if type(texts) is not list and (
        isinstance(texts, bytes | dict | set)
        or not isinstance(texts, Iterable)
        or getattr(texts, "ndim", 1) > (2 if pairs else 1)
    ):
        raise TypeError(f"a text or a list of texts is needed, not {type(texts).__name__}")
    items = list(texts)
    for index, item in enumerate(items):
        if isinstance(item, str):
            continue
        is_pair = pairs and isinstance(item, tuple | list) and len(item) == 2
        if not (is_pair and isinstance(item[0], str) and isinstance(item[1], str)):
            wanted = "a str or a pair of them" if pairs else "a str"
            raise TypeError(
                f"text {index} is {item!r:.40}, and must be {wanted}: convert it, or leave it out"
            )
    return items


def check_count(name: str, value: Any) -> None:
    if value is not None and (
        type(value) is bool or not isinstance(value, Integral) or int(value) < 1
    ):
        raise ValueError(f"{name} must be a whole number from 1 on, not {value!r}")


def check_readable(texts: list[str]) -> None:
    for index, text in enumerate(texts):
        if len(text) > MAX_CHARACTERS:
            raise ValueError(f"text {index} has over {MAX_CHARACTERS:,} characters: split it")


def chunks(items: Iterable[Any]) -> Iterator[list[Any]]:
    """Of texts, or of pairs."""
    chunk, characters = [], 0
    for item in items:
        chunk.append(item)
        characters += len(item) if isinstance(item, str) else len(item[0]) + len(item[1])
        if len(chunk) == _CHUNK_TEXTS or characters >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def with_progress(values: Iterable[Value], total: int, shown: bool | None) -> Iterable[Value]:
    """With `shown` None, the bar appears only on a terminal, once a call turns out long."""
    if shown is None and total > 1 and sys.stderr and sys.stderr.isatty():
        return _with_late_bar(iter(values), total)
    return _with_bar(values, total=total) if shown else values


def _with_bar(values: Iterable[Value], **options: Any) -> Iterable[Value]:
    from tqdm import tqdm  # slow to import

    bar: Iterable[Value] = tqdm(values, unit="text", **options)
    return bar


def _with_late_bar(values: Iterator[Value], total: int) -> Iterator[Value]:
    deadline = time.monotonic() + _SECONDS_BEFORE_A_BAR  # even a hidden bar costs a short call
    for done, value in enumerate(values, 1):
        yield value
        if time.monotonic() >= deadline:
            yield from _with_bar(values, total=total, initial=done, leave=False)


class Reader:
    """For one call of a task, which warns once however many texts it cuts."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        max_length: int,
        prompt: str = "",
        progress: bool | None = False,
        chat: ChatInputs | None = None,
        task: str | None = None,
    ) -> None:
        self.tokenizer, self.max_length, self.progress = tokenizer, max_length, progress
        self._prompt, self._chat, self._task = prompt, chat, task
        self.has_cut = False

    def sequences(self, items: list[Item]) -> Iterable[Sequence]:
        read = self._read_chats if self._chat else self._read
        if len(items) == 1:
            return read(items)
        found = (sequence for chunk in chunks(items) for sequence in read(chunk))
        return with_progress(found, len(items), self.progress)

    def of_ids(self, items: list[list[int]]) -> list[Sequence]:
        """For texts that come as token ids, with any special ones."""
        self.has_cut |= max(map(len, items)) > self.max_length
        kept = (self.tokenizer.cut(ids, self.max_length) for ids in items)
        return [Sequence(ids, [0] * len(ids)) for ids in kept]

    def prompt_length(self) -> int:
        """In tokens, with the special ones before it. In a chat, all tokens are pooled."""
        if not self._prompt or self._chat:
            return 0
        (ids,) = self.tokenizer.split([self._prompt])
        joined = self.tokenizer.fit([ids], self.max_length)[0].ids
        special = map(self.tokenizer.token_id, self.tokenizer.special_tokens.values())
        is_closed = self.tokenizer.place_of_last(ids) < self.tokenizer.special_count(1)
        return len(joined) - bool(joined and (is_closed or joined[-1] in special))

    def _read(self, items: list[Any]) -> list[Sequence]:
        tokenizer, prompt = self.tokenizer, self._prompt
        texts = []
        for item in items:
            texts += [prompt + item] if isinstance(item, str) else [prompt + item[0], item[1]]
        room = self.max_length - tokenizer.special_count(1)
        split, sequences = iter(tokenizer.split_enough(texts, room)), []
        for item in items:
            ids = next(split)
            if not isinstance(item, str):
                sequences.append(self._fit_pair(item, [ids, next(split)], room))
            elif len(ids) <= room:
                sequences.append(tokenizer.join(ids))
            else:
                sequences.append(tokenizer.join(tokenizer.cut(ids, room)))
                self.has_cut = True
        return sequences

    def _fit_pair(self, pair: tuple[str, str], ids: list[list[int]], room: int) -> Sequence:
        tokenizer = self.tokenizer
        is_odd = (self.max_length - tokenizer.special_count(2)) % 2
        if is_odd and min(map(len, ids)) > room:  # the odd token goes to the longer of the wholes
            texts = (self._prompt + pair[0], pair[1])
            ids = tokenizer.split([tokenizer.cut(text, MAX_CHARACTERS) for text in texts])
        sequence, was_cut = tokenizer.fit(ids, self.max_length)
        self.has_cut |= was_cut
        return sequence

    def _read_chats(self, items: list[Any]) -> list[Sequence]:
        """A template writes its own special tokens."""
        assert self._chat
        texts, sequences, ends = [self._rendered(item) for item in items], [], {}
        for item, ids in zip(
            items, self.tokenizer.split_enough(texts, self.max_length), strict=True
        ):
            self.has_cut |= len(ids) > self.max_length
            ids = self.tokenizer.cut(ids, self.max_length)
            if len(ids) == self.max_length and self._chat.restores_end:
                if (is_pair := not isinstance(item, str)) not in ends:
                    ends[is_pair] = self._end_of_template(is_pair)[-self.max_length :]
                ids[len(ids) - len(ends[is_pair]) :] = ends[is_pair]
            sequences.append(Sequence(ids, [0] * len(ids)))
        return sequences

    def _rendered(self, item: Item) -> str:
        assert self._chat
        task = {"task": self._task} if self._task else {}
        return self._chat.render(item, self._prompt, self.tokenizer.special_tokens | task)

    def _end_of_template(self, is_pair: bool) -> list[int]:
        """The tokens that follow any text: the model reads its answer from them."""
        fillers: list[Item] = [(text, text) if is_pair else text for text in ("0", "1 2 3 4")]
        first, second = self.tokenizer.split([self._rendered(filler) for filler in fillers])
        pairs = enumerate(zip(reversed(first), reversed(second), strict=False))
        return first[len(first) - next((count for count, (a, b) in pairs if a != b), 0) :]

    def warn(self, stacklevel: int = 3) -> None:
        if self.has_cut:
            message = (
                f"texts of over {self.max_length} tokens are cut there: split them to read all"
            )
            warnings.warn(message, TruncationWarning, stacklevel=stacklevel)
