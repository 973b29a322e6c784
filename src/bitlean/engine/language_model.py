"""A causal model on a backend: each step takes some sequences a few tokens further."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from bitlean.checkpoints.source import Source
from bitlean.engine.cache import Pages
from bitlean.engine.choice import load_engine
from bitlean.engine.interface import Batch, Cache, Page, Placement, Rank
from bitlean.engine.weights import Plan
from bitlean.formats.floats import Floats


class Chunk(NamedTuple):
    """Its tokens are in the vocabulary, and its positions in the context."""

    ids: Sequence[int]
    position: int  # of the first
    pages: list[Page]  # of its sequence; they grow as needed


class LanguageModel:
    """Beside quantized weights, its cache is rounded too."""

    def __init__(self, source: Source, plan: Plan, threads: int | None = None) -> None:
        self._engine = load_engine(source, plan, Placement(threads=threads), Rank())
        self.spec, self._rounds_cache = source.spec, plan.table is not None
        self.pages = Pages(self._engine.page_bytes(self._rounds_cache))

    @property
    def step_bytes(self) -> int:
        """What a step reads. Of the table of words that is one row, unless it is the head too."""
        sizes = self._engine.sizes()
        if "vocabulary.weight" in sizes:
            del sizes["words.weight"]
        return sum(sizes.values())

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
