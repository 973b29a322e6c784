"""LFM2: most blocks have a short convolution in place of attention. LFM2-MoE has experts."""

from dataclasses import replace

from bitlean.models import llama
from bitlean.models.config import Config
from bitlean.models.spec import BlockSpec, ModelSpec, Names
from bitlean.models.sublayers import MOST_TAPS, Experts, ShortConvolution

BLOCK: Names = {
    "attention_input": "layers.{}.operator_norm",
    "qkv": llama.BLOCK["qkv"],
    "query_norm": "layers.{}.self_attn.q_layernorm",
    "key_norm": "layers.{}.self_attn.k_layernorm",
    "out": "layers.{}.self_attn.out_proj",
    "convolution_input": "layers.{}.operator_norm",
    "convolution_in": "layers.{}.conv.in_proj",
    "taps": "layers.{}.conv.conv",
    "convolution_out": "layers.{}.conv.out_proj",
    "mlp_input": "layers.{}.ffn_norm",
    "up": ("layers.{}.feed_forward.w1", "layers.{}.feed_forward.w3"),
    "down": "layers.{}.feed_forward.w2",
}
EXPERTS: Names = {
    "router": "layers.{}.feed_forward.gate",
    **llama.expert_names("feed_forward.experts", "w1", "w3", "w2"),
}
CHOICE_BIAS: Names = {"choice_bias": "layers.{}.feed_forward.expert_bias"}
DEFAULTS = {"vocab_size": 65536, "num_key_value_heads": 8, "max_position_embeddings": 128000}


def lfm2(config: Config) -> ModelSpec:
    inner = config.size("block_ff_dim", config.get("intermediate_size", 12288))
    if config.get("block_auto_adjust_ff_dim", True):
        inner = 2 * inner // 3
        if config.values.get("block_ffn_dim_multiplier", 1) is not None:
            inner = int(config.number("block_ffn_dim_multiplier", 1) * inner)
            inner += -inner % config.size("block_multiple_of", 256)
    return _dense(Config({"hidden_size": 2560} | config.values | {"intermediate_size": inner}))


def lfm2_moe(config: Config) -> ModelSpec:
    spec = _dense(Config({"hidden_size": 2048, "intermediate_size": 7168} | config.values))
    experts = Experts(
        config.experts("num_experts", 32),
        config.size("num_experts_per_tok", 4),
        config.size("moe_intermediate_size", 1792),
        "silu",
        is_sigmoid=True,
        normalizes=bool(config.get("norm_topk_prob", True)),
        scale=config.number("routed_scaling_factor", 1),
    )
    names = {**EXPERTS, **CHOICE_BIAS} if config.get("use_expert_bias", True) else EXPERTS
    dense = config.size("num_dense_layers", 2, least=0)
    sparse = (block.with_sublayer(1, experts, **names) for block in spec.blocks[dense:])
    return replace(spec, blocks=(*spec.blocks[:dense], *sparse))


def _dense(config: Config) -> ModelSpec:
    own = {
        "rms_norm_eps": config.epsilon("norm_eps", 1e-5),
        "tie_word_embeddings": config.get("tie_embedding", config.get("tie_word_embeddings", True)),
        "hidden_act": "silu",
    }
    spec = llama.llama(Config(DEFAULTS | config.values | own), theta=1e6)
    attending = BlockSpec(BLOCK, spec.blocks[0].sublayers)
    convolution = ShortConvolution(spec.hidden, config.size("conv_L_cache", 3, MOST_TAPS))
    blocks = {"full_attention": attending, "conv": attending.with_sublayer(0, convolution)}
    every = range(len(spec.blocks))
    usual = [
        "full_attention" if i in config.get("full_attn_idxs", every) else "conv" for i in every
    ]
    return replace(
        spec,
        names={**spec.names, "final_norm": "embedding_norm"},
        blocks=tuple(blocks[kind] for kind in config.layer_types(usual, blocks)),
        biased=("convolution_in", "taps", "convolution_out") if config.get("conv_bias") else (),
    )
