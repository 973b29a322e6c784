"""Tokenizing no more of a long text than it takes to know the tokens that are kept."""

import re
from typing import Any, Protocol

MAX_CHARACTERS = 10_000_000  # of a text that are read

_CHARACTERS_PER_TOKEN = 6  # a first guess, above the usual
# Near a cut, tokens may be others than in the whole text: an added token can be torn in two.
_MARGIN = 128
_END_OF_A_WORD = re.compile(r"\S ")


class Splitter(Protocol):
    keeps_end: bool

    def split(self, texts: list[str]) -> list[list[int]]: ...
    def split_with_offsets(self, texts: list[str]) -> list[Any]: ...


def split_enough(splitter: Splitter, texts: list[str], count: int) -> list[list[int]]:
    """Return each text's ids, or only its first `count` of them; its last, if the end is kept."""
    size = count * _CHARACTERS_PER_TOKEN + _MARGIN
    longest_whole = size * 3 // 2  # offsets cost more than the rest of such a text
    if max(map(len, texts)) <= longest_whole:
        return splitter.split(texts)
    ids = splitter.split([text if len(text) <= longest_whole else "" for text in texts])
    pending = [index for index, text in enumerate(texts) if len(text) > longest_whole]
    while pending:
        pieces = [texts[i][-size:] if splitter.keeps_end else texts[i][:size] for i in pending]
        settled = _end_is_settled if splitter.keeps_end else _start_is_settled
        unsettled = []
        encodings = splitter.split_with_offsets(pieces)
        for index, piece, encoding in zip(pending, pieces, encodings, strict=True):
            is_all = size >= min(len(texts[index]), MAX_CHARACTERS)
            if is_all or (len(encoding) > count and settled(piece, encoding, count)):
                ids[index] = encoding.ids[-count:] if splitter.keeps_end else encoding.ids[:count]
            else:
                unsettled.append(index)
        pending, size = unsettled, min(size * 4, MAX_CHARACTERS)
    return ids


def _start_is_settled(piece: str, encoding: Any, count: int) -> bool:
    """Words are tokenized apart, so those that end well before the cut are right."""
    word, limit = encoding.token_to_word(count - 1), len(piece) - _MARGIN
    if word != encoding.token_to_word(len(encoding) - 1):
        return bool(encoding.word_to_chars(word)[1] <= limit)
    # SentencePiece's BPE takes the whole text for one word, and starts a token at each space.
    return bool(_END_OF_A_WORD.search(piece, encoding.token_to_chars(count - 1)[1], limit))


def _end_is_settled(piece: str, encoding: Any, count: int) -> bool:
    """Words are found from the left, as digits in threes are, and fall into step at a space."""
    start = encoding.token_to_chars(len(encoding) - count)[0]
    return bool(_END_OF_A_WORD.search(piece, _MARGIN, start))
