"""The work of `bitlean convert` that is particular to language models."""

from argparse import Namespace
from pathlib import Path

from bitlean.checkpoints.source import Source
from bitlean.cli.allocator import keep_freed_memory
from bitlean.cli.messages import note, noting
from bitlean.convert import calibration
from bitlean.data.columns import ColumnNames
from bitlean.data.corpus import read_documents
from bitlean.data.given import Reading, opened_data
from bitlean.formats.quantized import Quantized
from bitlean.text.template import rendered


def tokens_for(source: Source, arguments: Namespace) -> list[list[int]] | None:
    """Those of --calibration, if it is given."""
    if not isinstance(path := arguments.calibration, Path):
        return None
    with noting("data"), opened_data(path, Reading(ColumnNames())) as given:
        documents = read_documents(given, None).items
    template, special = source.tokenization.template, source.tokenization.special

    def text_of(chat: list[dict[str, str]]) -> str:
        if template:
            return rendered(template, chat, dict(special), "Check the roles in --calibration")
        return "\n".join(turn["content"] for turn in chat)

    text = "\n\n".join(item if isinstance(item, str) else text_of(item) for item in documents)
    return calibration.tokens_of(source, text, str(path))


def fitted(
    source: Source, scheme: str, tokens: list[list[int]] | None
) -> dict[str, list[Quantized]]:
    keep_freed_memory()
    if tokens is None:
        note("Calibrating on the model's own text. --no-calibration is quicker, and less accurate.")
    return calibration.calibrated(source, scheme, tokens or calibration.sampled_tokens(source))
