"""Layers."""

from bitlean.nn.embedding import Embedding, StableEmbedding
from bitlean.nn.linear import Linear4bit, Linear8bitLt, LinearFP8

__all__ = ["Embedding", "Linear4bit", "Linear8bitLt", "LinearFP8", "StableEmbedding"]
