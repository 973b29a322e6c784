"""Mistral: Llama with a window. In Ministral 3, queries also grow with their position."""

from dataclasses import replace

from bitlean.models import llama
from bitlean.models.config import Config
from bitlean.models.rope import rope_settings
from bitlean.models.spec import ModelSpec
from bitlean.models.sublayers import Growth

DEFAULTS = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131072}
MINISTRAL_DEFAULTS = DEFAULTS | {
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
}


def mistral(config: Config) -> ModelSpec:
    config = Config(DEFAULTS | {"sliding_window": 4096} | config.values)
    return replace(llama.with_one_window(llama.llama(config), config), biased=())


def ministral3(config: Config) -> ModelSpec:
    spec = mistral(config := Config(MINISTRAL_DEFAULTS | config.values | {"layer_types": None}))
    rope = rope_settings(config, 10_000)
    if not (rate := rope.number("llama_4_scaling_beta", least=0)):
        return spec
    growth = Growth(rate, rope.size("original_max_position_embeddings", 0))
    return replace(spec, blocks=tuple(block.with_attention(growth=growth) for block in spec.blocks))
