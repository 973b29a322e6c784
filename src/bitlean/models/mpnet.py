"""MPNet: RoBERTa without token types, and with a bias for each head by distance, as in T5."""

import math
from dataclasses import replace

import numpy as np

from bitlean.formats.floats import log_in_float32
from bitlean.models import bert
from bitlean.models.config import Config
from bitlean.models.spec import ModelSpec, Names, Relative

BLOCK: Names = {
    **bert.BLOCK,
    "qkv": tuple(f"encoder.layer.{{}}.attention.attn.{name}" for name in "qkv"),
    "out": "encoder.layer.{}.attention.attn.o",
    "attention_sum": "encoder.layer.{}.attention.LayerNorm",
}
DROPOUTS = bert.DROPOUTS | {"scores": "attention.attn.dropout", "attention": "attention.dropout"}


def mpnet(config: Config) -> ModelSpec:
    # transformers uses these two whatever the config says.
    config.require("relative_attention_num_buckets", 32)
    spec = bert.roberta(Config(config.values | {"pad_token_id": 1}), vocabulary=30527)

    reach = config.size("max_position_embeddings", 512, most=2**16)
    distances = np.arange(-reach, reach + 1)
    sizes = np.abs(distances)
    logarithms = log_in_float32(np.maximum(sizes, 8) / 8)
    far = 8 + (logarithms / np.float32(math.log(16)) * 8).astype(np.int64)
    buckets = np.where(sizes < 8, sizes, np.minimum(far, 15)) + np.where(distances > 0, 16, 0)
    return replace(
        spec,
        prefixes=("mpnet",),
        names={**bert.NAMES, "distances": "encoder.relative_attention_bias"},
        blocks=tuple(replace(block, names=BLOCK, dropouts=DROPOUTS) for block in spec.blocks),
        types=0,
        relative=Relative(tuple(buckets.tolist()), 32),
    )
