"""The tokens that give a reply its structure, told apart from text that only spells them."""

import re
from collections.abc import Iterable
from typing import Any

from bitlean.text.escaping import is_tag

_FIRST_MARK = 0xD800  # halves of surrogate pairs, which no decoded text has


class Markers:
    """In marked text, each such token is one character of its own."""

    def __init__(self, tokenizer: Any, texts: Iterable[str]) -> None:
        """They are the added tokens that stand in `texts`."""
        whole, added = "\0".join(texts), tokenizer.get_added_tokens_decoder()
        used = {id: t for id, t in added.items() if is_tag(t.content) and t.content in whole}
        self.ids: dict[str, int] = {token.content: id for id, token in used.items()}
        self.marks = {id: chr(_FIRST_MARK + index) for index, id in enumerate(used)}
        # What decoding shows of each: nothing of a special token.
        self.shown = {ord(mark): tokenizer.decode([id]) for id, mark in self.marks.items()}
        self._pattern = re.compile(f"({'|'.join(map(re.escape, self.ids)) or '(?!)'})")

    def split(self, text: str) -> list[str | int]:
        """Into runs of plain text, and ids."""
        return [self.ids.get(part, part) for part in self._pattern.split(text) if part]

    def marked(self, text: str) -> str:
        return self._pattern.sub(lambda token: self.marks[self.ids[token[0]]], text)

    def unmarked(self, text: str) -> str:
        return text.translate(self.shown)
