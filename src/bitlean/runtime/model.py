"""A spec with its weights, on a backend: from sequences of token ids to states and logits."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitlean.backends.choice import new_engine
from bitlean.backends.threads import safe_from_fork
from bitlean.backends.transformer import Batch, Floats, Rank, Weights, drained
from bitlean.models.spec import ModelSpec
from bitlean.runtime import batching
from bitlean.runtime.batching import Sequence
from bitlean.runtime.head import TaskHead
from bitlean.runtime.ranks import Ranks


class Options(NamedTuple):
    scheme: str | None
    device: torch.device
    dtype: torch.dtype  # of the activations
    token_budget: int


class Model:
    """Uses up `body`. Under tensor parallelism, that is this rank's share."""

    def __init__(
        self,
        spec: ModelSpec,
        body: Weights,
        head: dict[str, Tensor],
        options: Options,
        ranks: Ranks | None = None,
    ) -> None:
        self.spec, self.max_length = spec, spec.max_length
        self.head = spec.head.kind if spec.head else None
        self._head_weights, self._options, self._ranks = head, options, ranks

        def build() -> None:
            share, rank = (
                (spec.shard(ranks.count), Rank(ranks.own, ranks.sum)) if ranks else (spec, Rank())
            )
            with torch.inference_mode(False), torch.device("cpu"):
                self.engine = new_engine(share, drained(body), rank, options.device, options.dtype)
                self.logits = TaskHead(spec, head, self.engine.words(), options.scheme)

        safe_from_fork(build)

    def __reduce__(self) -> tuple[Any, ...]:
        """Weights travel as they are stored, and are packed for the CPU on which they arrive."""
        if self._ranks:
            raise TypeError(
                "a rank has only its shard, and cannot be pickled: load it in each process"
            )
        return Model, (
            self.spec,
            safe_from_fork(self.engine.weights),
            self._head_weights,
            self._options,
        )

    def weights(self) -> Weights:
        return safe_from_fork(self.engine.weights) | self._head_weights

    def batches(self, sequences: Iterable[Sequence]) -> Iterator[Batch]:
        return batching.batches(self.spec, sequences, self._options.token_budget)

    def run(self, batch: Batch, poolings: tuple[str, ...] = (), unpooled: int = 0) -> Floats:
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
