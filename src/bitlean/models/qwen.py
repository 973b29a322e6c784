"""Qwen2 is Llama with biases on Q, K and V. Qwen3 has a norm on each query and key instead."""

from dataclasses import replace

from bitlean.models import llama
from bitlean.models.config import Config
from bitlean.models.spec import ModelSpec
from bitlean.models.sublayers import Experts

DEFAULTS = {"vocab_size": 151936, "intermediate_size": 22016, "max_position_embeddings": 32768}
MOE_DEFAULTS = DEFAULTS | {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
}
EXPERTS = {"router": "layers.{}.mlp.gate", **llama.expert_names("mlp.experts")}


def qwen2(config: Config) -> ModelSpec:
    return replace(_with_windows(Config(DEFAULTS | config.values)), biased=("qkv",))


def qwen3(config: Config) -> ModelSpec:
    spec = _with_windows(Config(DEFAULTS | {"head_dim": 128} | config.values | {"mlp_bias": False}))
    return llama.with_names(spec, llama.HEAD_NORMS)


def qwen3_moe(config: Config) -> ModelSpec:
    fixed = {"mlp_bias": False, "max_window_layers": 0, "layer_types": None}
    config = Config(MOE_DEFAULTS | config.values | fixed).with_aliases(
        num_local_experts="num_experts"
    )
    spec = llama.with_names(_with_windows(config), llama.HEAD_NORMS)
    experts = Experts(
        config.experts("num_experts", 128),
        config.size("num_experts_per_tok", 8),
        config.size("moe_intermediate_size", 768),
        spec.blocks[0].mlp.activation,
        normalizes=bool(config.get("norm_topk_prob")),
    )
    step, dense = config.size("decoder_sparse_step", 1), config.get("mlp_only_layers", ())
    blocks = (
        block
        if index in dense or (index + 1) % step
        else block.with_sublayer(1, experts, **EXPERTS)
        for index, block in enumerate(spec.blocks)
    )
    return replace(spec, blocks=tuple(blocks))


def _with_windows(config: Config) -> ModelSpec:
    spec = llama.llama(config)
    if not config.get("use_sliding_window") or config.values.get("sliding_window", 4096) is None:
        return spec
    first = config.size("max_window_layers", 28, least=0)
    sliding = config.sliding_layers([index >= first for index in range(len(spec.blocks))])
    return llama.with_windows(spec, config.size("sliding_window", 4096), sliding)
