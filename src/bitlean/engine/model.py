"""A spec with its weights, on a backend: from sequences of token ids to states and logits."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from bitlean.checkpoints.source import Source
from bitlean.engine import batching
from bitlean.engine.choice import load_engine, new_engine
from bitlean.engine.head import TaskHead
from bitlean.engine.interface import Batch, Engine, Placement, Rank, Weights
from bitlean.engine.weights import Plan, read_head
from bitlean.formats.floats import Array, Floats
from bitlean.models.spec import ModelSpec
from bitlean.text.tokenizer import Sequence

if TYPE_CHECKING:
    from bitlean.backends.ranks import Ranks


class Options(NamedTuple):
    scheme: str | None
    placement: Placement
    token_budget: int  # of a batch


class Model:
    """An engine with a head. Under tensor parallelism, the engine has this rank's share."""

    def __init__(
        self,
        spec: ModelSpec,
        engine: Engine,
        head: dict[str, Array],
        options: Options,
        ranks: "Ranks | None" = None,
    ) -> None:
        self.spec, self.engine, self.max_length = spec, engine, spec.max_length
        self.head = spec.head.kind if spec.head else None
        self.options, self._head_weights, self._ranks = options, head, ranks
        self.logits = TaskHead(spec, head, engine.words, options.scheme, options.placement.threads)

    @classmethod
    def load(cls, source: Source, plan: Plan, options: Options, ranks: "Ranks | None") -> "Model":
        rank, head = Rank(ranks.own, ranks.sum) if ranks else Rank(), read_head(source, plan)
        return cls(
            source.spec, load_engine(source, plan, options.placement, rank), head, options, ranks
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """Weights travel as they are stored, and are packed for the CPU on which they arrive."""
        if self._ranks:
            raise TypeError(
                "a rank has only its shard, and cannot be pickled: load it in each process"
            )
        return _unpickled, (self.spec, self.engine.weights(), self._head_weights, self.options)

    def weights(self) -> Weights:
        return {**self.engine.weights(), **self._head_weights}

    def batches(self, sequences: Iterable[Sequence]) -> Iterator[Batch]:
        return batching.batches(self.spec, sequences, self.options.token_budget)

    def run(self, batch: Batch, poolings: tuple[str, ...] = (), unpooled: int = 0) -> Floats:
        """As `Engine.run`."""
        if not self._ranks:
            return self.engine.run(batch, poolings, unpooled)
        with self._ranks.in_step(batch, (poolings, unpooled)):
            return self.engine.run(batch, poolings, unpooled)

    def sequence_logits(self, sequences: Iterable[Sequence]) -> Iterator[Floats]:
        """Yield each sequence's."""
        head = self.spec.head
        assert head
        for batch in self.batches(sequences):
            if head.skipped_id is None or head.skipped_id not in batch.words[batch.starts[1:] - 1]:
                yield from self.logits(self.run(batch, (head.pooling,)))
                continue
            places = np.where(batch.words == head.skipped_id, 0, np.arange(len(batch.words)))
            lasts = np.maximum(np.maximum.reduceat(places, batch.starts[:-1]), batch.starts[:-1])
            yield from self.logits(self.run(batch)[lasts])

    def token_outputs(self, sequences: Iterable[Sequence]) -> Iterator[Floats]:
        """Yield each sequence's rows: the logits of a head that labels tokens, else the states."""
        for batch in self.batches(sequences):
            states = self.run(batch)
            rows = self.logits(states) if self.head in ("token", "answer") else states
            yield from np.split(rows, batch.starts[1:-1])


def _unpickled(spec: ModelSpec, body: Weights, head: dict[str, Array], options: Options) -> Model:
    return Model(spec, new_engine(spec, body.items, options.placement, Rank()), head, options)
