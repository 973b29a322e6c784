"""Qwen3.5: Gated DeltaNet in three blocks of four, and gated attention in the fourth."""

from dataclasses import replace

from bitlean.models import llama, qwen
from bitlean.models.config import Config
from bitlean.models.spec import BlockSpec, ModelSpec, Names
from bitlean.models.sublayers import MOST_TAPS, DeltaNet, Experts

DELTA: Names = {
    "delta_input": llama.BLOCK["attention_input"],
    "delta_in": ("layers.{}.linear_attn.in_proj_qkv", "layers.{}.linear_attn.in_proj_z"),
    "delta_gates": ("layers.{}.linear_attn.in_proj_b", "layers.{}.linear_attn.in_proj_a"),
    "taps": "layers.{}.linear_attn.conv1d",
    "decay_logs": "layers.{}.linear_attn.A_log",
    "step_bias": "layers.{}.linear_attn.dt_bias",
    "delta_norm": "layers.{}.linear_attn.norm",
    "delta_out": "layers.{}.linear_attn.out_proj",
}
EXPERTS: Names = {
    **qwen.EXPERTS,
    "up": ("layers.{}.mlp.shared_expert.gate_proj", "layers.{}.mlp.shared_expert.up_proj"),
    "down": "layers.{}.mlp.shared_expert.down_proj",
    "shared_gate": "layers.{}.mlp.shared_expert_gate",
}
DEFAULTS = {
    "vocab_size": 248320,
    "intermediate_size": 12288,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 32768,
}
MOE_DEFAULTS = {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2}


def qwen3_5(config: Config) -> ModelSpec:
    config.require("hidden_act", "silu")  # which DeltaNet's convolution has too
    # For text, its RoPE of three axes is the plain one.
    spec = llama.llama(Config(DEFAULTS | config.values | {"mlp_bias": False}), turned_share=0.25)
    spec = llama.with_names(spec, llama.HEAD_NORMS)
    delta_net = DeltaNet(
        config.size("linear_num_key_heads", 16),
        config.size("linear_num_value_heads", 32),
        config.size("linear_key_head_dim", 128, 2**12),
        config.size("linear_value_head_dim", 128, 2**12),
        config.size("linear_conv_kernel_dim", 4, MOST_TAPS),
    )
    block = spec.blocks[0]
    blocks = {
        "full_attention": block.with_attention(has_gate=True),
        "linear_attention": BlockSpec({**DELTA, **block.names}, (delta_net, block.mlp)),
    }
    period, numbers = config.size("full_attention_interval", 4), range(1, len(spec.blocks) + 1)
    usual = ["linear_attention" if number % period else "full_attention" for number in numbers]
    kinds = config.layer_types(usual, blocks)
    return replace(spec, blocks=tuple(blocks[kind] for kind in kinds), norm_offset=1.0)


def qwen3_5_moe(config: Config) -> ModelSpec:
    shared = {"intermediate_size": config.size("shared_expert_intermediate_size", 512)}
    spec = qwen3_5(Config(MOE_DEFAULTS | config.values | shared))
    experts = Experts(
        config.experts("num_experts", 256),
        config.size("num_experts_per_tok", 8),
        config.size("moe_intermediate_size", 512),
        "silu",
        shared=spec.blocks[0].mlp,
    )
    blocks = (block.with_sublayer(1, experts, **EXPERTS) for block in spec.blocks)
    return replace(spec, blocks=tuple(blocks))
