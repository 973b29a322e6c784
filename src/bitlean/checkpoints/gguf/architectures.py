"""From a GGUF's keys to transformers' config, for each architecture."""

from collections.abc import Callable
from typing import Any

import numpy as np

from bitlean.checkpoints.gguf.header import LONG_ROPE, ROPE_DIVISORS, Header, divisors_of

Values = dict[str, Any]

SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
DELTA_NET = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
SIGMOID_GATING = 2


def config_of(header: Header, vocabulary: int) -> Values:
    if (name := header.architecture_name) not in _ARCHITECTURES:
        raise NotImplementedError(
            f"the architecture {name!r} is not supported, only {', '.join(_ARCHITECTURES)}: run it "
            "with llama.cpp"
        )
    values = {ours: header.needed(key) for key, ours in SIZES.items()}
    has_experts = header.get("expert_feed_forward_length") if name.endswith("moe") else None
    values |= {
        "num_hidden_layers": header.block_count,
        "intermediate_size": header.by_block("feed_forward_length", has_experts)[0],
        "vocab_size": vocabulary,
        "head_dim": header.key_length,
        "num_key_value_heads": max(_kv_heads(header)),
        "tie_word_embeddings": "output.weight" not in header.names,
        "rope_parameters": header.rope(),
    }
    family, kind, read = _ARCHITECTURES[name]
    values |= {"model_type": family, "architectures": [f"{kind}ForCausalLM"]}
    values |= read(header, values)
    if not name.startswith(("granite", "gemma")):
        header.require_scale(header.key_length**-0.5)
    header.refuse_the_rest()
    return values


def _kv_heads(header: Header) -> list[int]:
    return header.by_block("attention.head_count_kv", header.get("attention.head_count"))


def _biases(header: Header) -> Values:
    return {
        "attention_bias": "blk.0.attn_q.bias" in header.names,
        "mlp_bias": "blk.0.ffn_up.bias" in header.names,
    }


def _experts(header: Header, count_key: str) -> Values:
    return {
        count_key: header.needed("expert_count"),
        "num_experts_per_tok": header.needed("expert_used_count"),
    }


def _qwen(header: Header, values: Values) -> Values:
    return {}


def _llama(header: Header, values: Values) -> Values:
    """Of Llama 3's way to scale RoPE, a file has only the results. All have these settings."""
    if (divisors := header.ropes.pop(ROPE_DIVISORS, None)) is None:
        return _biases(header)
    rope, size = values["rope_parameters"], header.key_length
    found = rope | {"rope_type": "llama3", "factor": round(float(divisors.max()), 3)}
    found |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    found["original_max_position_embeddings"] = 8192
    fits = rope["rope_type"] == "default" and divisors.shape == (size // 2,)
    if not (fits and np.allclose(divisors_of(found, size), divisors, 1e-3)):
        raise NotImplementedError(
            "of all ways to scale each RoPE frequency, only Llama 3's is read"
        )
    return _biases(header) | {"rope_parameters": found}


def _local_rope(header: Header) -> Values:
    base = header.number("rope.freq_base_swa", header.get("rope.local.freq_base", 1e4))
    return {"rope_type": "default", "rope_theta": base}


def _gemma3(header: Header, values: Values) -> Values:
    # llama.cpp knows the 27B model by its layers.
    is_largest = header.block_count == 62
    scalar = (
        values["hidden_size"] // values["num_attention_heads"] if is_largest else header.key_length
    )
    header.require_scale(scalar**-0.5)
    ropes = {"full_attention": values["rope_parameters"], "sliding_attention": _local_rope(header)}
    return {
        "rope_parameters": ropes,
        "sliding_window": header.get("attention.sliding_window") or header.get("context_length"),
        "layer_types": header.sliding_blocks(6),
        "query_pre_attn_scalar": scalar,
    }


def _gemma4(header: Header, values: Values) -> Values:
    header.require_scale(1)
    kinds, divisors = header.sliding_blocks(6), header.ropes.pop(ROPE_DIVISORS)
    share = float(np.mean(divisors == 1))
    rope = values["rope_parameters"] | {"rope_type": "proportional", "partial_rotary_factor": share}
    if not np.array_equal(divisors_of(rope, header.key_length), divisors):
        raise NotImplementedError("its rope_freqs do more than turn frequencies off")
    heads, inner = (
        dict(zip(kinds, _kv_heads(header), strict=True)),
        header.by_block("feed_forward_length"),
    )
    found = {
        "rope_parameters": {"full_attention": rope, "sliding_attention": _local_rope(header)},
        "layer_types": kinds,
        "sliding_window": header.needed("attention.sliding_window"),
        "head_dim": header.needed("attention.key_length_swa"),
        "global_head_dim": header.key_length,
        "num_key_value_heads": heads["sliding_attention"],
        "num_global_key_value_heads": heads["full_attention"],
        "attention_k_eq_v": f"blk.{kinds.index('full_attention')}.attn_v.weight"
        not in header.names,
        "num_kv_shared_layers": header.get("attention.shared_kv_layers", 0),
        "use_double_wide_mlp": inner[-1] > inner[0],
        "hidden_size_per_layer_input": header.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": values["vocab_size"],
        "final_logit_softcapping": header.get("final_logit_softcapping") or None,
        "moe_intermediate_size": header.get("expert_feed_forward_length"),
        "num_experts": header.get("expert_count"),
        "top_k_experts": header.get("expert_used_count"),
    }
    return found | {"enable_moe_block": "blk.0.ffn_gate_inp.weight" in header.names}


def _granite(header: Header, values: Values) -> Values:
    header.pass_over("ssm.")  # which Granite 4 has even without Mamba
    header.require("rope.scaling.finetuned", True)  # here that stands for having RoPE
    found = {
        "attention_multiplier": header.get("attention.scale") or header.key_length**-0.5,
        "embedding_multiplier": header.get("embedding_scale") or 1.0,
        "residual_multiplier": header.get("residual_scale") or 1.0,
        "logits_scaling": header.get("logit_scale") or 1.0,
    }
    shared = header.get("expert_shared_feed_forward_length")
    if header.architecture_name == "granite":
        return found | _biases(header)
    found |= _experts(header, "num_local_experts")
    if not shared:
        return found
    return found | {
        "model_type": "granitemoehybrid",
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "shared_intermediate_size": shared,
        "layer_types": ["attention"] * header.block_count,
        "position_embedding_type": "rope",
        "mamba_n_heads": 1,  # so that transformers finds the unused sizes in order
    }


def _smollm3(header: Header, values: Values) -> Values:
    usual = [(index + 1) % 4 > 0 for index in range(header.block_count)]
    return {"no_rope_layers": [*map(int, header.get("attention.rope_pattern", usual))]}


def _mistral3(header: Header, values: Values) -> Values:
    length = header.get("rope.scaling.original_context_length", header.get("context_length"))
    rope = values["rope_parameters"] | {"original_max_position_embeddings": length}
    rope["llama_4_scaling_beta"] = header.get("attention.temperature_scale", 0.0)
    if multiplier := header.get("rope.scaling.yarn_log_multiplier"):
        rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return {"rope_parameters": rope}


def _turned_share(header: Header) -> Values:
    turned = header.size("rope.dimension_count", header.key_length)
    return {"partial_rotary_factor": turned / header.key_length}


def _phi3(header: Header, values: Values) -> Values:
    rope = values["rope_parameters"] | _turned_share(header)
    if LONG_ROPE["long_factor"] in header.ropes:
        rope |= {key: header.ropes.pop(name).tolist() for key, name in LONG_ROPE.items()}
        rope |= {
            "rope_type": "longrope",
            "attention_factor": header.get("rope.scaling.attn_factor", 1.0),
        }
    length = header.get("rope.scaling.original_context_length", header.get("context_length"))
    return {
        "rope_parameters": rope,
        "original_max_position_embeddings": length,
        "sliding_window": header.get("attention.sliding_window") or None,
    }


def _lfm2(header: Header, values: Values) -> Values:
    header.require("attention.sliding_window", 0)
    return {
        "norm_eps": values["rms_norm_eps"],
        "layer_types": ["full_attention" if heads else "conv" for heads in _kv_heads(header)],
        "conv_L_cache": header.needed("shortconv.l_cache"),
        "block_auto_adjust_ff_dim": False,
    }


def _lfm2_moe(header: Header, values: Values) -> Values:
    header.require("expert_gating_func", SIGMOID_GATING)
    return (
        _lfm2(header, values)
        | _experts(header, "num_experts")
        | {
            "moe_intermediate_size": header.needed("expert_feed_forward_length"),
            "num_dense_layers": header.get("leading_dense_block_count", 0),
        }
    )


def _qwen3_moe(header: Header, values: Values) -> Values:
    inner = header.needed("expert_feed_forward_length")
    return _experts(header, "num_experts") | {
        "moe_intermediate_size": inner,
        "norm_topk_prob": True,
    }


def _qwen35(header: Header, values: Values) -> Values:
    header.pass_over("rope.dimension_sections")  # whose axes are all the same for text
    period = header.size("full_attention_interval", 4)
    usual = [(index + 1) % period > 0 for index in range(header.block_count)]
    recurs = header.by_block("attention.recurrent_layers", usual)
    return {ours: header.needed(key) for key, ours in DELTA_NET.items()} | {
        "linear_value_head_dim": header.size("ssm.inner_size", 0)
        // header.size("ssm.time_step_rank", 0),
        "layer_types": ["linear_attention" if own else "full_attention" for own in recurs],
        "rope_parameters": values["rope_parameters"] | _turned_share(header),
    }


def _qwen35_moe(header: Header, values: Values) -> Values:
    return (
        _qwen35(header, values)
        | _experts(header, "num_experts")
        | {
            "moe_intermediate_size": header.needed("expert_feed_forward_length"),
            "shared_expert_intermediate_size": header.needed("expert_shared_feed_forward_length"),
        }
    )


def _gpt_oss(header: Header, values: Values) -> Values:
    rope = values["rope_parameters"]
    return _experts(header, "num_local_experts") | {
        "intermediate_size": header.needed("expert_feed_forward_length"),
        "sliding_window": header.needed("attention.sliding_window"),
        "layer_types": header.sliding_blocks(2),
        # Older files have no key for it.
        "rope_parameters": {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope,
    }


# Each one's type in transformers, the start of its class's name, and its own settings.
_ARCHITECTURES: dict[str, tuple[str, str, Callable[[Header, Values], Values]]] = {
    "llama": ("llama", "Llama", _llama),
    "qwen2": ("qwen2", "Qwen2", _qwen),
    "qwen3": ("qwen3", "Qwen3", _qwen),
    "qwen3moe": ("qwen3_moe", "Qwen3Moe", _qwen3_moe),
    "qwen35": ("qwen3_5_text", "Qwen3_5", _qwen35),
    "qwen35moe": ("qwen3_5_moe_text", "Qwen3_5Moe", _qwen35_moe),
    "gemma3": ("gemma3_text", "Gemma3", _gemma3),
    "gemma4": ("gemma4_text", "Gemma4", _gemma4),
    "granite": ("granite", "Granite", _granite),
    "granitemoe": ("granitemoe", "GraniteMoe", _granite),
    "smollm3": ("smollm3", "SmolLM3", _smollm3),
    "mistral3": ("ministral3", "Ministral3", _mistral3),
    "phi3": ("phi3", "Phi3", _phi3),
    "lfm2": ("lfm2", "Lfm2", _lfm2),
    "lfm2moe": ("lfm2_moe", "Lfm2Moe", _lfm2_moe),
    "gpt-oss": ("gpt_oss", "GptOss", _gpt_oss),
}
_WRITTEN_AS = {
    "mistral": "llama",
    "granitemoehybrid": "granitemoe",
    "gemma4_unified_text": "gemma4",
}


def architecture_of(model_type: str, has_experts: bool) -> str:
    """What a file of that type of model says."""
    name = ({family: name for name, (family, *_) in _ARCHITECTURES.items()} | _WRITTEN_AS)[
        model_type
    ]
    return "granite" if name == "granitemoe" and not has_experts else name
