"""Between a GGUF's keys and names, and transformers' config and names."""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitlean.models import spec_of
from bitlean.models.config import Config
from bitlean.models.layout import Entry, entries_of
from bitlean.models.rope import read_rope, rope_settings
from bitlean.models.spec import ModelSpec

_FAMILIES = {
    "llama": ("llama", "LlamaForCausalLM"),
    "qwen2": ("qwen2", "Qwen2ForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
    "gemma3": ("gemma3_text", "Gemma3ForCausalLM"),
}
_SIZES = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_NAMES = {
    "words": ("token_embd",),
    "final_norm": ("output_norm",),
    "lm_head": ("output",),
    "attention_input": ("attn_norm",),
    "qkv": ("attn_q", "attn_k", "attn_v"),
    "query_norm": ("attn_q_norm",),
    "key_norm": ("attn_k_norm",),
    "out": ("attn_output",),
    "attention_output": ("post_attention_norm",),
    "mlp_input": ("ffn_norm",),
    "up": ("ffn_gate", "ffn_up"),
    "down": ("ffn_down",),
    "mlp_output": ("post_ffw_norm",),
}
ROPE_DIVISORS = "rope_freqs.weight"


class Piece(NamedTuple):
    name: str  # in the file
    key: str  # in transformers
    entry: Entry
    shape: tuple[int, ...]
    order: Tensor | None  # for each of the file's rows, its number in transformers


def pieces_of(spec: ModelSpec, architecture: str) -> Iterator[Piece]:
    size = spec.blocks[0].head_size
    for entry in entries_of(spec):
        *block, module = entry.module.name.split(".")
        prefix = f"blk.{block[1]}." if block else ""
        keys = entry.module.sources[0]
        for name, key, shape in zip(
            _NAMES[module], keys, entry.piece_shapes(len(keys)), strict=True
        ):
            order = None
            if architecture == "llama" and name in ("attn_q", "attn_k"):  # RoPE turns neighbours
                order = torch.arange(shape[0]).view(-1, 2, size // 2).mT.flatten()
            key = key if module == "lm_head" else f"model.{key}"
            yield Piece(f"{prefix}{name}.{entry.kind}", f"{key}.{entry.kind}", entry, shape, order)


def config_of(
    keys: dict[str, Any], names: Collection[str], vocabulary: int, divisors: Tensor | None
) -> dict[str, Any]:
    """`names` are those of the file's tensors."""
    if (architecture := keys["general.architecture"]) not in _FAMILIES:
        raise NotImplementedError(
            f"the architecture {architecture!r} is not supported, only {', '.join(_FAMILIES)}: run "
            "it with llama.cpp"
        )
    own = Config({key.removeprefix(f"{architecture}."): value for key, value in keys.items()})
    family, kind = _FAMILIES[architecture]
    values = {name: keys[f"{architecture}.{key}"] for key, name in _SIZES.items()}
    heads, hidden = own.size("attention.head_count", 0), own.size("embedding_length", 0)
    size = own.size("attention.key_length", hidden // heads, 2**12)
    for key in ("attention.value_length", "rope.dimension_count"):
        own.require(key, size)
    for key in ("expert_count", "attn_logit_softcapping", "final_logit_softcapping"):
        own.require(key, 0)
    own.require("attention.causal", True)
    own.require("rope.scaling.type", "none", "linear", "yarn")
    values |= {
        "model_type": family,
        "architectures": [kind],
        "vocab_size": vocabulary,
        "head_dim": size,
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "tie_word_embeddings": "output.weight" not in names,
    }
    rope = {"rope_type": "default", "rope_theta": own.number("rope.freq_base", 1e4)}
    if own.get("rope.scaling.factor") and (scaling := own.get("rope.scaling.type")) != "none":
        rope |= {"rope_type": scaling or "linear", "factor": own.get("rope.scaling.factor")}
        if scaling == "yarn":
            length = own.get("rope.scaling.original_context_length", own.get("context_length"))
            rope["original_max_position_embeddings"] = length
    if divisors is not None:
        rope = _llama3_scaling(rope, size, divisors)
    if architecture == "llama":
        values["attention_bias"] = "blk.0.attn_q.bias" in names
        values["mlp_bias"] = "blk.0.ffn_up.bias" in names
    if architecture != "gemma3":
        return values | {"rope_parameters": rope}
    own.require("attention.sliding_window_pattern", 6)
    local = {"rope_type": "default", "rope_theta": own.number("rope.freq_base_swa", 1e4)}
    return values | {
        "rope_parameters": {"full_attention": rope, "sliding_attention": local},
        "sliding_window": keys["gemma3.attention.sliding_window"],
        "query_pre_attn_scalar": hidden // heads if values["num_hidden_layers"] == 62 else size,
    }


def _divisors(rope: dict[str, Any], size: int) -> Tensor:
    plain, scaled = (
        torch.tensor(read_rope(Config({"rope_parameters": given}), size, 1e4).frequencies)
        for given in ({"rope_theta": rope["rope_theta"]}, rope)
    )
    return plain / scaled


def _llama3_scaling(rope: dict[str, Any], size: int, divisors: Tensor) -> dict[str, Any]:
    """A file has only its results. Every Llama 3 has these settings, with some factor."""
    found = rope | {"rope_type": "llama3", "factor": round(float(divisors.max()), 3)}
    found |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    found["original_max_position_embeddings"] = 8192
    fits = rope["rope_type"] == "default" and divisors.shape == (size // 2,)
    if not (fits and _divisors(found, size).allclose(divisors.float(), 1e-3)):
        raise NotImplementedError(
            "of all ways to scale each RoPE frequency, only Llama 3's is read"
        )
    return found


def keys_of(values: dict[str, Any], spec: ModelSpec) -> tuple[dict[str, Any], Tensor | None]:
    """The counterpart of `config_of`, with any divisors of RoPE."""
    architecture = next(a for a, (kind, _) in _FAMILIES.items() if kind == values["model_type"])
    block, config, is_gemma = spec.blocks[0], Config(values), architecture == "gemma3"
    rope = rope_settings(config, *((1e6, "full_attention") if is_gemma else (1e4,)))
    sizes = spec.positions, spec.hidden, len(spec.blocks), block.inner, block.heads, spec.epsilon
    own: dict[str, Any] = dict(zip(_SIZES, sizes, strict=True))
    own |= {"attention.head_count_kv": block.kv_heads, "rope.freq_base": rope.number("rope_theta")}
    if block.head_size * block.heads != spec.hidden:
        own |= dict.fromkeys(("attention.key_length", "attention.value_length"), block.head_size)
    if (scaling := rope.get("rope_type")) in ("linear", "yarn"):
        own |= {"rope.scaling.type": scaling, "rope.scaling.factor": rope.number("factor")}
    if scaling == "yarn":
        own["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if is_gemma:
        local = rope_settings(config, 1e4, "sliding_attention", "rope_local_base_freq", False)
        own["rope.freq_base_swa"] = local.number("rope_theta")
        own["attention.sliding_window"] = config.get("sliding_window", 4096)
    keys = {"general.architecture": architecture}
    keys |= {f"{architecture}.{key}": value for key, value in own.items()}
    divisors = _divisors(rope.values, block.head_size) if scaling == "llama3" else None
    if divisors is not None and architecture != "llama":
        raise NotImplementedError(f"GGUF has no place for llama3 scaling in {architecture}")
    names = [piece.name for piece in pieces_of(spec, architecture)]
    _check_is_same(spec, spec_of(config_of(keys, names, spec.vocabulary, divisors)))
    return keys, divisors


def _check_is_same(spec: ModelSpec, stored: ModelSpec) -> None:
    """Whatever the keys cannot say would make another model of it, in silence."""
    lost = ["biases"] * (spec.biased != stored.biased)
    for ours, theirs in zip(spec.blocks, stored.blocks, strict=True):
        assert ours.rope and theirs.rope
        ropes = (
            torch.tensor([*block.frequencies, block.gain]) for block in (ours.rope, theirs.rope)
        )
        lost += ["RoPE scaling"] * (not next(ropes).allclose(next(ropes), 1e-3, 0))
        lost += ["sliding windows"] * (ours.window != theirs.window)
        lost += ["activation"] * (ours.activation != theirs.activation)
        lost += ["scale of attention"] * (
            not math.isclose(ours.score_divisor, theirs.score_divisor)
        )
    if lost:
        raise NotImplementedError(f"GGUF cannot describe this model's {lost[0]}: keep its folder")
