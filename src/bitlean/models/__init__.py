"""Model families. Each is a function from a transformers config to a ModelSpec."""

from collections.abc import Callable
from typing import Any

from bitlean.models import (
    bert,
    deberta,
    distilbert,
    gemma3,
    llama,
    modernbert,
    mpnet,
    nomic_bert,
    qwen,
)
from bitlean.models.config import Config, unsupported
from bitlean.models.spec import ModelSpec

FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "bert": bert.bert,
    "roberta": bert.roberta,
    "xlm-roberta": bert.roberta,
    "camembert": bert.roberta,
    "distilbert": distilbert.distilbert,
    "mpnet": mpnet.mpnet,
    "modernbert": modernbert.modernbert,
    "deberta-v2": deberta.deberta,
    "nomic_bert": nomic_bert.nomic_bert,
    "llama": llama.llama,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "gemma3_text": gemma3.gemma3,
}


def spec_of(values: dict[str, Any]) -> ModelSpec:
    """From the values of a config.json."""
    kind = values.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise NotImplementedError(
            f"the model type {kind!r} is not supported, only {', '.join(FAMILIES)}: run it with "
            "transformers and bitlean.quantize"
        )
    config = Config(values)
    # Any class of transformers reads these two.
    config.require("per_layer_config", {})
    spec = FAMILIES[kind](config)
    if config.get("is_causal") and not spec.blocks[0].is_causal and not spec.is_rms:
        raise unsupported("is_causal", config.get("is_causal"))
    return spec
