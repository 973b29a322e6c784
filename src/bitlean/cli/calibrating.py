"""The work of `bitlean convert` that is particular to language models."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from bitlean.checkpoints.source import Source
from bitlean.cli.allocator import keep_freed_memory
from bitlean.cli.messages import note, noting
from bitlean.convert import fitting
from bitlean.convert.calibration_text import Sequences, of_documents, up_to
from bitlean.data import training_file
from bitlean.data.corpus import read_documents
from bitlean.data.given import Reading, opened_data
from bitlean.errors import UserError
from bitlean.files.new_folder import FINETUNE_RECORD
from bitlean.formats.quantized import Quantized

_LEAST_TOKENS = 1024
_SHARE_OF_TRAINING = 0.5  # the rest keeps what the model knew before


def fitter(
    source: Source, scheme: str, arguments: Namespace
) -> Callable[[], dict[str, list[Quantized]]]:
    """Read and check the text now. What it returns takes minutes."""
    if (steps := arguments.distill_steps) is None:
        steps = fitting.usual_steps(source)
    if steps and not fitting.can_distil(source):
        raise UserError(
            "distilling needs the native kernels, and a model of plain attention and MLPs: leave "
            "out --distill-steps"
        )
    given, share, name = Sequences(), 1.0, "the model's own text"
    if path := arguments.calibration:
        given, name = _read(source, path, Reading(), steps), str(path)
        if (count := sum(map(len, given))) < _LEAST_TOKENS:
            raise UserError(
                f"{path} has {count:,} tokens, and calibrating needs {_LEAST_TOKENS:,} or more: "
                "add text, or leave out --calibration"
            )
    elif found := training_file.find(source.path):
        given, share = _read(source, *found, steps), _SHARE_OF_TRAINING
        name = f"{found[0]}, which the model was trained on, and on its own text"
    elif (source.path / FINETUNE_RECORD).is_file():
        note("Its training file is not to be found. To keep what it learned, use --calibration.")

    def fit() -> dict[str, list[Quantized]]:
        note(f"Calibrating on {name}. --no-calibration is quicker, and less accurate.")
        keep_freed_memory()
        return fitting.fit(source, scheme, given, share, steps)

    return fit


def _read(source: Source, path: Path, reading: Reading, steps: int) -> Sequences:
    with noting("data"), opened_data(path, reading) as opened:
        documents = read_documents(opened, None).items
    every = of_documents(documents, source.tokenization, source.spec.max_length)
    sequences = list(up_to(every, fitting.tokens_wanted(source, steps)))
    if any(max(ids) >= source.spec.vocabulary for ids in sequences):
        raise UserError(f"{path} has tokens that the model lacks: use the model's own tokenizer")
    return sequences
