"""BERT, and RoBERTa with its twins: LayerNorm after each sum, and learned positions."""

from dataclasses import replace

from bitlean.models.config import Config
from bitlean.models.spec import BlockSpec, Dense, Head, ModelSpec, Names, Norm, Vocabulary
from bitlean.models.sublayers import Attention, Mlp

NAMES: Names = {
    "words": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "embedding_norm": "embeddings.LayerNorm",
}
TYPES: Names = {"types": "embeddings.token_type_embeddings"}
BLOCK: Names = {
    "qkv": tuple(f"encoder.layer.{{}}.attention.self.{n}" for n in ("query", "key", "value")),
    "out": "encoder.layer.{}.attention.output.dense",
    "attention_sum": "encoder.layer.{}.attention.output.LayerNorm",
    "up": "encoder.layer.{}.intermediate.dense",
    "down": "encoder.layer.{}.output.dense",
    "mlp_sum": "encoder.layer.{}.output.LayerNorm",
}
DROPOUTS = {
    "scores": "attention.self.dropout",
    "attention": "attention.output.dropout",
    "mlp": "output.dropout",
}


def bert(config: Config, vocabulary: int = 30522) -> ModelSpec:
    config.require("position_embedding_type", "absolute", "learned_absolute")
    config.require("is_decoder", False)
    hidden, heads = config.size("hidden_size", 768), config.size("num_attention_heads", 12)
    activation, inner = (
        config.activation("hidden_act", "gelu"),
        config.size("intermediate_size", 3072),
    )
    attention = Attention(heads, heads, config.head_size(hidden, heads))
    block = BlockSpec(BLOCK, (attention, Mlp(inner, activation)), DROPOUTS)
    return ModelSpec(
        prefixes=("bert", "roberta"),
        names={**NAMES, **TYPES},
        blocks=(block,) * config.layers(12),
        head=bert_head(config, hidden, activation),
        hidden=hidden,
        vocabulary=config.size("vocab_size", vocabulary),
        positions=config.size("max_position_embeddings", 512),
        types=config.size("type_vocab_size", 2),
        epsilon=config.epsilon("layer_norm_eps", 1e-12),
    )


def bert_head(
    config: Config, hidden: int, activation: str, pooler: str = "tanh", norm: str = "LayerNorm"
) -> Head | None:
    labels = Dense("classifier", config.labels)
    words = (
        Dense("cls.predictions.transform.dense", hidden, activation),
        Norm(f"cls.predictions.transform.{norm}"),
        Vocabulary("cls.predictions.decoder", config.get("tie_word_embeddings", True)),
    )
    return head_of(config, sequence=(Dense("pooler.dense", hidden, pooler), labels), lm=words)


def head_of(config: Config, **steps: tuple[Dense | Norm | Vocabulary, ...]) -> Head | None:
    """Of these for each task, the one that the checkpoint has."""
    usual = {"token": (Dense("classifier", config.labels),), "answer": (Dense("qa_outputs", 2),)}
    return Head(config.task, (usual | steps)[config.task]) if config.task else None


def roberta(config: Config, vocabulary: int = 30522) -> ModelSpec:
    spec = bert(config, 50265 if config.get("model_type") == "roberta" else vocabulary)
    classify = (
        Dense("classifier.dense", spec.hidden, "tanh"),
        Dense("classifier.out_proj", config.labels),
    )
    words = (
        Dense("lm_head.dense", spec.hidden, "gelu"),
        Norm("lm_head.layer_norm"),
        Vocabulary("lm_head.decoder", config.get("tie_word_embeddings", True)),
    )
    if not 0 <= (padding_id := config.get("pad_token_id", 1)) < spec.positions - 2:
        raise ValueError(f"its pad_token_id, {padding_id}, leaves no positions")
    return replace(spec, head=head_of(config, sequence=classify, lm=words), padding_id=padding_id)
