"""What `embed` and `predict` share: their arguments, their model, and their texts in batches."""

import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bitlean.cli.devices import add_device_argument
from bitlean.cli.engine_options import add_engine_arguments, engine_options
from bitlean.cli.messages import noting, refusing, report
from bitlean.data.columns import ColumnNames
from bitlean.data.source import Source, opened
from bitlean.data.texts import Input, read_lines, read_texts
from bitlean.errors import UserError

if TYPE_CHECKING:
    from bitlean.encoder import Encoder

_ROWS_AT_ONCE = 512  # the reader's blocks bound their characters


def add_input_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a model's folder or hub name")
    add(
        "file",
        metavar="FILE",
        type=Path,
        help="a text per line, CSV, TSV, JSON Lines, Parquet or xlsx; - is standard input",
    )
    add_engine_arguments(parser)
    add("--max-length", metavar="N", type=int, help="the tokens read of a text (the model's limit)")
    add(
        "--lines",
        action="store_true",
        help="take each line for a text, even if FILE looks like a table",
    )
    add("--text-column", metavar="NAME", help="the column of a table that holds the text")
    add("--encoding", help="FILE's, such as cp1252, if it is not UTF-8, 16 or 32")
    add("--overwrite", action="store_true", help="replace the output file")
    add_device_argument(parser, "cpu", "cpu")


@contextmanager
def encoder_for(arguments: Namespace) -> Iterator["Encoder"]:
    """Its warnings of long texts become one note."""
    from bitlean.encoder import Encoder
    from bitlean.encoder.texts import TruncationWarning

    show, noted = warnings.showwarning, list[Warning | str]()

    def show_once(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if category is not TruncationWarning:
            show(message, category, *place)
        elif not noted:
            noted.append(message)
            report(f"\r{message}" if sys.stderr.isatty() else str(message))  # over any bar

    with refusing(), warnings.catch_warnings(action="always", category=TruncationWarning):
        warnings.showwarning = show_once  # type: ignore[assignment]
        encoder = Encoder.from_pretrained(
            arguments.model,
            device=arguments.device,
            max_length=arguments.max_length,
            **engine_options(arguments),
        )
        encoder.progress = False  # the command has a bar of its own
        yield encoder


@contextmanager
def open_inputs(arguments: Namespace) -> Iterator[Source]:
    """Fails before a model is loaded, if the file cannot be read."""
    names_columns = arguments.text_column or arguments.text_pair_column or arguments.keep_column
    if arguments.lines and names_columns:
        raise UserError("--lines reads no columns: leave out one of the two")
    with noting("data"), opened(arguments.file, arguments.encoding) as source:
        yield source


def read_inputs(
    arguments: Namespace, source: Source, pairs: bool, trained: tuple[str, ...] = ()
) -> Iterator[list[Input]]:
    """Yield batches, and show the progress."""
    named = ColumnNames(arguments.text_column, arguments.text_pair_column, trained=trained)
    kept = arguments.keep_column
    blocks = read_lines(source) if arguments.lines else read_texts(source, named, pairs, kept)
    with _progress() as count:
        for inputs in blocks:
            for start in range(0, len(inputs), _ROWS_AT_ONCE):
                yield (batch := inputs[start : start + _ROWS_AT_ONCE])
                count(len(batch))


@contextmanager
def _progress() -> Iterator[Callable[[int], object]]:
    """A counter of texts, on a terminal."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda count: None
        return
    from tqdm import tqdm  # slow to import

    with tqdm(unit=" texts", leave=False) as bar:
        yield bar.update
