"""Embedding, classifying, reranking and tagging with a transformer."""

from bitlean.encoder.config import BERTConfig
from bitlean.encoder.encoder import Encoder
from bitlean.encoder.mapping import Mapping
from bitlean.encoder.quant_config import QuantConfig

__all__ = ["BERTConfig", "Encoder", "Mapping", "QuantConfig"]
