"""Logits for whole texts and pairs, and the labels and the orders that they give."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NotRequired, TypedDict

import numpy as np

from bitlean.encoder.metadata import Metadata
from bitlean.encoder.scores import Function, sigmoid, softmax
from bitlean.encoder.sentence_transformers import SCORES, VECTOR, run_steps
from bitlean.encoder.texts import Reader
from bitlean.engine.model import Model
from bitlean.formats.floats import Floats
from bitlean.text.tokenizer import Sequence

_YES = {
    *("1", "true", "t", "yes", "y", "positive", "pos", "good", "correct"),
    *("relevant", "related", "match", "similar", "same", "duplicate", "paraphrase"),
    *("equivalent", "entailment"),
}
_NO = {"0", "-1", "false", "no", "negative", "neg", "bad", "wrong", "different"}
_NOT = r"no[tn]?[ _-]?"


class Prediction(TypedDict):
    label: str
    score: float
    scores: dict[str, float]
    labels: NotRequired[list[str]]  # of a multi-label model: those that score over a half


class Ranked(TypedDict):
    index: int
    score: float


def text_logits(model: Model, metadata: Metadata, reader: Reader, items: list[Any]) -> Floats:
    """From a classifier's head, a language model's "yes" and "no", or a cross-encoder's modules."""
    recipe = metadata.recipe
    if not items:
        return np.empty((0, len(metadata.labels)), np.float32)
    sequences, steps = reader.sequences(items), recipe.steps_to(SCORES)
    parts: Iterable[Floats]
    if steps and steps[0].input == VECTOR:
        unpooled = 0 if recipe.pools_prompt else reader.prompt_length()
        parts = (model.run(b, recipe.poolings, unpooled) for b in model.batches(sequences))
    elif recipe.answer_tokens or metadata.is_causal:
        parts = _answer_margins(model, sequences, recipe.answer_tokens or _yes_and_no(reader))
    else:
        parts = [np.array(list(model.sequence_logits(sequences)))]
    return np.concatenate([run_steps(steps, rows) for rows in parts])


def _yes_and_no(reader: Reader) -> list[int]:
    yes, no = map(reader.tokenizer.token_id, ("yes", "no"))
    if yes is None or no is None:
        raise ValueError("this language model has no tokens 'yes' and 'no': use a reranker")
    return [yes, no]


def _answer_margins(
    model: Any, sequences: Iterable[Sequence], tokens: list[int]
) -> Iterator[Floats]:
    for batch in model.batches(sequences):
        logits = model.logits(model.run(batch, ("lasttoken",)), tokens)
        yield logits[:, :1] - logits[:, 1:].sum(axis=1, keepdims=True)


def predictions(logits: Floats, labels: list[str], score: Function) -> list[Prediction]:
    found = [
        Prediction(label=labels[best], score=row[best], scores=dict(zip(labels, row, strict=True)))
        for row, best in zip(score(logits).tolist(), logits.argmax(axis=1).tolist(), strict=True)
    ]
    if score is sigmoid and len(labels) > 1:
        for one in found:
            one["labels"] = [label for label, value in one["scores"].items() if value > 0.5]
    return found


def relevant_label(labels: list[str], given: str | None) -> int:
    """The index of the label by which documents are ordered."""
    if given is not None:
        if given not in labels:
            raise ValueError(f"this model has no label {given!r}: choose one of {labels}")
        return labels.index(given)
    if len(labels) == 1:
        return 0
    if len(labels) == 2:
        names = [re.sub(r"^is[ _-]|^label_|\.0$", "", label.lower()) for label in labels]
        votes = [
            name in _YES or other in _NO or bool(re.fullmatch(_NOT + re.escape(name), other))
            for name, other in (names, names[::-1])
        ]
        if votes[0] != votes[1]:
            return votes.index(True)
    raise ValueError(
        f"rerank cannot tell which of this model's {len(labels)} labels means relevant: give one "
        f"of {labels} as label=..."
    )


def ranked(logits: Floats, label: int, score: Function, top_k: int | None) -> list[Ranked]:
    # By the logits, which still differ where a score has reached 1.
    margins = logits[:, label].astype(np.float64)
    if score is softmax:
        margins -= np.logaddexp.reduce(np.delete(logits, label, 1).astype(np.float64), axis=1)
    order = np.argsort(-margins, kind="stable")[:top_k]
    scores = score(logits[order])[:, label].tolist()
    return [Ranked(index=i, score=s) for i, s in zip(order.tolist(), scores, strict=True)]
