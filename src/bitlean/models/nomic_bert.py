"""NomicBERT: BERT with RoPE and SwiGLU, and biases only in its norms."""

from bitlean.models import bert
from bitlean.models.config import Config
from bitlean.models.rope import context_of, read_rope
from bitlean.models.spec import BlockSpec, ModelSpec, Names
from bitlean.models.sublayers import Attention, Mlp

BLOCK: Names = {
    "qkv": tuple(f"layers.{{}}.self_attn.{name}_proj" for name in "qkv"),
    "out": "layers.{}.self_attn.o_proj",
    "attention_sum": "layers.{}.post_attention_layernorm",
    "up": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
    "down": "layers.{}.mlp.down_proj",
    "mlp_sum": "layers.{}.post_mlp_layernorm",
}
DROPOUTS = {
    "scores": "self_attn.attention_dropout",
    "attention": "post_attention_dropout",
    "mlp": "post_mlp_dropout",
}
# The published checkpoints are older than transformers' class.
OLDER_NAMES: Names = {
    "embedding_norm": "emb_ln",
    "qkv": "encoder.layers.{}.attn.Wqkv",
    "out": "encoder.layers.{}.attn.out_proj",
    "attention_sum": "encoder.layers.{}.norm1",
    "up": ("encoder.layers.{}.mlp.fc12", "encoder.layers.{}.mlp.fc11"),
    "down": "encoder.layers.{}.mlp.fc2",
    "mlp_sum": "encoder.layers.{}.norm2",
}
OLDER_KEYS = {
    "hidden_size": "n_embd",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
    "intermediate_size": "n_inner",
    "max_position_embeddings": "max_trained_positions",
    "layer_norm_eps": "layer_norm_epsilon",
    "rope_theta": "rotary_emb_base",
}
OLDER_SWITCHES = (
    *("prenorm", "causal", "use_rms_norm", "parallel_block", "moe_every_n_layers"),
    *("qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"),
    *("rotary_emb_interleaved", "rotary_emb_scale_base"),
)


def nomic_bert(config: Config) -> ModelSpec:
    config = Config({new: config.get(old) for new, old in OLDER_KEYS.items()} | config.values)
    for name in OLDER_SWITCHES:
        config.require(name, False)
    config.require("activation_function", "swiglu")
    config.require("rotary_emb_fraction", 1)

    hidden, heads = config.size("hidden_size", 768), config.size("num_attention_heads", 12)
    size, inner = config.head_size(hidden, heads), config.size("intermediate_size", 3072)
    activation, rope = config.activation("hidden_act", "silu"), read_rope(config, size, 1000)
    sublayers = Attention(heads, heads, size, rope=rope), Mlp(inner, activation, is_gated=True)
    block = BlockSpec(BLOCK, sublayers, DROPOUTS)
    return ModelSpec(
        prefixes=("nomic_bert", "bert"),
        names={name: bert.NAMES[name] for name in ("words", "embedding_norm")} | dict(bert.TYPES),
        older_names=OLDER_NAMES,
        blocks=(block,) * config.layers(12),
        head=bert.bert_head(config, hidden, activation, norm="layer_norm"),
        hidden=hidden,
        vocabulary=config.size("vocab_size", 30528),
        positions=context_of(config, 2048),
        types=config.size("type_vocab_size", 2),
        epsilon=config.epsilon("layer_norm_eps", 1e-12),
        biased=("embedding_norm", "attention_sum", "mlp_sum"),
    )
