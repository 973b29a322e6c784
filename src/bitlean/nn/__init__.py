"""Layers."""

import bitlean.needs_torch  # noqa: F401  # isort: skip

from bitlean.nn import weight_shard  # noqa: F401, for what it teaches QuantizedWeight
from bitlean.nn.embedding import Embedding, StableEmbedding
from bitlean.nn.linear import Linear4bit, Linear8bitLt, LinearFP8

__all__ = ["Embedding", "Linear4bit", "Linear8bitLt", "LinearFP8", "StableEmbedding"]
