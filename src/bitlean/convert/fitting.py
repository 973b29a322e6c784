"""Fitting a language model's 4 bits to the float model, on a text that is chosen here."""

import random
from itertools import chain, repeat

from bitlean.checkpoints.source import Source
from bitlean.convert.calibration import calibrated
from bitlean.convert.calibration_text import Sequences, own_writing, up_to
from bitlean.decoder.decoder import plan_for
from bitlean.engine.language_model import LanguageModel
from bitlean.formats.quantized import Quantized
from bitlean.models.layout import modules_of

_TOKENS_FOR_AN_INPUT = 32  # of the widest layer. With fewer, GPTQ fits the text's own noise.
# GPTQ holds a layer's outputs for all of its tokens, twice over and in float32.
_MOST_OUTPUTS, _LEAST_TOKENS = 151_000_000, 8192
_MOST_USES = 16  # of a given sequence


def tokens_wanted(source: Source) -> int:
    inner = max(module.shape[1] for module in modules_of(source.spec) if module.role == "linear")
    return min(_TOKENS_FOR_AN_INPUT * inner, max(_MOST_OUTPUTS // (2 * inner), _LEAST_TOKENS))


def fit(source: Source, scheme: str, given: Sequences, share: float) -> dict[str, list[Quantized]]:
    """Return each linear weight of the blocks by its name, in the pieces that transformers has.

    `given` makes up `share` of the text, as far as it goes. The model writes the rest.
    """
    wanted = tokens_wanted(source)
    sequences = list(up_to(chain(*repeat(given, _MOST_USES)), int(share * wanted)))
    if (missing := wanted - sum(map(len, sequences))) > 0:
        writer = LanguageModel(source, plan_for(source, "int8"))
        sequences += own_writing(writer, source.tokenization, missing)
        del writer
    random.Random(0).shuffle(sequences)
    return calibrated(source, scheme, sequences)
