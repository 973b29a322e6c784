"""Fitting a language model's 4 bits to the float model: GPTQ, and then distillation."""

import logging
import random
from itertools import chain, repeat

from bitlean.checkpoints.source import Source
from bitlean.convert.calibration import calibrated
from bitlean.convert.calibration_text import Sequences, own_writing, progress_bar, up_to
from bitlean.convert.distillation import Distiller
from bitlean.decoder.decoder import plan_for
from bitlean.engine.language_model import LanguageModel
from bitlean.formats.quantized import Quantized
from bitlean.models.layout import modules_of
from bitlean.native.library import kernels_in_use

log = logging.getLogger(__name__)

STEP_TOKENS, STEPS = 1024, 16
_TOKENS_FOR_AN_INPUT = 32  # of the widest layer. With fewer, GPTQ fits the text's own noise.
# GPTQ holds a layer's outputs for all of its tokens, twice over and in float32.
_MOST_OUTPUTS, _LEAST_TOKENS = 151_000_000, 8192
_CHECKED_BATCHES = 2  # that tell whether distilling has helped
_MOST_USES = 16  # of a given sequence


def _calibrated_tokens(source: Source) -> int:
    inner = max(module.shape[1] for module in modules_of(source.spec) if module.role == "linear")
    return min(_TOKENS_FOR_AN_INPUT * inner, max(_MOST_OUTPUTS // (2 * inner), _LEAST_TOKENS))


def can_distil(source: Source) -> bool:
    """The backward pass to the scales is native, and only for plain attention and MLPs."""
    return bool(kernels_in_use().library) and all(block.is_plain for block in source.spec.blocks)


def usual_steps(source: Source) -> int:
    """0 where GPTQ has so few tokens that distilling would take longer than it."""
    is_small = _calibrated_tokens(source) >= 2 * STEPS * STEP_TOKENS
    return STEPS if is_small and can_distil(source) else 0


def tokens_wanted(source: Source, steps: int) -> int:
    return _calibrated_tokens(source) + (steps + _CHECKED_BATCHES if steps else 0) * STEP_TOKENS


def fit(
    source: Source, scheme: str, given: Sequences, share: float, steps: int
) -> dict[str, list[Quantized]]:
    """Return each linear weight of the blocks by its name, in the pieces that transformers has.

    `given` makes up `share` of the text, as far as it goes. The model writes the rest.
    """
    wanted = tokens_wanted(source, steps)
    sequences = list(up_to(chain(*repeat(given, _MOST_USES)), int(share * wanted)))
    if (missing := wanted - sum(map(len, sequences))) > 0:
        writer = LanguageModel(source, plan_for(source, "int8"))
        sequences += own_writing(writer, source.tokenization, missing)
        del writer
    random.Random(0).shuffle(sequences)
    # Distilling gets text of its own, since GPTQ has made the errors on the first unusually small.
    left = iter(sequences)
    matrices = calibrated(source, scheme, list(up_to(left, _calibrated_tokens(source))))
    batches = list(iter(lambda: list(up_to(left, STEP_TOKENS)), []))
    if steps and len(batches) > _CHECKED_BATCHES:
        _distil_if_it_helps(Distiller(source, matrices, kernels_in_use()), batches)
    return matrices


def _distil_if_it_helps(distiller: Distiller, batches: list[Sequences]) -> None:
    checked, trained = batches[:_CHECKED_BATCHES], batches[_CHECKED_BATCHES:]
    before = distiller.divergence(checked)
    with progress_bar("Distilling", len(trained), " steps") as bar:
        for _ in distiller.train(trained):
            bar.update()
    after = distiller.divergence(checked)
    log.info(f"KL on text that was held out: {before:.4f} before distilling, and {after:.4f} after")
    if not after < before:
        distiller.apply(0)
