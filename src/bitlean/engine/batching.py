"""From sequences of token ids to batches without padding, every number checked."""

from collections.abc import Iterable, Iterator
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from bitlean.engine.interface import Batch
from bitlean.models.spec import ModelSpec
from bitlean.text.tokenizer import Sequence

Numbers = NDArray[np.int64]


def batches(spec: ModelSpec, sequences: Iterable[Sequence], token_budget: int) -> Iterator[Batch]:
    """Pack sequences, in their order, up to the budget. A longer one goes alone."""
    group: list[Sequence] = []
    tokens = 0
    for sequence in sequences:
        if group and tokens + len(sequence.ids) > token_budget:
            yield _pack(spec, group)
            group, tokens = [], 0
        group.append(sequence)
        tokens += len(sequence.ids)
    if group:
        yield _pack(spec, group)


def _pack(spec: ModelSpec, sequences: list[Sequence]) -> Batch:
    starts = np.array([0, *(len(sequence.ids) for sequence in sequences)], np.int64).cumsum()
    if not all(sequence.ids for sequence in sequences):
        raise ValueError(
            "an empty text gives no token, since this tokenizer adds no [CLS]: leave it out"
        )
    words = np.fromiter(chain.from_iterable(s.ids for s in sequences), np.int64)
    # A model without token types takes no notice of them, as in transformers.
    given_types = chain.from_iterable(s.types for s in sequences)
    types = np.fromiter(given_types, np.int64) if spec.types else np.zeros_like(words)
    if sequences[0].positions is not None:
        positions = np.fromiter(chain.from_iterable(s.positions or () for s in sequences), np.int64)
    else:
        positions = positions_of(spec, words, starts)

    limits = {
        "token id": spec.vocabulary,
        "position": spec.positions,
        "token type": spec.types or 1,
    }
    for (kind, limit), numbers in zip(limits.items(), (words, positions, types), strict=True):
        if numbers.view(np.uint64).max() >= limit:
            wrong = numbers.min() if numbers.min() < 0 else numbers.max()
            remedy = "use the model's own tokenizer"
            if kind == "position":
                remedy = f"cut sequences to {spec.max_length} tokens"
            raise ValueError(f"{kind} {wrong} lies outside the model's 0 to {limit - 1}: {remedy}")
    # Padding ids take no position, yet have a distance.
    if spec.relative and (longest := np.diff(starts).max()) > spec.relative.reach:
        raise ValueError(f"a sequence has {longest} tokens: cut it to {spec.max_length}")
    return Batch(words.astype(np.int32), positions.astype(np.int32), types.astype(np.int32), starts)


def positions_of(spec: ModelSpec, words: Numbers, starts: Numbers) -> Numbers:
    """From 0 in each sequence; or as RoBERTa counts, from after its padding id, which it skips."""
    lengths = starts[1:] - starts[:-1]
    if spec.padding_id is None:
        return np.arange(len(words), dtype=np.int64) - starts[:-1].repeat(lengths)
    is_token = words != spec.padding_id
    counts = np.concatenate([[0], is_token.cumsum()])
    return np.asarray(
        (counts[1:] - counts[starts[:-1]].repeat(lengths)) * is_token + spec.padding_id
    )
