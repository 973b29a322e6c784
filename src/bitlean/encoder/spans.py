"""From the logits of tokens to spans of text: entities, and answers."""

import re
from itertools import pairwise
from typing import Any, TypedDict

import numpy as np

from bitlean.data.tags import entities_of
from bitlean.encoder.scores import softmax
from bitlean.formats.floats import Floats

_WORD_END = re.compile(r"\S\s")


class Entity(TypedDict):
    label: str
    text: str
    start: int
    end: int
    score: float


class Answer(TypedDict):
    answer: str
    start: int
    end: int
    score: float


def merge_windows(windows: list[range], logits: list[Floats]) -> Floats:
    """Each token takes its logits from the window in which it is further from an edge."""
    cuts = [(a.stop + b.start) // 2 for a, b in pairwise(windows)]
    bounds = zip(windows, logits, [0, *cuts], [*cuts, windows[-1].stop], strict=True)
    return np.concatenate([rows[first - w.start : end - w.start] for w, rows, first, end in bounds])


def _words(text: str, encoding: Any) -> list[tuple[int, int, int]]:
    """Each word's first token, and the offsets of its start and end."""
    words: list[tuple[int, int, int]] = []
    previous, previous_start = None, 0
    for token, (word, (start, end)) in enumerate(
        zip(encoding.word_ids, encoding.offsets, strict=True)
    ):
        # Some tokenizers, as Llama's, take a whole text for one word.
        if word is None or word != previous or _WORD_END.search(text, previous_start, start + 1):
            words.append((token, start, end))
        else:
            words[-1] = (*words[-1][:2], end)
        previous, previous_start = word, start
    return words


def _trimmed(text: str, start: int, end: int) -> tuple[int, int]:
    """Some tokenizers count the space before a word as part of it."""
    piece = text[start:end]
    start += len(piece) - len(piece.lstrip())
    return start, start + len(piece.strip())


def tagged_words(text: str, encoding: Any) -> list[tuple[int, int, int]]:
    """Those that are not only space."""
    trimmed = ((token, *_trimmed(text, *offsets)) for token, *offsets in _words(text, encoding))
    return [(token, start, end) for token, start, end in trimmed if start < end]


def find_entities(text: str, encoding: Any, logits: Floats, labels: list[str]) -> list[Entity]:
    """A word has the tag of its first token."""
    probabilities = softmax(logits)
    best = probabilities.argmax(axis=1).tolist()
    words = tagged_words(text, encoding)
    scores = [float(probabilities[token, best[token]]) for token, *_ in words]
    return [
        Entity(
            label=label,
            text=text[words[first][1] : words[last][2]],
            start=words[first][1],
            end=words[last][2],
            score=sum(scores[first : last + 1]) / (last + 1 - first),
        )
        for label, first, last in entities_of(labels[best[token]] for token, *_ in words)
    ]


def find_answer(
    context: str, encoding: Any, windows: list[range], logits: list[Floats], max_tokens: int
) -> Answer:
    """Each window's `logits` are those of [CLS], by which it can abstain, then of its tokens."""
    score, first, last = 0.0, 0, -1
    for window, rows in zip(windows, logits, strict=True):
        starts, ends = softmax(np.ascontiguousarray(rows.T))[:, 1:].astype(np.float64)
        for extra in range(min(max_tokens, len(window))):
            products = starts[: len(window) - extra] * ends[extra:]
            if products[index := int(products.argmax())] > score:
                score, first, last = float(products[index]), window[index], window[index + extra]
    if last < 0:
        return Answer(answer="", start=0, end=0, score=0.0)
    words = _words(context, encoding)
    start = next(start for token, start, _ in reversed(words) if token <= first)
    end = next(end for token, _, end in reversed(words) if token <= last)
    start, end = _trimmed(context, start, end)
    return Answer(answer=context[start:end], start=start, end=end, score=score)
