"""Granite: Llama with four multipliers. Granite-MoE and Granite 4 have experts too."""

from dataclasses import replace

from bitlean.models import llama
from bitlean.models.config import Config, unsupported
from bitlean.models.spec import ModelSpec, Names
from bitlean.models.sublayers import Experts, Mlp

EXPERTS: Names = {
    "router": "layers.{}.block_sparse_moe.router",
    **llama.expert_names("block_sparse_moe.experts"),
}
SHARED: Names = {
    "up": "layers.{}.shared_mlp.input_linear",
    "down": "layers.{}.shared_mlp.output_linear",
}


def granite(config: Config) -> ModelSpec:
    return _multiplied(llama.llama(config), config)


def granite_moe(config: Config) -> ModelSpec:
    spec = llama.llama(Config(config.values | {"mlp_bias": False}))
    return _multiplied(_with_experts(spec, config, None), config)


def granite_hybrid(config: Config) -> ModelSpec:
    """Those of Granite 4 that have no Mamba layer."""
    kinds = config.get("layer_types", config.get("layers_block_type", ["mamba"]))
    if other := set(kinds) - {"attention", "full_attention"}:
        raise unsupported("layer_types", other.pop())
    spec = llama.with_names(llama.llama(Config(config.values | {"mlp_bias": False})), SHARED)
    shared = replace(spec.blocks[0].mlp, inner=config.size("shared_intermediate_size", 1024))
    block = spec.blocks[0].with_sublayer(1, shared)
    if config.get("position_embedding_type") != "rope":
        block = block.with_attention(rope=None)
    spec = replace(spec, blocks=(block,) * len(spec.blocks))
    if config.get("num_local_experts") != 0:
        spec = _with_experts(spec, config, shared)
    return _multiplied(spec, config)


def _with_experts(spec: ModelSpec, config: Config, shared: Mlp | None) -> ModelSpec:
    experts = Experts(
        config.experts("num_local_experts", 8),
        config.size("num_experts_per_tok", 2),
        config.size("intermediate_size", 11008),
        spec.blocks[0].mlp.activation,
        shared,
    )
    blocks = (spec.blocks[0].with_sublayer(1, experts, **EXPERTS),) * len(spec.blocks)
    return replace(spec, blocks=blocks, older_names={"router": f"{EXPERTS['router']}.layer"})


def _multiplied(spec: ModelSpec, config: Config) -> ModelSpec:
    block = spec.blocks[0].with_attention(divisor=1 / config.number("attention_multiplier", 1))
    scale = config.number("residual_multiplier", 1)
    sublayers = tuple(replace(sublayer, output_scale=scale) for sublayer in block.sublayers)
    return replace(
        spec,
        blocks=(replace(block, sublayers=sublayers),) * len(spec.blocks),
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_divisor=config.number("logits_scaling", 1),
    )
