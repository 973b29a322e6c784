"""The texts that `embed` and `predict` read, as a stream, and the arguments that both take."""

import csv
import re
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tqdm import tqdm

from bitlean.cli.columns import ColumnNames, find_column, find_text_columns
from bitlean.cli.devices import add_device_argument
from bitlean.cli.examples import cell_text
from bitlean.cli.messages import UserError, note
from bitlean.cli.table_streams import stream_tables
from bitlean.cli.tables import (
    DELIMITERS,
    HEADER_WITHIN,
    JSON_SUFFIXES,
    Table,
    column_key,
    starts_like_json,
)
from bitlean.cli.text_files import name_of, stream_lines
from bitlean.formats.schemes import SCHEMES

if TYPE_CHECKING:
    from bitlean.encoder import Encoder

_TABLE_SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)
_CHARACTERS_AT_ONCE = 2**15  # about a batch of tokens
_ROWS_AT_ONCE = 2048


class Input(NamedTuple):
    line: int
    texts: tuple[str, ...]  # one, or a pair
    kept: tuple[str, ...] = ()  # the cells of --keep-column


def add_input_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a BERT or RoBERTa model's folder or hub name")
    add(
        "file",
        metavar="FILE",
        type=Path,
        help="a text per line, CSV, TSV or JSON Lines; - is standard input",
    )
    add("--quant", choices=[*SCHEMES, "none"], help="the scheme (int8, or as the model was saved)")
    add("--max-length", metavar="N", type=int, help="the tokens read of a text (the model's limit)")
    add(
        "--lines",
        action="store_true",
        help="take each line for a text, even if FILE looks like a table",
    )
    add("--text-column", metavar="NAME", help="the column of a table that holds the text")
    add("--encoding", help="FILE's, if it is not Unicode or Windows-1252")
    add("--overwrite", action="store_true", help="replace the output file")
    add_device_argument(parser, "cpu", "cpu")


@contextmanager
def encoder_for(arguments: Namespace) -> Iterator["Encoder"]:
    """Its refusals become the command's, and its warnings of long texts one note."""
    from bitlean.encoder import Encoder
    from bitlean.encoder.texts import TruncationWarning

    quant: dict[str, Any] = {}  # left out, it is as the model was saved
    if arguments.quant:
        quant["quant"] = None if arguments.quant == "none" else arguments.quant
    show, noted = warnings.showwarning, list[Warning | str]()

    def show_once(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if category is not TruncationWarning:
            show(message, category, *place)
        elif not noted:
            noted.append(message)
            tqdm.write(str(message), sys.stderr)

    try:
        with warnings.catch_warnings(action="always", category=TruncationWarning):
            warnings.showwarning = show_once  # type: ignore[assignment]
            yield Encoder.from_pretrained(
                arguments.model, device=arguments.device, max_length=arguments.max_length, **quant
            )
    except (ValueError, NotImplementedError, ModuleNotFoundError) as error:
        raise UserError(str(error)) from error


def _names_columns(arguments: Namespace) -> bool:
    return bool(arguments.text_column or arguments.text_pair_column or arguments.keep_column)


def open_inputs(arguments: Namespace) -> Iterator[list[str]]:
    """Fails before a model is loaded, if the file cannot be read."""
    if arguments.lines and _names_columns(arguments):
        raise UserError("--lines reads no columns: leave out one of the two")
    chunks = stream_lines(arguments.file, arguments.encoding)
    if (first := next(chunks, None)) is None:
        return iter(())
    return chain([first], chunks)


def read_inputs(
    arguments: Namespace, chunks: Iterator[list[str]], pairs: bool
) -> Iterator[list[Input]]:
    """Yield batches, and show the progress."""
    with tqdm(unit=" texts", disable=None, leave=False) as progress:
        for inputs in _inputs(arguments, chunks, pairs):
            batch: list[Input] = []
            size = 0
            for input in inputs:
                batch.append(input)
                size += sum(map(len, input.texts))
                if (
                    size >= _CHARACTERS_AT_ONCE
                    or len(batch) == _ROWS_AT_ONCE
                    or input is inputs[-1]
                ):
                    yield batch
                    progress.update(len(batch))
                    batch, size = [], 0


def _inputs(
    arguments: Namespace, chunks: Iterator[list[str]], pairs: bool
) -> Iterator[list[Input]]:
    path = name_of(arguments.file)
    named = ColumnNames(arguments.text_column, arguments.text_pair_column)
    start: list[str] = []
    while (
        not "".join(start).strip("[ \t{")
        and len(start) < HEADER_WITHIN
        and (chunk := next(chunks, None))
    ):
        start += chunk
    if not start:
        return
    chunks = chain([start], chunks)
    if not arguments.lines and (_names_columns(arguments) or _looks_like_a_table(path, start)):
        yield from _table_inputs(path, chunks, named, pairs, arguments.keep_column)
        return
    if not arguments.lines:
        note(f"{path}: each line is a text")
    count = 0
    for chunk in chunks:
        yield [Input(line, (text,)) for line, text in enumerate(chunk, count + 1)]
        count += len(chunk)


def _table_inputs(
    path: Path, chunks: Iterator[list[str]], named: ColumnNames, pairs: bool, kept: list[str]
) -> Iterator[list[Input]]:
    names: list[str] = []
    gaps, first_gap = 0, 0
    for table in stream_tables(path, chunks, named.has_text):
        if table.columns and not names:
            try:
                names = [table.columns[i] for i in find_text_columns(table, named, pairs)]
            except UserError as error:
                raise UserError(f"{error}. --lines takes each line for a text") from None
            kept = [table.columns[find_column(table, name)] for name in kept]
            note(f"{path}: text in {' and '.join(map(repr, names))}")
        lines = [row.line for row in table.rows]
        inputs = list(map(Input, lines, _cells(table, names), _cells(table, kept)))
        empty = [input.line for input in inputs if not all(input.texts)]
        gaps, first_gap = gaps + len(empty), first_gap or min(empty, default=0)
        yield inputs
    if gaps:
        note(
            f"{path}: {gaps:,} rows lack a text, the first on line {first_gap}; it counts as empty"
        )


def _cells(table: Table, names: list[str]) -> Iterator[tuple[str, ...]]:
    # Some JSON records lack a key that others have.
    places = {name.casefold(): index for index, name in enumerate(table.columns)}
    places |= {name: index for index, name in enumerate(table.columns) if name in names}
    columns = [places.get(name, places.get(name.casefold())) for name in names]
    for line, cells in table.rows:
        yield tuple("" if i is None else cell_text(table, line, i, cells[i]) for i in columns)


def _looks_like_a_table(path: Path, lines: list[str]) -> bool:
    """Without a telling extension, its first line must be JSON, or a header with a text column."""
    if path.suffix.lower() in _TABLE_SUFFIXES or starts_like_json(lines):
        return True
    first = next((line for line in lines if line.strip()), "")
    for delimiter in DELIMITERS:
        names = next(csv.reader([first[:4096]], delimiter=delimiter), [])
        # Prose has spaces after its commas.
        is_header = len(names) > 1 and all(re.fullmatch(r"|\S+( \S+){0,2}", name) for name in names)
        if is_header and ColumnNames().has_text(list(map(column_key, names))):
            return True
    return False
