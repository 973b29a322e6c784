"""Embedding, classifying, reranking and tagging with a transformer."""

from bitlean.encoder.encoder import Encoder
from bitlean.tensorrt_llm.config import BERTConfig
from bitlean.tensorrt_llm.mapping import Mapping
from bitlean.tensorrt_llm.quant_config import QuantConfig

__all__ = ["BERTConfig", "Encoder", "Mapping", "QuantConfig"]
