"""An encoder and a batch for it, as the backends take them."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from bitlean.backends.matrix import Matrix

Floats = NDArray[np.float32]
Weight = Tensor | Matrix

# Both are numbered as in api.h.
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")
ACTIVATIONS = ("identity", "gelu", "gelu_tanh", "relu", "silu")

TABLES = tuple(f"embedding.{name}_embedding" for name in ("vocab", "position", "token"))
EMBEDDING_NORM = "embedding.embedding_ln"
LINEARS = ("attention.qkv", "attention.dense", "mlp.fc", "mlp.proj")
NORMS = ("input_layernorm", "post_layernorm")


class Architecture(NamedTuple):
    hidden: int
    heads: int  # of this rank
    head_size: int
    layers: int
    activation: str
    epsilon: float
    rank: int = 0
    sum_over_ranks: Callable[[Tensor], None] | None = None  # in place


class Batch(NamedTuple):
    """Sequences end to end: at least one, none empty, and every number within its table."""

    words: NDArray[np.int32]
    positions: NDArray[np.int32]
    types: NDArray[np.int32]
    starts: NDArray[np.int64]  # and the end of the last


class Engine(Protocol):
    """Is built from an Architecture and weights, by the names above plus ".weight" and ".bias"."""

    def run(self, batch: Batch, poolings: tuple[str, ...] = (), unpooled: int = 0) -> Floats:
        """Return a row per token, or per sequence its poolings side by side.

        Pooling leaves out the first `unpooled` tokens of each sequence, but never its last.
        """

    def float_layer(self, weight: Tensor, bias: Tensor | None) -> Callable[[Floats], Floats]:
        """For heads: on the native engine, a row's result does not depend on the others."""

    def weights(self) -> dict[str, Any]:
        """Return what it was built from."""
