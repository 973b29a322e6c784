"""Gemma 3: Llama with norms after each sublayer too, and a window in five layers of six."""

from dataclasses import replace

import numpy as np

from bitlean.formats.floats import KERNEL_DTYPES, converted
from bitlean.models import llama
from bitlean.models.config import Config
from bitlean.models.rope import read_rope
from bitlean.models.spec import ModelSpec, Names

BLOCK: Names = {
    **llama.BLOCK,
    **llama.HEAD_NORMS,
    "attention_output": "layers.{}.post_attention_layernorm",
    "mlp_input": "layers.{}.pre_feedforward_layernorm",
    "mlp_output": "layers.{}.post_feedforward_layernorm",
}
DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}


def gemma3(config: Config) -> ModelSpec:
    config.require("attn_logit_softcapping", None)
    config.require("final_logit_softcapping", None)
    spec = llama.llama(Config(DEFAULTS | config.values | {"mlp_bias": False}))
    block, is_bidirectional = spec.blocks[0], config.get("use_bidirectional_attention")
    size, activation = (
        block.attention.head_size,
        config.activation("hidden_activation", "gelu_pytorch_tanh"),
    )
    full = block.with_sublayer(
        1, replace(block.mlp, activation=activation), **BLOCK
    ).with_attention(
        is_causal=spec.is_causal and not is_bidirectional,
        rope=read_rope(config, size, 1e6, "full_attention"),
        divisor=config.number("query_pre_attn_scalar", 256) ** 0.5,
    )
    window = config.size("sliding_window", 4096)
    local = full.with_attention(
        window=window // 2 if is_bidirectional else window - full.attention.is_causal,
        rope=read_rope(config, size, 1e4, "sliding_attention", "rope_local_base_freq", False),
    )
    period = config.size("sliding_window_pattern", 6)
    sliding = config.sliding_layers([(index + 1) % period > 0 for index in range(len(spec.blocks))])
    return replace(
        spec,
        blocks=tuple(local if slides else full for slides in sliding),
        norm_offset=1.0,
        embedding_scale=embedding_scale(config, spec.hidden),
    )


def embedding_scale(config: Config, hidden: int) -> float:
    """The model learned with the scale as its own dtype rounds it."""
    dtype = config.get("dtype", config.get("torch_dtype"))
    return float(converted(np.array(hidden**0.5), dtype if dtype in KERNEL_DTYPES else "float32"))
