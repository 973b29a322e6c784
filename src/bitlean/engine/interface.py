"""A transformer and a batch for it, as the backends take them."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from bitlean.formats.floats import Array, Floats
from bitlean.formats.quantized import Weight
from bitlean.models.rope import Rope

Weights = dict[str, Weight]  # by the names of models/layout.py
# The same, one at a time. A language model's last weight is "vocabulary.weight", unless it is
# the quantized table of words. Joined weights may come apart: then "NAME.1" and "NAME.2" follow.
NamedWeights = Iterable[tuple[str, Weight]]

Page = NDArray[np.uint8]  # the keys and values of PAGE_TOKENS tokens
PAGE_TOKENS = 64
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


class Cache(NamedTuple):
    """The keys and values of a batch's sequences so far. A token's position is its place there."""

    pages: list[list[Page]]  # of each sequence, with room for its new tokens
    is_rounded: bool  # keys to float16, and values to int8


class Engine(Protocol):
    """Is built from a rank's share of a spec and of its weights, without the head's."""

    def run(self, batch: Batch, poolings: tuple[str, ...] = (), unpooled: int = 0) -> Floats:
        """Return a row per token, or per sequence its poolings side by side.

        Pooling leaves out the first `unpooled` tokens of each sequence, but never its last.
        """

    def logits(self, batch: Batch, cache: Cache, of_all: bool = False) -> Floats:
        """Go on with causal sequences. Return each one's last logits, or those of all tokens."""

    def page_bytes(self, is_rounded: bool) -> int:
        """Return the size of a page of its cache."""

    def weights(self) -> Weights:
        """Return what it was built from."""

    def sizes(self) -> dict[str, int]:
        """Return the bytes of each of those."""

    def words(self) -> Array:
        """Return that table alone."""


class RopeTable:
    """A row for each position: its cosines, then its sines. It grows as texts need it to."""

    def __init__(self, rope: Rope) -> None:
        self._frequencies, self._gain = np.array(rope.frequencies, np.float32), rope.gain
        self._rows = np.empty((0, 2 * len(rope.frequencies)), np.float32)

    def covering(self, positions: NDArray[np.int32]) -> Floats:
        if len(rows := self._rows) <= (last := int(positions.max())):
            places = np.arange(max(512, 1 << last.bit_length()), dtype=np.float32)
            # The product is rounded as in transformers. float64 then hides the table's length.
            angles = np.outer(places, self._frequencies).astype(np.float64)
            rows = (np.hstack([np.cos(angles), np.sin(angles)]) * self._gain).astype(np.float32)
            self._rows = rows
        return rows
