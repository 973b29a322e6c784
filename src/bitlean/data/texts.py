"""The texts of a file without labels, as a stream: a table's column, or plain lines."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bitlean.data.columns import ColumnNames, find_column, find_text_columns
from bitlean.data.delimited import DELIMITERS, preview
from bitlean.data.messages import DataError, log
from bitlean.data.source import Source
from bitlean.data.table import Table
from bitlean.data.tables import JSON_SUFFIXES, read_tables, starts_like_json


class Input(NamedTuple):
    """A row to embed or predict for."""

    line: int
    texts: tuple[str, ...]  # one, or a pair
    kept: tuple[str, ...] = ()  # the cells of further columns


def read_texts(
    source: Source, named: ColumnNames, pairs: bool = False, kept: Sequence[str] = ()
) -> Iterator[list[Input]]:
    """Yield what has arrived. `pairs` says whether to look for two columns of text."""
    if named.text or named.text_pair or kept or _looks_like_a_table(source, named):
        return _cells_of(source, named, pairs, kept)
    log.info(f"{source.path}: each line is a text")
    return read_lines(source)


def read_lines(source: Source) -> Iterator[list[Input]]:
    if source.kind != "text":
        raise DataError(f"{source.path} is {source.kind}, which has no lines: leave out --lines")
    while source.peek(1):
        first = source.taken + 1
        yield [Input(n, (line.rstrip("\n"),)) for n, line in enumerate(source.take(), first)]


def _cells_of(
    source: Source, named: ColumnNames, pairs: bool, kept: Sequence[str]
) -> Iterator[list[Input]]:
    """The inputs of a table, by the columns that its first rows show."""
    names: list[str] = []
    gaps, first_gap = 0, 0
    for table in read_tables(source, named):
        if not names and (table.columns or table.rows):
            try:
                names = [table.columns[i] for i in find_text_columns(table, named, pairs)]
            except DataError as error:
                if source.kind != "text":
                    raise
                raise DataError(f"{error}. --lines takes each line for a text") from None
            kept = [table.columns[find_column(table, name)] for name in kept]
            log.info(f"{source.path}: text in {' and '.join(map(repr, names))}")
        lines = [row.line for row in table.rows]
        inputs = list(map(Input, lines, _cells(table, names), _cells(table, kept)))
        empty = [input.line for input in inputs if not all(input.texts)]
        gaps, first_gap = gaps + len(empty), first_gap or min(empty, default=0)
        yield inputs
    if gaps:
        log.warning(
            f"{source.path}: {gaps:,} rows lack a text, the first on line {first_gap}; it counts "
            "as empty"
        )


def _cells(table: Table, names: Sequence[str]) -> Iterator[tuple[str, ...]]:
    # Some JSON records lack a key that others have.
    places = {name.casefold(): index for index, name in enumerate(table.columns)}
    places |= {name: index for index, name in enumerate(table.columns) if name in names}
    columns = [places.get(name, places.get(name.casefold())) for name in names]
    for row in table.rows:
        yield tuple("" if index is None else table.text(row, index) for index in columns)


def _looks_like_a_table(source: Source, named: ColumnNames) -> bool:
    """Without a telling extension, its first line must be JSON, or a header with a text column."""
    has_suffix = source.suffix in (".csv", ".tsv", *JSON_SUFFIXES)
    if source.kind != "text" or has_suffix or starts_like_json(source):
        return True
    first = next((line for line in source.lines if line.strip()), "")[:4096]
    # Prose has spaces after its commas.
    headers = (preview([first], mark)[0].cells for mark in DELIMITERS if f"{mark} " not in first)
    return any(h[1:] and all(n.count(" ") < 3 for n in h) and named.has_text(h) for h in headers)
