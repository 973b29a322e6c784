"""The keys that describe a model in a GGUF file."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from bitlean.checkpoints.gguf.architectures import (
    DELTA_NET,
    SIGMOID_GATING,
    SIZES,
    architecture_of,
    config_of,
)
from bitlean.checkpoints.gguf.header import LONG_ROPE, ROPE_DIVISORS, Header, divisors_of
from bitlean.checkpoints.gguf.pieces import pieces_of
from bitlean.formats.floats import Array
from bitlean.models import spec_of
from bitlean.models.config import Config
from bitlean.models.layout import entries_of
from bitlean.models.rope import Rope, rope_settings
from bitlean.models.spec import ModelSpec
from bitlean.models.sublayers import Attention, DeltaNet, Experts, Mlp, ShortConvolution

Keys = dict[str, Any]

_AXES_OF_ROPE = [11, 11, 10, 0]  # Qwen3.5's, which llama.cpp asks for
_IN_WORDS = {
    "rope": "RoPE scaling",
    "window": "sliding windows",
    "divisor": "scale of attention",
    "normalizes": "norm_topk_prob",
    "scale": "routed_scaling_factor",
    "clamp": "swiglu_limit",
}


class Described(NamedTuple):
    keys: Keys
    ropes: dict[str, Array]  # the tensors that belong to them


def describe(values: dict[str, Any], spec: ModelSpec) -> Described:
    """The counterpart of `config_of`. It refuses a model that would come back as another."""
    experts = next((s for b in spec.blocks for s in b.sublayers if isinstance(s, Experts)), None)
    architecture = architecture_of(values["model_type"], bool(experts))
    if not spec.attentions:
        raise _lost("lack of attention")
    own = _sizes(spec, experts) | _recurrence(spec)
    rope, ropes = _rope(Config(values), spec, architecture)
    own |= rope | _particulars(Config(values), spec, architecture)
    keys = {"general.architecture": architecture}
    keys |= {f"{architecture}.{key}": value for key, value in own.items()}
    names = [piece.name for pieces in pieces_of(spec, architecture) for piece in pieces]
    _check_is_same(spec, spec_of(config_of(Header(keys, names, ropes), spec.vocabulary)))
    return Described(keys, ropes)


def _one_or_each(values: list[int]) -> int | list[int]:
    return values[0] if len(set(values)) == 1 else values


def _sizes(spec: ModelSpec, experts: Experts | None) -> Keys:
    attention = spec.attentions[-1]  # which has no window, where heads differ in size
    own: Keys = dict(
        zip(SIZES, (spec.positions, spec.hidden, attention.heads, spec.epsilon), strict=True)
    )
    feed_forwards = [block.sublayers[1] for block in spec.blocks]
    mlps = [s.shared if isinstance(s, Experts) else s for s in feed_forwards]
    inner = [mlp.inner for mlp in mlps if isinstance(mlp, Mlp)]
    own["block_count"] = len(spec.blocks)
    own["feed_forward_length"] = _one_or_each(inner) if inner or not experts else experts.inner
    own["attention.head_count_kv"] = _one_or_each([a.kv_heads for a in spec.attentions])
    if attention.head_size * attention.heads != spec.hidden:
        own |= dict.fromkeys(
            ("attention.key_length", "attention.value_length"), attention.head_size
        )
    if experts:
        own |= {"expert_count": experts.count, "expert_used_count": experts.chosen}
        own["expert_feed_forward_length"] = experts.inner
        if experts.is_sigmoid:
            own["expert_gating_func"] = SIGMOID_GATING
            own["leading_dense_block_count"] = sum(isinstance(s, Mlp) for s in feed_forwards)
    return own


def _recurrence(spec: ModelSpec) -> Keys:
    mixers = [block.sublayers[0] for block in spec.blocks]
    other = next((mixer for mixer in mixers if not isinstance(mixer, Attention)), None)
    if isinstance(other, ShortConvolution):
        heads = [mixer.kv_heads if isinstance(mixer, Attention) else 0 for mixer in mixers]
        return {"attention.head_count_kv": heads, "shortconv.l_cache": other.taps}
    if not isinstance(other, DeltaNet):
        return {}
    if other.key_size != other.value_size:
        raise _lost("linear_value_head_dim")
    sizes = other.taps, other.key_size, other.key_heads, other.value_heads
    return dict(zip(DELTA_NET, sizes, strict=True)) | {
        "ssm.inner_size": other.qkv_sizes[2],
        "full_attention_interval": mixers.index(spec.attentions[0]) + 1,
        "attention.recurrent_layers": [mixer == other for mixer in mixers],
        "rope.dimension_sections": _AXES_OF_ROPE,
    }


def _rope(config: Config, spec: ModelSpec, architecture: str) -> tuple[Keys, dict[str, Array]]:
    attention = next((a for a in reversed(spec.attentions) if a.rope), None)
    if not (attention and attention.rope):
        raise _lost("lack of RoPE")
    # That of the model's family, where the config leaves it out.
    usual = {"gemma3": 1e6, "smollm3": 2e6, "lfm2": 1e6, "lfm2moe": 1e6, "gpt-oss": 15e4}
    layer_type = "full_attention" if architecture.startswith("gemma") else None
    rope = rope_settings(config, usual.get(architecture, 1e4), layer_type)
    own: Keys = {"rope.freq_base": rope.number("rope_theta")}
    kind, length = rope.get("rope_type"), rope.get("original_max_position_embeddings")
    if attention.turned < attention.head_size:
        own["rope.dimension_count"] = attention.turned
    if attention.rope.limit:
        own["rope.scaling.original_context_length"] = attention.rope.limit
        own["rope.scaling.attn_factor"] = attention.rope.gain
        return own, {name: np.array(rope.get(key), np.float32) for key, name in LONG_ROPE.items()}
    if kind in ("linear", "yarn"):
        own |= {"rope.scaling.type": kind, "rope.scaling.factor": rope.number("factor")}
    if kind == "yarn":
        own["rope.scaling.original_context_length"] = length
        if rope.get("truncate") is not None:
            own["rope.scaling.yarn_truncate"] = bool(rope.get("truncate"))
        if rope.get("mscale_all_dim") and architecture == "mistral3":
            own["rope.scaling.yarn_log_multiplier"] = rope.number("mscale_all_dim")
    if kind == "llama3" and architecture != "llama":
        raise NotImplementedError(f"GGUF has no place for llama3 scaling in {architecture}")
    if kind == "llama3" or architecture == "gemma4":
        return own, {ROPE_DIVISORS: divisors_of(rope.values, attention.head_size)}
    return own, {}


def _particulars(config: Config, spec: ModelSpec, architecture: str) -> Keys:
    own: Keys = {}
    first, last, experts = spec.attentions[0], spec.attentions[-1], spec.blocks[-1].sublayers[1]
    window = next((a.window + 1 for a in spec.attentions if a.window is not None), None)
    if isinstance(experts, Experts) and experts.shared and architecture != "gemma4":
        own["expert_shared_feed_forward_length"] = experts.shared.inner
        own["feed_forward_length"] = experts.inner
    if architecture.startswith("gemma"):
        local = rope_settings(config, 1e4, "sliding_attention", "rope_local_base_freq", False)
        own["rope.freq_base_swa"] = local.number("rope_theta")
        own["attention.sliding_window"] = window or config.get("sliding_window", 4096)
    if architecture in ("phi3", "gpt-oss"):
        own["attention.sliding_window"] = window or (
            0 if architecture == "phi3" else spec.positions
        )
    if architecture.startswith("granite"):
        own |= {"attention.scale": 1 / first.score_divisor, "residual_scale": first.output_scale}
        own |= {"embedding_scale": spec.embedding_scale, "logit_scale": spec.logit_divisor}
    if first.growth:
        own["attention.temperature_scale"] = first.growth.rate
        own["rope.scaling.original_context_length"] = first.growth.length
    if architecture == "gemma4":
        own["attention.sliding_window_pattern"] = [a.window is not None for a in spec.attentions]
        own["attention.shared_kv_layers"] = sum(a.source is not None for a in spec.attentions)
        own["embedding_length_per_layer_input"] = spec.layer_input_size
        own["final_logit_softcapping"] = spec.logit_cap or 0.0
        for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
            own |= {key: last.head_size, f"{key}_swa": first.head_size}
    return own


def _lost(what: str) -> NotImplementedError:
    return NotImplementedError(f"GGUF cannot describe this model's {what}: keep its folder")


def _check_is_same(spec: ModelSpec, stored: ModelSpec) -> None:
    """Whatever the keys cannot say would make another model of it, in silence."""
    for block, stored_block in zip(spec.blocks, stored.blocks, strict=True):
        for ours, theirs in zip(block.sublayers, stored_block.sublayers, strict=True):
            if type(ours) is not type(theirs):
                raise _lost("order of layers")
            for name in (field.name for field in dataclasses.fields(ours)):
                read = "score_divisor" if name == "divisor" else name
                if not _agree(getattr(ours, read), getattr(theirs, read)):
                    raise _lost(_IN_WORDS.get(name, name))
    if lost := {e.name for e in entries_of(spec)} ^ {e.name for e in entries_of(stored)}:
        raise _lost("biases" if min(lost).endswith("bias") else min(lost))


def _agree(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, Rope) and isinstance(theirs, Rope):
        first, second = (np.hstack(rope) for rope in (ours, theirs))
        return first.shape == second.shape and np.allclose(first, second, 1e-3, 0)
    return math.isclose(ours, theirs) if isinstance(ours, float) else bool(ours == theirs)
