"""What embedders and rerankers share: queries, their documents, and a baseline of chance."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch

from bitlean.data.dataset import Example
from bitlean.data.splits import text_key


def query_key(example: Example) -> bytes:
    return text_key(example.texts[0])


def relevance_of(examples: list[Example]) -> dict[str, dict[str, float]]:
    """For each query, each document that the data has a word on. A negative has 0."""
    found: dict[str, dict[str, float]] = defaultdict(dict)
    for (query, document, *negatives), score, _ in examples:
        found[query] |= {text: 0.0 for text in negatives if text not in found[query]}
        found[query][document] = 1.0 if score is None else score
    return dict(found)


class Chance:
    """A model that does not read."""

    def __init__(self) -> None:
        self._generator = np.random.default_rng(0)

    def encode_query(self, texts: list[str]) -> Any:
        return self._generator.normal(size=(len(texts), 16)).astype(np.float32)

    encode_document = encode_query

    def similarity(self, first: Any, second: Any) -> torch.Tensor:
        return torch.as_tensor(first @ second.T)

    def similarity_pairwise(self, first: Any, second: Any) -> torch.Tensor:
        return torch.as_tensor((first * second).sum(1))

    def rerank(self, query: str, documents: list[str]) -> list[dict[str, Any]]:
        scores = self._generator.random(len(documents))
        return [{"index": index, "score": scores[index]} for index in np.argsort(-scores)]
