"""model2vec's static embedders: a table of words and no block. A text is the mean of its rows."""

from bitlean.models.config import Config
from bitlean.models.spec import ModelSpec

MOST_TOKENS = 2**20


def model2vec(config: Config) -> ModelSpec:
    """checkpoints/static.py adds both sizes to the config."""
    return ModelSpec(
        prefixes=(),
        names={"words": "embeddings"},
        blocks=(),
        head=None,
        hidden=config.size("hidden_size", 0),
        vocabulary=config.size("vocab_size", 0),
        positions=MOST_TOKENS,
        epsilon=0.0,
    )
