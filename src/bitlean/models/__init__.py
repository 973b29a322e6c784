"""Model families. Each is a function from a transformers config to a ModelSpec."""

from collections.abc import Callable
from typing import Any

from bitlean.models import (
    bert,
    deberta,
    distilbert,
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    llama,
    mistral,
    model2vec,
    modernbert,
    mpnet,
    nomic_bert,
    phi3,
    qwen,
    qwen3_5,
    smollm3,
)
from bitlean.models.config import Config, task_of, unsupported
from bitlean.models.spec import ModelSpec

Families = dict[str, Callable[[Config], ModelSpec]]

_BIDIRECTIONAL: Families = {
    "bert": bert.bert,
    "roberta": bert.roberta,
    "xlm-roberta": bert.roberta,
    "camembert": bert.roberta,
    "distilbert": distilbert.distilbert,
    "mpnet": mpnet.mpnet,
    "modernbert": modernbert.modernbert,
    "deberta-v2": deberta.deberta,
    "nomic_bert": nomic_bert.nomic_bert,
    "model2vec": model2vec.model2vec,
}
# Many embedders and rerankers are made from these.
_EITHER_WAY: Families = {
    "llama": llama.llama,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "gemma3_text": gemma3.gemma3,
}
ENCODER_FAMILIES = _BIDIRECTIONAL | _EITHER_WAY
LANGUAGE_FAMILIES = _EITHER_WAY | {
    "granite": granite.granite,
    "granitemoe": granite.granite_moe,
    "granitemoehybrid": granite.granite_hybrid,
    "smollm3": smollm3.smollm3,
    "mistral": mistral.mistral,
    "ministral3": mistral.ministral3,
    "phi3": phi3.phi3,
    "lfm2": lfm2.lfm2,
    "lfm2_moe": lfm2.lfm2_moe,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_5_text": qwen3_5.qwen3_5,
    "qwen3_5_moe_text": qwen3_5.qwen3_5_moe,
    "gpt_oss": gpt_oss.gpt_oss,
    "gemma4_text": gemma4.gemma4,
    "gemma4_unified_text": gemma4.gemma4_unified,
}
FAMILIES = ENCODER_FAMILIES | LANGUAGE_FAMILIES
# Models that also see or hear: their text model's usual type, and whether its head is tied.
_MULTIMODAL = {
    "gemma3": ("gemma3_text", True),
    "gemma4": ("gemma4_text", True),
    "gemma4_unified": ("gemma4_unified_text", True),
    "mistral3": ("mistral", True),
    "qwen3_5": ("qwen3_5_text", False),
    "qwen3_5_moe": ("qwen3_5_moe_text", False),
}


def text_model_of(values: dict[str, Any]) -> dict[str, Any] | None:
    """The config of a multimodal model's language model, or None for any other model."""
    kind, text = values.get("model_type"), values.get("text_config")
    if not (isinstance(kind, str) and kind in _MULTIMODAL and isinstance(text, dict)):
        return None
    if task_of(Config(values).architecture) not in ("", "lm"):
        return None
    family, is_tied = _MULTIMODAL[kind]
    outer = ("dtype", "torch_dtype", "quantization_config", "bos_token_id", "eos_token_id")
    return (
        {"model_type": family}
        | text
        | {key: values[key] for key in outer if values.get(key) is not None}
        | {"architectures": ["ForCausalLM"]}
        | {
            "tie_word_embeddings": values.get("tie_word_embeddings", is_tied)
            or text.get("tie_word_embeddings")
        }
    )


def spec_of(values: dict[str, Any], families: Families = FAMILIES) -> ModelSpec:
    """From the values of a config.json."""
    kind = values.get("model_type")
    if not isinstance(kind, str) or kind not in families:
        raise NotImplementedError(
            f"the model type {kind!r} is not supported, only {', '.join(families)}: run it with "
            "transformers and bitlean.quantize"
        )
    config = Config(values)
    # Any class of transformers reads these two.
    if not kind.startswith("gemma4"):
        config.require("per_layer_config", {})
    spec = families[kind](config)
    if config.get("is_causal") and not spec.is_causal and not spec.is_rms:
        raise unsupported("is_causal", config.get("is_causal"))
    return spec
