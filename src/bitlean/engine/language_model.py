"""A causal model on a backend: each step takes some sequences a few tokens further."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from bitlean.checkpoints.source import Source
from bitlean.engine.budget import Budget, budget_of
from bitlean.engine.cache import Memories
from bitlean.engine.cache_layout import Cache, Memory
from bitlean.engine.choice import load_engine
from bitlean.engine.interface import Batch, Placement, Rank, Ropes
from bitlean.engine.weights import Plan
from bitlean.formats.floats import Floats
from bitlean.models.sublayers import Experts


class Chunk(NamedTuple):
    """Its tokens are in the vocabulary, and its positions in the context."""

    ids: Sequence[int]
    memory: Memory  # of its sequence, which it continues
    wanted: int = 1  # of its last tokens, so many give logits


class LanguageModel:
    """Beside quantized weights, its cache is rounded too."""

    def __init__(
        self, source: Source, plan: Plan, threads: int | None = None, budget: Budget | None = None
    ) -> None:
        self._engine = load_engine(source, plan, Placement(threads=threads), Rank())
        self.spec, self._rounds_cache = source.spec, plan.table is not None
        layout = self._engine.cache_layout(self._rounds_cache)
        self.memories = Memories(layout, Ropes(source.spec).limit or None, budget_of(budget))
        self.family, self.size = (
            str(source.config["model_type"]),
            sum(self._engine.sizes().values()),
        )
        self.is_batch_invariant = self._engine.is_batch_invariant()
        self.add_adapter = self._engine.add_adapter

    @property
    def step_bytes(self) -> int:
        """What a step reads. Of the table of words that is one row, unless it is the head too."""
        sizes = self._engine.sizes()
        if "vocabulary.weight" in sizes:
            del sizes["words.weight"]
        sizes.pop("layer_words.weight", None)
        for index, block in enumerate(self.spec.blocks):
            if isinstance(experts := block.sublayers[1], Experts):
                for name in (f"blocks.{index}.experts_{p}.weight" for p in ("gate", "up", "down")):
                    sizes[name] = sizes[name] * experts.chosen // experts.count
        return sum(sizes.values())

    def step(self, chunks: list[Chunk]) -> Floats:
        """Return the logits that the chunks want, one after another."""
        for ids, memory, _ in chunks:
            self.memories.extend(memory, len(ids))
        places = (range(memory.length, memory.length + len(ids)) for ids, memory, _ in chunks)
        words = np.array([*chain(*(chunk.ids for chunk in chunks))], np.int32)
        starts = np.array([*accumulate((len(chunk.ids) for chunk in chunks), initial=0)], np.int64)
        batch = Batch(words, np.array([*chain(*places)], np.int32), np.zeros_like(words), starts)
        layout = self.memories.layout._replace(is_rounded=self._rounds_cache)
        cache = Cache(layout, [chunk.memory for chunk in chunks])
        logits = self._engine.logits(batch, cache, [chunk.wanted for chunk in chunks])
        for ids, memory, _ in chunks:
            self.memories.advance(memory, len(ids))
        if (divisor := self.spec.logit_divisor * (self.spec.logit_cap or 1)) != 1:
            logits /= divisor
        if self.spec.logit_cap:
            np.multiply(np.tanh(logits, out=logits), self.spec.logit_cap, out=logits)
        return logits
