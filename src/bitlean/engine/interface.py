"""A transformer and a batch for it, as the backends take them."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from bitlean.checkpoints.adapter import Adapter
from bitlean.engine.cache_layout import Cache, CacheLayout
from bitlean.formats.floats import Array, Floats
from bitlean.formats.quantized import Weight
from bitlean.models.rope import Rope
from bitlean.models.spec import ModelSpec

Weights = dict[str, Weight]  # by the names of models/layout.py
# The same, one at a time. A language model's last weight is "vocabulary.weight", unless it is
# the quantized table of words. Joined weights may come apart: then "NAME.1" and "NAME.2" follow.
NamedWeights = Iterable[tuple[str, Weight]]

# Both are numbered as in api.h.
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
ACTIVATIONS = ("identity", "gelu", "gelu_tanh", "relu", "silu")


class Rank(NamedTuple):
    """This process's place under tensor parallelism."""

    number: int = 0
    sum: Callable[[Any], None] | None = None  # of an array or a tensor over all ranks, in place


class Placement(NamedTuple):
    """Where an engine computes."""

    device: str = "cpu"
    dtype: str = "float32"  # of the activations
    threads: int | None = None  # of the native kernels, if not the default


class Batch(NamedTuple):
    """Sequences end to end: at least one, none empty, and every number within its table."""

    words: NDArray[np.int32]
    positions: NDArray[np.int32]
    types: NDArray[np.int32]
    starts: NDArray[np.int64]  # and the end of the last


class Engine(Protocol):
    """Is built from a rank's share of a spec and of its weights, without the head's."""

    def run(self, batch: Batch, poolings: tuple[str, ...] = (), unpooled: int = 0) -> Floats:
        """Return a row per token, or per sequence its poolings side by side.

        Pooling leaves out the first `unpooled` tokens of each sequence, but never its last.
        """

    def logits(self, batch: Batch, cache: Cache, counts: list[int]) -> Floats:
        """Go on with causal sequences. Return the logits of so many last tokens of each."""

    def add_adapter(self, adapter: Adapter) -> int:
        """Return the number, from 1 on, by which a memory asks for it."""

    def is_batch_invariant(self) -> bool:
        """Whether a token's logits have the same bits, whatever else is in its step."""

    def cache_layout(self, is_rounded: bool) -> CacheLayout:
        """Return that of the memories that it takes."""

    def weights(self) -> Weights:
        """Return what it was built from."""

    def sizes(self) -> dict[str, int]:
        """Return the bytes of each of those."""

    def words(self) -> Array:
        """Return that table alone."""


class RopeTable:
    """A row for each position: its cosines, then its sines. It grows as texts need it to.

    With LongRoPE, the positions of long sequences follow those of short ones.
    """

    def __init__(self, rope: Rope) -> None:
        self._rope, self._rows = rope, np.empty((0, 2 * len(rope.frequencies)), np.float32)

    def covering(self, rope_rows: NDArray[np.int32]) -> Floats:
        if len(rows := self._rows) <= (last := int(rope_rows.max())):
            rope, places = self._rope, np.arange(max(512, 1 << last.bit_length()), dtype=np.float32)
            # The product is rounded as in transformers. float64 then hides the table's length.
            angles = np.outer(places, np.array(rope.frequencies, np.float32))
            if rope.limit:
                later = places[rope.limit :] - rope.limit
                angles[rope.limit :] = np.outer(later, np.array(rope.long_frequencies, np.float32))
            exact = angles.astype(np.float64)
            rows = (np.hstack([np.cos(exact), np.sin(exact)]) * rope.gain).astype(np.float32)
            self._rows = rows
        return rows


class Ropes:
    """A model's tables."""

    def __init__(self, spec: ModelSpec) -> None:
        self.tables = {a.rope: RopeTable(a.rope) for a in spec.attentions if a.rope}
        self.limit = max((rope.limit for rope in self.tables), default=0)

    def rows_of(self, batch: Batch, cache: Cache | None = None) -> NDArray[np.int32]:
        """Each token's row in them."""
        if not self.limit:
            return batch.positions
        lengths = np.diff(batch.starts)
        are_long = [memory.is_long for memory in cache.memories] if cache else lengths > self.limit
        return np.where(np.repeat(are_long, lengths), batch.positions + self.limit, batch.positions)
