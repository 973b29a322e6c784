"""The span of a context that answers a question. It is measured here, and not trained."""

import re
from collections import Counter
from typing import Any

import numpy as np

from bitlean.data.dataset import Example
from bitlean.data.questions import read_questions
from bitlean.training.metrics import Results
from bitlean.training.predictors import Stored
from bitlean.training.tasks.task import Task


class Answering(Task):
    read = staticmethod(read_questions)
    decisive, unit = ("f1",), "questions"

    @classmethod
    def stored_predictor(cls, stored: Stored) -> Any:
        return stored.encoder()

    @classmethod
    def measure(cls, predictor: Any, items: list[Example]) -> Results:
        found = predictor.answer(*zip(*(example.texts for example in items), strict=True))
        return _scores(items, [one["answer"] for one in found])

    @classmethod
    def guess(cls, predictor: Any, items: list[Example]) -> tuple[str, Results]:
        return "the whole context", _scores(items, [example.texts[1] for example in items])


def _words(text: str) -> list[str]:
    """As SQuAD compares them: without case, punctuation and articles."""
    words = re.sub(r"[^\w\s]|_", "", text.lower()).split()
    return [word for word in words if word not in ("a", "an", "the")]


def _f1(first: list[str], second: list[str]) -> float:
    shared = (Counter(first) & Counter(second)).total()
    return 2 * shared / (len(first) + len(second)) if shared else float(first == second)


def _scores(examples: list[Example], found: list[str]) -> Results:
    rows = [
        (_words(text), [*map(_words, e.label)]) for e, text in zip(examples, found, strict=True)
    ]
    return {
        "f1": float(np.mean([max(_f1(words, one) for one in right) for words, right in rows])),
        "exact_match": float(np.mean([words in right for words, right in rows])),
        "evaluated_rows": len(examples),
    }
