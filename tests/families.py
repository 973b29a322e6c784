"""Each family that the engine runs, at a toy size, with every parameter random."""

import copy

import torch
import transformers

from tests.tiny_models import WORDS, save_tiny_model

SIZES = {
    "vocab_size": 4 + len(WORDS),
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 620,
    "pad_token_id": 1,
    "bos_token_id": 2,
    "eos_token_id": 3,
}
ENCODER = {"intermediate_size": 128}
DECODER = ENCODER | {"num_attention_heads": 4, "num_key_value_heads": 2}
WINDOWED = {"sliding_window": 10, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = DECODER | WINDOWED | {"head_dim": 32, "query_pre_attn_scalar": 20, "num_key_value_heads": 1}
DEBERTA_V3 = {
    "relative_attention": True,
    "share_att_key": True,
    "position_buckets": 24,
    "norm_rel_ebd": "layer_norm",
    "pos_att_type": "p2c|c2p",
    "position_biased_input": False,
}
FAMILIES = {
    "bert": ENCODER,
    "roberta": ENCODER,
    "distilbert": {"hidden_dim": 128},
    "mpnet": ENCODER,
    "modernbert": ENCODER | {"local_attention": 16, "cls_token_id": 2, "sep_token_id": 3},
    "deberta-v2": ENCODER | DEBERTA_V3,
    "nomic_bert": ENCODER,
    "llama": DECODER,
    "qwen2": DECODER | WINDOWED | {"use_sliding_window": True},
    "qwen3": DECODER | {"head_dim": 32},
    "gemma3_text": GEMMA,
}
DECODERS = ("llama", "qwen2", "qwen3", "gemma3_text")

# Language models alone, at sizes that fill no vector, strip or group.
AWKWARD = {
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
GRANITE = AWKWARD | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
GRANITE_4 = GRANITE | {
    "layer_types": ["attention"] * 2,
    "position_embedding_type": "rope",
    "shared_intermediate_size": 44,
    "mamba_n_heads": 2,
}
CHOICES = {"num_experts_per_tok": 2, "moe_intermediate_size": 36, "num_experts": 5}
LFM2 = AWKWARD | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
QWEN3_5 = AWKWARD | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 24,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 36,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GEMMA_4 = AWKWARD | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 10,
    "head_dim": 12,
    "global_head_dim": 24,
    "final_logit_softcapping": 3.0,
    "vocab_size_per_layer_input": 320,
}
GEMMA_4_LARGE = GEMMA_4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 155}
LONG_ROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.1, 1.5],
    "long_factor": [1.2, 2.0, 9.0],
}
# By a name whose first word is the model's type.
LANGUAGE_MODELS = {
    "granite": GRANITE,
    "granitemoehybrid dense": GRANITE_4 | {"num_local_experts": 0, "num_experts_per_tok": 0},
    "smollm3": AWKWARD | {"num_hidden_layers": 4},
    "mistral": AWKWARD | {"sliding_window": 10},
    "ministral3": AWKWARD
    | {
        "head_dim": 12,
        "rope_parameters": YARN
        | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5},
    },
    "phi3": AWKWARD | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 155},
    "qwen3_5_text": QWEN3_5,
    "lfm2": LFM2 | {"conv_bias": True, "block_multiple_of": 4},
    "qwen3_moe": AWKWARD | CHOICES | {"mlp_only_layers": [0]},
    "qwen3_5_moe_text": QWEN3_5 | CHOICES | {"shared_expert_intermediate_size": 44},
    "lfm2_moe": LFM2 | CHOICES | {"num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "granitemoe": GRANITE | {"num_local_experts": 5},
    "granitemoehybrid": GRANITE_4 | {"num_local_experts": 5},
    "gpt_oss": AWKWARD
    | {
        "head_dim": 12,
        "num_local_experts": 5,
        "sliding_window": 10,
        "swiglu_limit": 1.0,
        "rope_parameters": YARN | {"truncate": False},
    },
    "gemma4_text": GEMMA_4
    | {"hidden_size_per_layer_input": 20, "num_kv_shared_layers": 2, "use_double_wide_mlp": True},
    "gemma4_text experts": GEMMA_4_LARGE
    | CHOICES
    | {"hidden_size_per_layer_input": 0, "enable_moe_block": True, "top_k_experts": 2},
    "gemma4_unified_text": GEMMA_4_LARGE,
}
_GAINS_FROM_ZERO = ("gemma3_text", "qwen3_5_text", "qwen3_5_moe_text")


def random_model(family, head="", **settings):
    values = copy.deepcopy(SIZES | (FAMILIES | LANGUAGE_MODELS)[family] | settings)
    config = transformers.AutoConfig.for_model(family.split()[0], **values)
    torch.manual_seed(0)
    model = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
    for name, param in model.named_parameters():
        is_gain = param.ndim == 1 and name.endswith(("weight", "scale"))
        is_offset = family in _GAINS_FROM_ZERO and "linear_attn.norm" not in name
        param.data.normal_(float(is_gain and not is_offset), 0.12)
        if family.startswith("gemma4") and name.endswith("q_norm.weight"):
            param.data *= 0.25  # nothing else scales its scores
    for name, buffer in model.named_buffers():
        if name.endswith(("layer_scalar", "expert_bias")):
            buffer.normal_(0.8, 0.12)
    return model


def save_family(folder, family, head="", **settings):
    model = random_model(family, head, **settings).requires_grad_(False)
    save_tiny_model(folder, model=model)
    return model


def padded(*lengths):
    """Token ids and their mask."""
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return torch.randint(4, 12, mask.shape).masked_fill(~mask, 1), mask.long()
