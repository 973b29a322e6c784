"""Llama: RMSNorm before each sublayer, RoPE, causal and grouped attention, and SwiGLU."""

from bitlean.models.bert import head_of
from bitlean.models.config import Config, unsupported
from bitlean.models.rope import context_of, read_rope
from bitlean.models.spec import BlockSpec, Dense, ModelSpec, Names, Vocabulary

BLOCK: Names = {
    "attention_input": "layers.{}.input_layernorm",
    "qkv": tuple(f"layers.{{}}.self_attn.{name}_proj" for name in "qkv"),
    "out": "layers.{}.self_attn.o_proj",
    "mlp_input": "layers.{}.post_attention_layernorm",
    "up": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
    "down": "layers.{}.mlp.down_proj",
}
HEAD_NORMS: Names = {
    "query_norm": "layers.{}.self_attn.q_norm",
    "key_norm": "layers.{}.self_attn.k_norm",
}
BIASES = {"attention_bias": ("qkv", "out"), "mlp_bias": ("up", "down")}


def llama(config: Config) -> ModelSpec:
    # Such code often makes attention bidirectional, and no setting says so.
    if "AutoModel" in config.get("auto_map", {}):
        raise unsupported("auto_map", config.get("auto_map"))
    hidden, heads = config.size("hidden_size", 4096), config.size("num_attention_heads", 32)
    block = BlockSpec(
        BLOCK,
        heads,
        config.size("num_key_value_heads", heads),
        size := config.head_size(hidden, heads),
        config.size("intermediate_size", 11008),
        config.activation("hidden_act", "silu"),
        is_gated=True,
        is_causal=config.get("is_causal", True),
        rope=read_rope(config, size, 10_000),
        dropouts={"scores": "self_attn.attention_dropout"},
    )
    head = head_of(
        config,
        sequence=(Dense("score", config.labels, has_bias=False),),
        token=(
            Dense("score", config.labels, has_bias=config.get("token_classification_bias", True)),
        ),
        lm=(Vocabulary("lm_head", config.get("tie_word_embeddings", False), has_bias=False),),
    )
    return ModelSpec(
        prefixes=("model", "transformer"),
        names={"words": "embed_tokens", "final_norm": "norm"},
        blocks=(block,) * config.layers(32),
        head=head and head._replace(pooling="lasttoken", skipped_id=config.get("pad_token_id")),
        hidden=hidden,
        vocabulary=config.size("vocab_size", 32000),
        positions=context_of(config, 2048),
        epsilon=config.epsilon("rms_norm_eps", 1e-6),
        biased=tuple(name for flag, names in BIASES.items() if config.get(flag) for name in names),
        is_rms=True,
    )
