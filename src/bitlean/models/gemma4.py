"""Gemma 4: Gemma 3 with wider heads where there is no window. The smaller models share keys and
values among blocks and have an input for each block, and a larger one has experts."""

from dataclasses import replace
from typing import Any

from bitlean.models import gemma3, llama
from bitlean.models.config import Config, unsupported
from bitlean.models.rope import read_rope
from bitlean.models.spec import BlockSpec, ModelSpec, Names
from bitlean.models.sublayers import Attention, Experts, LayerInput, Mlp, Sublayer

BLOCK: Names = {
    **gemma3.BLOCK,
    "router": "layers.{}.router.proj",
    "router_gain": "layers.{}.router.scale",
    "expert_scales": "layers.{}.router.per_expert_scale",
    **llama.expert_names("experts"),
    "shared_output": "layers.{}.post_feedforward_layernorm_1",
    "experts_input": "layers.{}.pre_feedforward_layernorm_2",
    "experts_output": "layers.{}.post_feedforward_layernorm_2",
    "layer_gate": "layers.{}.per_layer_input_gate",
    "layer_out": "layers.{}.per_layer_projection",
    "layer_output": "layers.{}.post_per_layer_input_norm",
    "block_scale": "layers.{}.layer_scalar",
}
LAYER_INPUTS: Names = {
    "layer_words": "embed_tokens_per_layer",
    "layer_projection": "per_layer_model_projection",
    "layer_norm": "per_layer_projection_norm",
}
DEFAULTS = gemma3.DEFAULTS | {"vocab_size": 262144, "num_hidden_layers": 30}
ROPES = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
}


def gemma4(config: Config) -> ModelSpec:
    config.require("use_bidirectional_attention", None, "vision")
    ropes = {"rope_parameters": config.get("rope_parameters", ROPES), "rope_scaling": None}
    config = Config(DEFAULTS | config.values | ropes | {"mlp_bias": False})
    spec = llama.llama(config)
    sliding = config.sliding_layers([(index + 1) % 6 > 0 for index in range(len(spec.blocks))])
    sliding[-1] = False  # as transformers has it
    own = len(sliding) - config.size("num_kv_shared_layers", 0, len(sliding) - 1, least=0)
    last_of_kind = {slides: index for index, slides in enumerate(sliding[:own])}
    if len(last_of_kind) < len(set(sliding)):
        raise ValueError("num_kv_shared_layers leaves a kind of layer without keys of its own")
    blocks: list[BlockSpec] = []
    for index, slides in enumerate(sliding):
        attention = _attention(config, spec.blocks[0].attention, index, slides)
        if index >= own:
            attention = replace(blocks[last_of_kind[slides]].attention, source=last_of_kind[slides])
        names = {**BLOCK, "qkv": BLOCK["qkv"][: len(attention.qkv_sizes)]}
        sublayers = attention, *_feed_forward(config, is_shared=index >= own)
        blocks.append(BlockSpec(names, sublayers, spec.blocks[0].dropouts))
    has_cap = config.get("final_logit_softcapping") is not None
    spec = replace(
        spec,
        blocks=tuple(blocks),
        embedding_scale=gemma3.embedding_scale(config, spec.hidden),
        logit_cap=config.number("final_logit_softcapping") if has_cap else None,
    )
    if not spec.layer_input_size:
        return spec
    config.require("vocab_size_per_layer_input", spec.vocabulary, default=262144)
    return replace(spec, names={**spec.names, **LAYER_INPUTS})


def gemma4_unified(config: Config) -> ModelSpec:
    defaults = {"max_position_embeddings": 262144, "sliding_window": 1024}
    lacking = {"hidden_size_per_layer_input": 0, "enable_moe_block": False}
    return gemma4(Config(defaults | config.values | lacking))


def _attention(config: Config, usual: Attention, index: int, slides: bool) -> Attention:
    values_are_keys = bool(config.get("attention_k_eq_v")) and not slides
    changes: dict[str, Any] = {}
    if "per_layer_config" in config.values:
        by_layer = {int(key): value for key, value in config.get("per_layer_config", {}).items()}
        changes = by_layer.get(index, {})
    elif not slides:
        changes["head_dim"] = config.get("global_head_dim", 512)
        if values_are_keys:
            changes["num_key_value_heads"] = config.get("num_global_key_value_heads")
    if changes.keys() - {"head_dim", "num_key_value_heads"}:
        raise unsupported("per_layer_config", changes)
    size = Config(changes).size("head_dim", usual.head_size, 2**12)
    return replace(
        usual,
        kv_heads=Config(changes).size("num_key_value_heads", usual.kv_heads),
        head_size=size,
        window=config.size("sliding_window", 512) - 1 if slides else None,
        rope=read_rope(config, size, 1e4, "sliding_attention" if slides else "full_attention"),
        divisor=1.0,
        norms_values=True,
        values_are_keys=values_are_keys,
    )


def _feed_forward(config: Config, is_shared: bool) -> list[Sublayer]:
    inner = config.size("intermediate_size", 0)
    activation = config.activation("hidden_activation", "gelu_pytorch_tanh")
    mlp = Mlp(
        2 * inner if is_shared and config.get("use_double_wide_mlp") else inner, activation, True
    )
    sublayers: list[Sublayer] = [mlp]
    if config.get("enable_moe_block"):
        sizes = config.size("top_k_experts", 0), config.size("moe_intermediate_size", 0)
        sublayers = [Experts(config.experts("num_experts", 0), *sizes, activation, shared=mlp)]
    if size := config.size("hidden_size_per_layer_input", 256, 2**12, least=0):
        sublayers.append(LayerInput(size, activation))
    return sublayers
