"""A transformer and a batch for it, as the backends take them."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bitlean.backends.matrix import Matrix
from bitlean.models.rope import Rope
from bitlean.models.spec import ModelSpec

Floats = NDArray[np.float32]
Weight = Tensor | Matrix
Weights = dict[str, Weight]  # by the names of models/layout.py
# The same, one at a time. A language model's last weight is "vocabulary.weight", unless it is
# the quantized table of words. Joined weights may come apart: then "NAME.1" and "NAME.2" follow.
NamedWeights = Iterable[tuple[str, Weight]]

PAGE_TOKENS = 64
# Both are numbered as in api.h.
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
ACTIVATIONS = ("identity", "gelu", "gelu_tanh", "relu", "silu")


class Rank(NamedTuple):
    number: int = 0
    sum: Callable[[Tensor], None] | None = None  # over all ranks, in place


class Batch(NamedTuple):
    """Sequences end to end: at least one, none empty, and every number within its table."""

    words: NDArray[np.int32]
    positions: NDArray[np.int32]
    types: NDArray[np.int32]
    starts: NDArray[np.int64]  # and the end of the last


class Cache(NamedTuple):
    """The keys and values of a batch's sequences so far. A token's position is its place there."""

    pages: list[list[Tensor]]  # of each sequence, with room for its new tokens
    is_rounded: bool  # keys to float16, and values to int8


class Engine(Protocol):
    """Is built from a rank's share of a spec and of its weights, without the head's."""

    def run(self, batch: Batch, poolings: tuple[str, ...] = (), unpooled: int = 0) -> Floats:
        """Return a row per token, or per sequence its poolings side by side.

        Pooling leaves out the first `unpooled` tokens of each sequence, but never its last.
        """

    def logits(self, batch: Batch, cache: Cache, of_all: bool = False) -> Floats:
        """Go on with causal sequences. Return each one's last logits, or those of all tokens."""

    def page_bytes(self, is_rounded: bool) -> int: ...

    def weights(self) -> Weights:
        """Return what it was built from."""

    def words(self) -> Tensor:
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


def distance_bias(spec: ModelSpec, weights: Weights) -> Tensor | None:
    """[heads, distances], if the model has one."""
    if not spec.relative or spec.relative.is_disentangled:
        return None
    return as_float(weights["distances.weight"])[list(spec.relative.buckets)].T.contiguous()


def distance_factors(spec: ModelSpec, weights: Weights, index: int) -> Tensor | None:
    """A block's disentangled queries and keys, as [2, heads, head_size, buckets]."""
    if not (spec.relative and spec.relative.is_disentangled):
        return None
    block, qkv = spec.blocks[index], f"blocks.{index}.qkv"
    # In float64, so that the bits do not depend on the threads.
    table, gain, bias, weight, offsets = (
        as_float(weights[name]).double()
        for name in (
            "distances.weight",
            "distance_norm.weight",
            "distance_norm.bias",
            f"{qkv}.weight",
            f"{qkv}.bias",
        )
    )
    rows = torch.nn.functional.layer_norm(table, gain.shape, gain, bias, spec.epsilon)
    end = sum(block.qkv_sizes[:2])
    factors = torch.addmm(offsets[:end, None], weight[:end], rows.T)
    return factors.float().view(2, block.heads, block.head_size, -1)


def rows_in(weight: Weight) -> int:
    return weight.rows if isinstance(weight, Matrix) else len(weight)


def drained(weights: Weights) -> Iterator[tuple[str, Weight]]:
    """So that memory never holds both these and what is made of them."""
    for name in list(weights):
        yield name, weights.pop(name)


def as_float(weight: Weight) -> Tensor:
    return weight.decode(torch.float32) if isinstance(weight, Matrix) else weight.float()
