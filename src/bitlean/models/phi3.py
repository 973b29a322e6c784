"""Phi-3 and Phi-4: Llama with joined layers, and RoPE that may turn only a part of each head."""

from dataclasses import replace

from bitlean.models import llama
from bitlean.models.config import Config
from bitlean.models.spec import ModelSpec, Names

JOINED: Names = {"qkv": "layers.{}.self_attn.qkv_proj", "up": "layers.{}.mlp.gate_up_proj"}
DROPOUTS = {"attention": "resid_attn_dropout", "mlp": "resid_mlp_dropout"}
DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


def phi3(config: Config) -> ModelSpec:
    values = DEFAULTS | config.values | {"layer_types": None}
    for key in ("rope_scaling", "rope_parameters"):  # LongRoPE has had two other names here
        rope = config.get(key, {})
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
            values[key] = rope | {"rope_type": "longrope"}
    spec = llama.with_names(llama.llama(config := Config(values), turned_share=1), JOINED)
    block = replace(spec.blocks[0], dropouts={**spec.blocks[0].dropouts, **DROPOUTS})
    spec = replace(spec, blocks=(block,) * len(spec.blocks), biased=())
    return llama.with_one_window(spec, config)
