"""Llama: RMSNorm before each sublayer, RoPE, causal and grouped attention, and SwiGLU."""

from collections.abc import Iterable
from dataclasses import replace

from bitlean.models.bert import head_of
from bitlean.models.config import Config, unsupported
from bitlean.models.rope import context_of, read_rope
from bitlean.models.spec import BlockSpec, Dense, ModelSpec, Names, Vocabulary
from bitlean.models.sublayers import Attention, Mlp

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
# The last three are those of checkpoints that also see or hear.
PREFIXES = (
    "model",
    "transformer",
    "model.language_model",
    "language_model.model",
    "language_model",
)
BIASES = {"attention_bias": ("qkv", "out"), "mlp_bias": ("up", "down")}


def llama(config: Config, theta: float = 10_000, turned_share: float | None = None) -> ModelSpec:
    """Other families start from it. The two further arguments are those of `read_rope`."""
    # Such code often makes attention bidirectional, and no setting says so.
    if "AutoModel" in config.get("auto_map", {}):
        raise unsupported("auto_map", config.get("auto_map"))
    hidden, heads = config.size("hidden_size", 4096), config.size("num_attention_heads", 32)
    attention = Attention(
        heads,
        config.size("num_key_value_heads", heads),
        size := config.head_size(hidden, heads),
        is_causal=config.get("is_causal", True),
        rope=read_rope(config, size, theta, turned_share=turned_share),
    )
    inner, activation = (
        config.size("intermediate_size", 11008),
        config.activation("hidden_act", "silu"),
    )
    sublayers = attention, Mlp(inner, activation, is_gated=True)
    block = BlockSpec(BLOCK, sublayers, {"scores": "self_attn.attention_dropout"})
    head = head_of(
        config,
        sequence=(Dense("score", config.labels, has_bias=False),),
        token=(
            Dense("score", config.labels, has_bias=config.get("token_classification_bias", True)),
        ),
        lm=(Vocabulary("lm_head", config.get("tie_word_embeddings", False), has_bias=False),),
    )
    return ModelSpec(
        prefixes=PREFIXES,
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


def with_windows(spec: ModelSpec, window: int, sliding: Iterable[bool]) -> ModelSpec:
    """In the blocks that slide. A causal window, as configs give it, counts the query's token."""
    if window >= spec.positions:
        return spec
    distance = window - 1 if spec.is_causal else window
    blocks = (
        block.with_attention(window=distance) if slides else block
        for block, slides in zip(spec.blocks, sliding, strict=True)
    )
    return replace(spec, blocks=tuple(blocks))


def with_names(spec: ModelSpec, names: Names) -> ModelSpec:
    """These are added to each block's, or replace them."""
    blocks = (replace(block, names={**block.names, **names}) for block in spec.blocks)
    return replace(spec, blocks=tuple(blocks))


def with_one_window(spec: ModelSpec, config: Config) -> ModelSpec:
    """In all blocks, if the config has a sliding_window."""
    window = config.size("sliding_window", spec.positions)
    return with_windows(spec, window, config.sliding_layers([True] * len(spec.blocks)))


def expert_names(
    parent: str, gate: str = "gate_proj", up: str = "up_proj", down: str = "down_proj"
) -> Names:
    """checkpoints/experts.py stacks a checkpoint's experts under these."""
    pieces = {"experts_gate": gate, "experts_up": up, "experts_down": down}
    return {name: f"layers.{{}}.{parent}.{piece}" for name, piece in pieces.items()}
