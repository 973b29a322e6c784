"""Fitting a language model's 4 bits to the float model: GPTQ, and then distillation."""

import logging
import random
from itertools import chain, repeat

from bitlean.checkpoints.source import Source
from bitlean.convert.calibration import calibrated
from bitlean.convert.calibration_text import Sequences, own_writing, progress_bar, up_to
from bitlean.convert.distillation import Student, distil, mean_divergence
from bitlean.decoder.decoder import plan_for
from bitlean.engine.language_model import LanguageModel
from bitlean.formats.quantized import Quantized
from bitlean.native.library import kernels_in_use

log = logging.getLogger(__name__)

STEP_TOKENS, STEPS = 1024, 64
_TOKENS_FOR_AN_INPUT = 32  # of the widest layer. With fewer, GPTQ fits the text's own noise.
# GPTQ holds a layer's outputs for all of its tokens, twice over and in float32.
_MOST_OUTPUTS, _LEAST_TOKENS = 151_000_000, 8192
_CHECKED_BATCHES = 4  # that tell whether distilling has helped
_MOST_USES = 16  # of a given sequence


def _calibrated_tokens(source: Source) -> int:
    inner = max(source.spec.hidden, *(block.inner for block in source.spec.blocks))
    return min(_TOKENS_FOR_AN_INPUT * inner, max(_MOST_OUTPUTS // (2 * inner), _LEAST_TOKENS))


def tokens_wanted(source: Source, steps: int) -> int:
    return _calibrated_tokens(source) + (steps + _CHECKED_BATCHES if steps else 0) * STEP_TOKENS


def fit(
    source: Source, scheme: str, given: Sequences, share: float, steps: int
) -> dict[str, list[Quantized]]:
    """Return each linear weight of the blocks by its name, in the pieces that transformers has.

    `given` makes up `share` of the text, as far as it goes. The model writes the rest.
    """
    kernels = kernels_in_use()
    steps = steps if kernels.library else 0  # the backward pass is only native
    teacher, wanted = LanguageModel(source, plan_for(source, "int8")), tokens_wanted(source, steps)
    sequences = list(up_to(chain(*repeat(given, _MOST_USES)), int(share * wanted)))
    sequences += own_writing(teacher, source.tokenization, wanted - sum(map(len, sequences)))
    if given:
        random.Random(0).shuffle(sequences)
    left = iter(sequences)
    matrices = calibrated(source, scheme, list(up_to(left, _calibrated_tokens(source))))
    batches = list(iter(lambda: list(up_to(left, STEP_TOKENS)), []))
    if steps and len(batches) > _CHECKED_BATCHES:
        _distil_if_it_helps(Student(source, matrices, kernels), teacher, batches)
    return matrices


def _distil_if_it_helps(student: Student, teacher: LanguageModel, batches: list[Sequences]) -> None:
    checked, trained = batches[:_CHECKED_BATCHES], batches[_CHECKED_BATCHES:]
    before = mean_divergence(student, teacher, checked)
    with progress_bar("Distilling", len(trained), " steps") as bar:
        for _ in distil(student, teacher, trained):
            bar.update()
    after = mean_divergence(student, teacher, checked)
    log.info(f"KL on text that was held out: {before:.4f} before distilling, and {after:.4f} after")
    if not after < before:
        student.undo()
