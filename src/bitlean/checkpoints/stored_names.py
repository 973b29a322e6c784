"""What an encoder's folder and TensorRT-LLM call a model's modules."""

from bitlean.models.layout import Entry, Module
from bitlean.models.patterns import name_matches
from bitlean.models.spec import ModelSpec

# The others keep the names of models/layout.py.
_NAMES = {
    "words": "embedding.vocab_embedding",
    "positions": "embedding.position_embedding",
    "types": "embedding.token_embedding",
    "embedding_norm": "embedding.embedding_ln",
    "qkv": "attention.qkv",
    "out": "attention.dense",
    "attention_sum": "input_layernorm",
    "up": "mlp.fc",
    "down": "mlp.proj",
    "mlp_sum": "post_layernorm",
}


def stored_name(name: str) -> str:
    """Of a module, or of one of its tensors."""
    return ".".join(
        "layers" if word == "blocks" else _NAMES.get(word, word) for word in name.split(".")
    )


def rank_key(spec: ModelSpec, entry: Entry) -> str:
    """TensorRT-LLM calls the body "bert" wherever there is a head, RoBERTa's too."""
    prefix = "bert." if spec.head and entry.module.role != "head" else ""
    return prefix + stored_name(entry.name)


def is_named(spec: ModelSpec, module: Module, pattern: str) -> bool:
    """By the stored name or by transformers'."""
    theirs = (f"{p}.{n}" for p in spec.prefixes for names in module.sources for n in names)
    return any(
        name_matches(name, pattern) for name in (f"bert.{stored_name(module.name)}", *theirs)
    )
