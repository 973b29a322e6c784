"""Between a GGUF's keys and names, and transformers' config and names."""

import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from bitlean.formats.floats import Array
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
_FOLLOWED_KEYS = {
    *_SIZES,
    *("attention.head_count_kv", "attention.key_length", "attention.sliding_window"),
    *(
        "attention.sliding_window_pattern",
        "attention.scale",
        "rope.freq_base",
        "rope.freq_base_swa",
    ),
    *("rope.global.freq_base", "rope.local.freq_base", "rope.scale_linear", "rope.scaling.type"),
    *("rope.scaling.factor", "rope.scaling.original_context_length"),
    *("rope.scaling.yarn_beta_fast", "rope.scaling.yarn_beta_slow"),
}
# These change no logit of a text. Ollama keeps a model's part for images in the same file.
_HARMLESS_KEYS = ("vocab_size", "rope.scaling.finetuned", "pooling_type", "vision.", "mm.")


class Piece(NamedTuple):
    """One tensor of the file."""

    name: str  # in the file
    key: str  # in transformers
    entry: Entry
    shape: tuple[int, ...]
    interleaved_head: int  # the size of a head whose rows are in another order, or 0

    def order(self) -> Array | None:
        """For each of the file's rows, its number in transformers: here RoPE turns neighbours."""
        if not self.interleaved_head:
            return None
        halves = np.arange(self.shape[0]).reshape(-1, 2, self.interleaved_head // 2)
        return halves.swapaxes(1, 2).ravel()


def pieces_of(spec: ModelSpec, architecture: str) -> Iterator[Piece]:
    size = spec.blocks[0].head_size
    for entry in entries_of(spec):
        *block, module = entry.module.name.split(".")
        prefix = f"blk.{block[1]}." if block else ""
        keys = entry.module.sources[0]
        for name, key, shape in zip(
            _NAMES[module], keys, entry.piece_shapes(len(keys)), strict=True
        ):
            head = size if architecture == "llama" and name in ("attn_q", "attn_k") else 0
            key = key if module == "lm_head" else f"model.{key}"
            yield Piece(f"{prefix}{name}.{entry.kind}", f"{key}.{entry.kind}", entry, shape, head)


def config_of(
    keys: dict[str, Any], names: Collection[str], vocabulary: int, divisors: Array | None
) -> dict[str, Any]:
    """`names` are those of the file's tensors."""
    if (architecture := keys["general.architecture"]) not in _FAMILIES:
        raise NotImplementedError(
            f"the architecture {architecture!r} is not supported, only {', '.join(_FAMILIES)}: run "
            "it with llama.cpp"
        )
    prefix = f"{architecture}."
    own = Config({k.removeprefix(prefix): v for k, v in keys.items() if k.startswith(prefix)})
    family, kind = _FAMILIES[architecture]
    values = {name: keys[f"{architecture}.{key}"] for key, name in _SIZES.items()}
    heads, hidden = own.size("attention.head_count", 0), own.size("embedding_length", 0)
    size = own.size("attention.key_length", hidden // heads, 2**12)
    _refuse_other_keys(own, prefix, size)
    values |= {
        "model_type": family,
        "architectures": [kind],
        "vocab_size": vocabulary,
        "head_dim": size,
        "num_key_value_heads": own.get("attention.head_count_kv", heads),
        "tie_word_embeddings": "output.weight" not in names,
    }
    rope = _rope(own)
    if divisors is not None:
        rope = _llama3_scaling(rope, size, divisors)
    if architecture == "gemma3":
        return values | _gemma3(own, rope, size)
    own.require("attention.scale", 0, *_near(own.get("attention.scale"), size**-0.5))
    if architecture == "llama":
        values["attention_bias"] = "blk.0.attn_q.bias" in names
        values["mlp_bias"] = "blk.0.ffn_up.bias" in names
    return values | {"rope_parameters": rope}


def _near(value: Any, usual: float) -> list[Any]:
    """The value, if it is the usual one as a file rounds it."""
    return [value] if isinstance(value, float) and math.isclose(value, usual, rel_tol=1e-6) else []


def _refuse_other_keys(own: Config, prefix: str, head_size: int) -> None:
    """A key that is neither followed nor known to be harmless must be off, or have its default."""
    defaults: dict[str, Any] = {"attention.causal": True, "rope.scaling.attn_factor": 1}
    defaults |= {"rope.scaling.yarn_attn_factor": 1, "rope.section_order": "tyxz"}
    for key in ("attention.value_length", "rope.dimension_count"):
        defaults |= {key: head_size, f"{key}_swa": head_size}
    defaults["attention.key_length_swa"] = head_size
    for key, value in own.values.items():
        is_known = key in _FOLLOWED_KEYS or key.startswith(_HARMLESS_KEYS)
        if not is_known and value != defaults.get(key, 0):
            raise NotImplementedError(
                f"bitlean does not follow its {prefix}{key}={value!r:.60}: run it with llama.cpp"
            )


def _rope(own: Config) -> dict[str, Any]:
    base = own.number("rope.freq_base", own.get("rope.global.freq_base", 1e4))  # that is Ollama's
    own.require("rope.scaling.type", "linear", "none", "yarn")
    kind = own.get("rope.scaling.type", "linear")
    factor = own.get("rope.scaling.factor", own.get("rope.scale_linear"))
    if not factor or kind == "none":
        return {"rope_type": "default", "rope_theta": base}
    rope = {"rope_type": kind, "rope_theta": base, "factor": factor}
    if kind == "yarn":
        length = own.get("rope.scaling.original_context_length", own.get("context_length"))
        rope["original_max_position_embeddings"] = length
        rope |= {name: own.get(f"rope.scaling.yarn_{name}") for name in ("beta_fast", "beta_slow")}
    return rope


def _gemma3(own: Config, rope: dict[str, Any], head_size: int) -> dict[str, Any]:
    layers, pattern = own.size("block_count", 0), own.get("attention.sliding_window_pattern", 6)
    window = own.get("attention.sliding_window", 0)
    if not isinstance(pattern, list):  # then it is the period of the layers without a window
        pattern = [not pattern or (index + 1) % pattern > 0 for index in range(min(layers, 2**10))]
    base = own.number("rope.freq_base_swa", own.get("rope.local.freq_base", 1e4))
    # llama.cpp knows the 27B model by its layers.
    scalar = own.size("embedding_length", 0) // own.size("attention.head_count", 0)
    scalar = scalar if layers == 62 else head_size
    own.require("attention.scale", 0, *_near(own.get("attention.scale"), scalar**-0.5))
    return {
        "rope_parameters": {
            "full_attention": rope,
            "sliding_attention": {"rope_type": "default", "rope_theta": base},
        },
        "sliding_window": window or own.get("context_length"),
        "layer_types": [
            "sliding_attention" if slides and window else "full_attention" for slides in pattern
        ],
        "query_pre_attn_scalar": scalar,
    }


def _divisors(rope: dict[str, Any], size: int) -> Array:
    plain, scaled = (
        np.array(read_rope(Config({"rope_parameters": given}), size, 1e4).frequencies)
        for given in ({"rope_theta": rope["rope_theta"]}, rope)
    )
    return np.asarray(plain / scaled, np.float32)


def _llama3_scaling(rope: dict[str, Any], size: int, divisors: Array) -> dict[str, Any]:
    """A file has only its results. Every Llama 3 has these settings, with some factor."""
    found = rope | {"rope_type": "llama3", "factor": round(float(divisors.max()), 3)}
    found |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    found["original_max_position_embeddings"] = 8192
    fits = rope["rope_type"] == "default" and divisors.shape == (size // 2,)
    if not (fits and np.allclose(_divisors(found, size), divisors, 1e-3)):
        raise NotImplementedError(
            "of all ways to scale each RoPE frequency, only Llama 3's is read"
        )
    return found


def keys_of(values: dict[str, Any], spec: ModelSpec) -> tuple[dict[str, Any], Array | None]:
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
    agreements = [("biases", spec.biased == stored.biased)]
    for ours, theirs in zip(spec.blocks, stored.blocks, strict=True):
        assert ours.rope and theirs.rope
        our_rope, their_rope = ([*rope.frequencies, rope.gain] for rope in (ours.rope, theirs.rope))
        agreements += [
            ("RoPE scaling", np.allclose(our_rope, their_rope, 1e-3, 0)),
            ("sliding windows", ours.window == theirs.window),
            ("activation", ours.activation == theirs.activation),
            ("scale of attention", math.isclose(ours.score_divisor, theirs.score_divisor)),
        ]
    if lost := next((name for name, agrees in agreements if not agrees), None):
        raise NotImplementedError(f"GGUF cannot describe this model's {lost}: keep its folder")
