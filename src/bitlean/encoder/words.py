"""Cutting raw text into words, as a tagger's data was cut.

A tagger learns from `Paris , then` or `南 京`, and is given `Paris, then` or `南京`, which have
other tokens and other words. So every text is spaced out in one way, in training and afterwards.

A text's pieces are its runs of letters and digits, its other characters, and each character of a
script without spaces. A shape has a sign for each piece: `a` for a run, `x` for one letter, `0` for
digits, and punctuation as it is. Pieces stay together only where they have a shape that the data
mostly had inside its words, as `a-a` for `well-known` or `x.x.` for `U.S.`.
"""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any, NamedTuple

from tokenizers import Regex
from tokenizers.pre_tokenizers import Split

from bitlean.data.columns import COLUMNS_KEY
from bitlean.encoder.spans import Entity
from bitlean.errors import UserError

WORDS_KEY = "bitlean_words"  # in a tagger's config.json

_VERSION = 1
_MOST_SHAPES, _LONGEST_SHAPE = 200, 12

# As ranges, which both dialects of regular expressions know.
_UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Myanmar, Khmer
    "\u3005-\u3007\u3040-\u30ff\uff66-\uff9f"  # kana
    "\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Han
)
_UNSPACED_SIGN = "字"
_IS_UNSPACED = re.compile(f"[{_UNSPACED}]").match
_IS_SEGMENTED = re.compile(f"[{_UNSPACED}] [{_UNSPACED}]+ [{_UNSPACED}]").search
# Python's own expressions know no marks, which belong to the character before them.
_MARK = r"\p{M}\p{Cf}"
_CHARACTER = rf"\S[{_MARK}]*"
_RUN = rf"[\p{{L}}\p{{N}}&&[^{_UNSPACED}]][\p{{L}}\p{{N}}{_MARK}&&[^{_UNSPACED}]]*"
_CHARACTERS = Split(Regex(_CHARACTER), "removed", invert=True)
_PIECES = Split(Regex(f"{_RUN}|{_CHARACTER}"), "removed", invert=True)


class Spaced(NamedTuple):
    """A text with one space between its words, and the way back to the raw one."""

    text: str
    raw: str
    starts: list[int]  # of each word in `text`
    raw_starts: list[int]

    def raw_span(self, start: int, end: int) -> tuple[int, int]:
        """Where a span that begins and ends within words lies in the raw text."""
        first, last = (bisect_right(self.starts, place) - 1 for place in (start, end - 1))
        return (
            start - self.starts[first] + self.raw_starts[first],
            end - self.starts[last] + self.raw_starts[last],
        )


@dataclass(frozen=True)
class WordCut:
    """One tagger's way of cutting."""

    shapes: tuple[str, ...] = ()
    by_character: bool = False  # letters and digits too, as in much Chinese and Korean data
    keeps_segments: bool = False  # of a script without spaces, in a text that has them

    @staticmethod
    def learned(sentences: list[list[str]], earlier: "WordCut | None") -> "WordCut":
        """From the words of training. A shape of the earlier cut stays if these say nothing."""
        words = Counter(word for sentence in sentences for word in sentence)
        longer = sum(n for word, n in words.items() if _pieces(word, _CHARACTERS)[1:])
        if 100 * longer < words.total():
            return WordCut(by_character=True)
        shape_of = {word: _shape(word, _pieces(word, _PIECES)) for word in words}
        apart = "\n".join(" ".join(map(shape_of.__getitem__, some)) for some in sentences)
        together = apart.replace(" ", "")
        counts = Counter(
            shape
            for shape in apart.split()
            if 1 < len(shape) <= _LONGEST_SHAPE and _UNSPACED_SIGN not in shape
        )
        known = earlier.shapes if earlier else ()
        candidates = {*known, *(shape for shape, _ in counts.most_common(_MOST_SHAPES))}
        return WordCut(
            tuple(sorted(s for s in candidates if 2 * apart.count(s) >= together.count(s)))
        )

    @staticmethod
    def saved(config: Mapping[str, Any]) -> "WordCut | None":
        """The one that a config.json records."""
        match config.get(WORDS_KEY):
            case None:
                return None
            case {"version": int(version)} if version > _VERSION:
                raise UserError(f"this model's {WORDS_KEY} has version {version}: upgrade bitlean")
            case {"shapes": list(shapes), "by_character": bool(by_character)} if all(
                isinstance(shape, str) and shape for shape in shapes
            ):
                return WordCut(tuple(shapes), by_character)
        raise UserError(f"{WORDS_KEY} in this model's config.json is damaged: fetch it again")

    def to_dict(self) -> dict[str, Any]:
        return {"version": _VERSION, "shapes": list(self.shapes), "by_character": self.by_character}

    def spaced(self, raw: str) -> Spaced:
        pieces = _pieces(raw, _CHARACTERS if self.by_character else _PIECES)
        signs = _shape(raw, pieces)
        # With a sign for the gap before each piece, so that no shape matches across a space.
        gaps = ["_" if a[1] == b[0] else " " for a, b in pairwise([(-1, -1), *pieces])]
        line = "".join(gap + sign for gap, sign in zip(gaps, signs, strict=True))
        shapes = self.shapes
        if self.keeps_segments and _IS_SEGMENTED(raw):
            shapes += (2 * _UNSPACED_SIGN,)
        joined: set[int] = set()  # the pieces that go on with the one before
        for shape in shapes:
            wanted, place = "_".join(shape), -1
            while (place := line.find(wanted, place + 1)) >= 0:
                if place % 2:
                    joined.update(range(place // 2 + 1, place // 2 + len(shape)))
        words: list[tuple[int, int]] = []
        for index, (start, end) in enumerate(pieces):
            words.append((words.pop()[0] if index in joined else start, end))
        starts, place = [], 0
        for start, end in words:
            starts.append(place)
            place += end - start + 1
        text = " ".join(raw[start:end] for start, end in words)
        return Spaced(text, raw, starts, [start for start, _ in words])


def _pieces(text: str, splitter: Any) -> list[tuple[int, int]]:
    # Half of a surrogate pair is left for the tokenizer to refuse.
    return [span for _, span in splitter.pre_tokenize_str(text.encode(errors="replace").decode())]


def _shape(text: str, pieces: list[tuple[int, int]]) -> str:
    return "".join(_sign(text[start:end]) for start, end in pieces)


def _sign(piece: str) -> str:
    if _IS_UNSPACED(piece):
        return _UNSPACED_SIGN
    if piece.isdigit():
        return "0"
    if piece[0].isalnum():
        return "x" if len(piece) == 1 else "a"
    return piece[0]


# As most corpora have it, for a tagger that does not say.
_USUAL = WordCut(
    (
        *map("".join, product("ax0", "-'\N{RIGHT SINGLE QUOTATION MARK}.@&_/", "ax0")),
        *("0,0", "0:0", "x.x.", "@a", "#a", "a://a"),
    ),
    keeps_segments=True,
)


def cut_for(config: Mapping[str, Any], encode: Callable[[list[str]], list[Any]]) -> WordCut | None:
    """A tagger's, or None if it reads raw text. `encode` gives its tokenizer's encodings."""
    if saved := WordCut.saved(config):
        return saved
    if config.get(COLUMNS_KEY):  # it has learned spans of raw text
        return None
    (probe,) = encode(["a,"])
    parts_at_punctuation = len(set(probe.word_ids)) > 1
    return None if parts_at_punctuation else _USUAL


def tagged(
    cut: WordCut | None, texts: list[str], tag: Callable[[list[str]], Iterable[list[Entity]]]
) -> Iterator[list[Entity]]:
    """The entities that `tag` finds in the texts once they are cut, at their raw offsets."""
    if cut is None:
        yield from tag(texts)
        return
    spaced = [cut.spaced(text) for text in texts]
    yield from map(at_raw_offsets, spaced, tag([one.text for one in spaced]))


def at_raw_offsets(spaced: Spaced, entities: list[Entity]) -> list[Entity]:
    for entity in entities:
        entity["start"], entity["end"] = spaced.raw_span(entity["start"], entity["end"])
        entity["text"] = spaced.raw[entity["start"] : entity["end"]]
    return entities
