"""ModernBERT: LayerNorm before each sublayer, RoPE, GeGLU, and a window in two layers of three."""

from dataclasses import replace

from bitlean.models.config import Config
from bitlean.models.rope import read_rope
from bitlean.models.spec import BlockSpec, Dense, Head, ModelSpec, Names, Norm, Vocabulary
from bitlean.models.sublayers import Attention, Mlp

NAMES: Names = {
    "words": "embeddings.tok_embeddings",
    "embedding_norm": "embeddings.norm",
    "final_norm": "final_norm",
}
FIRST_BLOCK: Names = {
    "qkv": "layers.{}.attn.Wqkv",
    "out": "layers.{}.attn.Wo",
    "mlp_input": "layers.{}.mlp_norm",
    "up": "layers.{}.mlp.Wi",
    "down": "layers.{}.mlp.Wo",
}
BLOCK: Names = {"attention_input": "layers.{}.attn_norm", **FIRST_BLOCK}
DROPOUTS = {"scores": "attn.attention_dropout", "attention": "attn.out_drop", "inner": "mlp.drop"}
BIASES = {
    "norm_bias": ("embedding_norm", "final_norm", "attention_input", "mlp_input"),
    "attention_bias": ("qkv", "out"),
    "mlp_bias": ("up", "down"),
}


def modernbert(config: Config) -> ModelSpec:
    hidden, heads = config.size("hidden_size", 768), config.size("num_attention_heads", 12)
    size, inner = config.head_size(hidden, heads), config.size("intermediate_size", 1152)
    activation = config.activation("hidden_activation", "gelu")
    rope = read_rope(config, size, 160_000, "full_attention", "global_rope_theta")
    sublayers = Attention(heads, heads, size, rope=rope), Mlp(inner, activation, is_gated=True)
    full = BlockSpec(BLOCK, sublayers, DROPOUTS)
    local = full.with_attention(
        window=config.size("sliding_window", config.size("local_attention", 128) // 2, least=0),
        rope=read_rope(config, size, 10_000, "sliding_attention", "local_rope_theta"),
    )
    period = config.size("global_attn_every_n_layers", 3)
    sliding = config.sliding_layers([index % period > 0 for index in range(config.layers(22))])
    first, *rest = (local if slides else full for slides in sliding)
    return ModelSpec(
        prefixes=("model",),
        names=NAMES,
        blocks=(replace(first, names=FIRST_BLOCK), *rest),
        head=_head(config, hidden) if config.task else None,
        hidden=hidden,
        vocabulary=config.size("vocab_size", 50368),
        positions=config.size("max_position_embeddings", 8192),
        epsilon=config.epsilon("norm_eps", 1e-5),
        biased=tuple(name for flag, names in BIASES.items() if config.get(flag) for name in names),
        # Which token becomes the sink of attention, two thirds of the way up, can be a near tie.
        is_chaotic=True,
    )


def _head(config: Config, hidden: int) -> Head:
    config.require("classifier_pooling", "cls", "mean")
    activation = config.activation("classifier_activation", "gelu")
    dense = Dense("head.dense", hidden, activation, config.get("classifier_bias", False))
    last: Dense | Vocabulary = Dense("classifier", config.labels)
    if config.task == "lm":
        last = Vocabulary(
            "decoder", config.get("tie_word_embeddings", True), config.get("decoder_bias", True)
        )
    norm = Norm("head.norm", config.get("norm_bias", False))
    return Head(config.task, (dense, norm, last), config.get("classifier_pooling", "cls"))
