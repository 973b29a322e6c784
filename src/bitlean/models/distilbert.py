"""DistilBERT: BERT under other names, without token types."""

from bitlean.models.bert import NAMES, head_of
from bitlean.models.config import Config
from bitlean.models.spec import BlockSpec, Dense, ModelSpec, Names, Norm, Vocabulary
from bitlean.models.sublayers import Attention, Mlp

BLOCK: Names = {
    "qkv": tuple(f"transformer.layer.{{}}.attention.{name}_lin" for name in "qkv"),
    "out": "transformer.layer.{}.attention.out_lin",
    "attention_sum": "transformer.layer.{}.sa_layer_norm",
    "up": "transformer.layer.{}.ffn.lin1",
    "down": "transformer.layer.{}.ffn.lin2",
    "mlp_sum": "transformer.layer.{}.output_layer_norm",
}
DROPOUTS = {"scores": "attention.dropout", "mlp": "ffn.dropout"}


def distilbert(config: Config) -> ModelSpec:
    config = config.with_aliases(
        hidden_size="dim", num_attention_heads="n_heads", num_hidden_layers="n_layers"
    )
    hidden, heads = config.size("dim", 768), config.size("n_heads", 12)
    activation, inner = config.activation("activation", "gelu"), config.size("hidden_dim", 3072)
    attention = Attention(heads, heads, config.head_size(hidden, heads))
    block = BlockSpec(BLOCK, (attention, Mlp(inner, activation)), DROPOUTS)
    classify = Dense("pre_classifier", hidden, "relu"), Dense("classifier", config.labels)
    words = (
        Dense("vocab_transform", hidden, activation),
        Norm("vocab_layer_norm"),
        Vocabulary("vocab_projector", config.get("tie_word_embeddings", True)),
    )
    return ModelSpec(
        prefixes=("distilbert",),
        names=NAMES,
        blocks=(block,) * config.layers(6, "n_layers"),
        head=head_of(config, sequence=classify, lm=words),
        hidden=hidden,
        vocabulary=config.size("vocab_size", 30522),
        positions=config.size("max_position_embeddings", 512),
        epsilon=1e-12,
    )
