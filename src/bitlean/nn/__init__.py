"""Layers."""

from bitlean.nn.embedding import Embedding, StableEmbedding

__all__ = ["Embedding", "StableEmbedding"]
