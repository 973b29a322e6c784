"""A causal model on a backend: each step takes some sequences a few tokens further."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitlean.backends.choice import new_engine
from bitlean.backends.threads import safe_from_fork
from bitlean.backends.transformer import Batch, Cache, Floats, NamedWeights, Rank, Weight
from bitlean.models.spec import ModelSpec
from bitlean.runtime.cache import Pages


class Chunk(NamedTuple):
    """Its tokens are in the vocabulary, and its positions in the context."""

    ids: Sequence[int]
    position: int  # of the first
    pages: list[Tensor]  # of its sequence; they grow as needed


class LanguageModel:
    def __init__(self, spec: ModelSpec, weights: NamedWeights, rounds_cache: bool) -> None:
        sizes = dict[str, int]()

        def counted() -> Iterator[tuple[str, Weight]]:
            for name, weight in weights:
                parts = [weight] if isinstance(weight, Tensor) else weight.parts.values()
                sizes[name] = sum(part.nbytes for part in parts)
                yield name, weight

        def build() -> None:
            with torch.inference_mode(False), torch.device("cpu"):
                self._engine = new_engine(
                    spec, counted(), Rank(), torch.device("cpu"), torch.float32
                )

        safe_from_fork(build)
        self.spec, self._rounds_cache = spec, rounds_cache
        # What a step reads. Of the table of words that is one row, unless it is the head too.
        self.step_bytes = sum(sizes.values()) - sizes["words.weight"] * (
            "vocabulary.weight" in sizes
        )
        self.pages = Pages(self._engine.page_bytes(rounds_cache))

    def step(self, chunks: list[Chunk], of_all: bool = False) -> Floats:
        """Return the logits after each chunk, or after each token."""
        for ids, position, pages in chunks:
            self.pages.extend(pages, position + len(ids))
        places = (range(chunk.position, chunk.position + len(chunk.ids)) for chunk in chunks)
        words = np.array([*chain(*(chunk.ids for chunk in chunks))], np.int32)
        starts = np.array([*accumulate((len(chunk.ids) for chunk in chunks), initial=0)], np.int64)
        batch = Batch(words, np.array([*chain(*places)], np.int32), np.zeros_like(words), starts)
        cache = Cache([chunk.pages for chunk in chunks], self._rounds_cache)
        return self._engine.logits(batch, cache, of_all)
