"""gpt-oss: experts in every block, attention with sinks, and a window in every second block."""

from dataclasses import replace

from bitlean.models import llama
from bitlean.models.config import Config
from bitlean.models.spec import ModelSpec, Names
from bitlean.models.sublayers import Clamp, Experts

NAMES: Names = {
    "sinks": "layers.{}.self_attn.sinks",
    "router": "layers.{}.mlp.router",
    **llama.expert_names("mlp.experts"),
}
DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
}
YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


def gpt_oss(config: Config) -> ModelSpec:
    values = DEFAULTS | config.values | {"mlp_bias": False, "hidden_act": "silu"}
    values["rope_parameters"] = config.get("rope_parameters", YARN)
    config = Config(values).with_aliases(num_experts="num_local_experts")
    spec = llama.llama(config, theta=150_000)
    experts = Experts(
        config.experts("num_local_experts", 128),
        config.size("num_experts_per_tok", 4),
        spec.blocks[0].mlp.inner,
        "silu",
        clamp=Clamp(config.number("swiglu_limit", 7), config.number("swiglu_alpha", 1.702)),
    )
    block = spec.blocks[0].with_attention(has_sinks=True).with_sublayer(1, experts, **NAMES)
    biased = (*(spec.biased or ()), "router", "experts_gate", "experts_up", "experts_down")
    spec = replace(spec, blocks=(block,) * len(spec.blocks), biased=biased)
    sliding = config.sliding_layers([index % 2 == 0 for index in range(len(spec.blocks))])
    return llama.with_windows(spec, config.size("sliding_window", 128), sliding)
