"""DeBERTa-v3: BERT's block, where queries and keys also meet each other's relative positions."""

import math

import numpy as np

from bitlean.formats.floats import log_in_float32
from bitlean.models import bert
from bitlean.models.config import Config, unsupported
from bitlean.models.spec import BlockSpec, ModelSpec, Names, Relative
from bitlean.models.sublayers import Attention, Mlp

BLOCK: Names = {
    **bert.BLOCK,
    "qkv": tuple(f"encoder.layer.{{}}.attention.self.{n}_proj" for n in ("query", "key", "value")),
}


def deberta(config: Config) -> ModelSpec:
    hidden, heads = config.size("hidden_size", 1536), config.size("num_attention_heads", 24)
    size, positions = (
        config.head_size(hidden, heads),
        config.size("max_position_embeddings", 512, 2**16),
    )
    config.require("relative_attention", True, default=False)
    config.require("share_att_key", True, default=False)
    config.require("norm_rel_ebd", "layer_norm", default="none")
    config.require("pos_att_type", "p2c|c2p", "c2p|p2c", ["p2c", "c2p"], ["c2p", "p2c"], default=[])
    config.require("conv_kernel_size", 0)
    config.require("embedding_size", hidden)
    config.require("attention_head_size", size)
    if config.task == "lm":
        config.require("legacy", True)

    names = {
        **bert.NAMES,
        "distances": "encoder.rel_embeddings",
        "distance_norm": "encoder.LayerNorm",
    }
    if not config.get("position_biased_input", True):
        del names["positions"]
    if types := config.size("type_vocab_size", 0, least=0):
        names |= bert.TYPES
    activation, inner = (
        config.activation("hidden_act", "gelu"),
        config.size("intermediate_size", 6144),
    )
    attention = Attention(heads, heads, size, divisor=math.sqrt(3 * size))
    block = BlockSpec(BLOCK, (attention, Mlp(inner, activation)), bert.DROPOUTS)
    return ModelSpec(
        prefixes=("deberta",),
        names=names,
        blocks=(block,) * config.layers(24),
        head=bert.bert_head(
            config, hidden, activation, config.activation("pooler_hidden_act", "gelu")
        ),
        hidden=hidden,
        vocabulary=config.size("vocab_size", 128100),
        positions=positions,
        types=types,
        epsilon=config.epsilon("layer_norm_eps", 1e-7),
        relative=_relative(config, positions),
    )


def _relative(config: Config, reach: int) -> Relative:
    """Near distances have a bucket each, and far ones share them on a logarithmic scale."""
    if (count := config.get("position_buckets", -1)) not in range(4, 2**12):
        raise unsupported("position_buckets", count)
    near, farthest = count // 2, max(config.get("max_relative_positions", -1), 0) or reach
    if farthest - 1 <= near:
        raise unsupported("max_relative_positions", farthest)
    distances = np.arange(-reach, reach + 1)
    sizes = np.abs(distances)
    logarithms = log_in_float32(np.maximum(sizes, near) / near)
    stretch = log_in_float32(np.array((farthest - 1) / near))
    far = np.ceil(logarithms / stretch * np.float32(near - 1)).astype(np.int64) + near
    buckets = count - np.sign(distances) * np.where(sizes <= near, sizes, far)
    return Relative(tuple(buckets.clip(0, 2 * count - 1).tolist()), 2 * count, True)
