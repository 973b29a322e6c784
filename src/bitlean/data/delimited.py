"""The records of CSV and TSV, by the csv module."""

import csv
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from bitlean.data.messages import DataError, log
from bitlean.data.source import MAX_LINE, Source
from bitlean.data.table import Row

# The first is in no text: it leaves the lines of a single column whole.
DELIMITERS = "\x1f\t,;|"

_ESCAPED_QUOTE = '\\"'
_QUOTED_NUMBER = re.compile(r'"[0-9]+"')
_QUOTED_FIELD = re.compile(r'"[^"]*"')

Record = tuple[Row, list[str]]  # with the lines that it is written on


def preview(lines: list[str], delimiter: str) -> list[Row]:
    """What these lines hold if this is their delimiter. Bad quotes are let pass."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    with suppress(csv.Error):  # a field over the limit
        for cells in reader:
            rows.append(Row(line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    if rows:
        _name_row_numbers(rows, lines)
    return rows or [Row(1, [])]


def _name_row_numbers(rows: list[Row], lines: list[str]) -> None:
    """R quotes the header and the number of each row, and gives those numbers no column."""
    header, *body = rows
    numbered = sum(
        len(cells) == len(header.cells) + 1
        and bool(cells[-1] and _QUOTED_NUMBER.match(lines[line - 1]))
        for line, cells in body
    )
    if lines[0].startswith('"') and 2 * numbered > len(body):
        header.cells.insert(0, "")


def blocks(
    source: Source, delimiter: str, width: int, has_quoted_header: bool, legacy: bool
) -> Iterator[list[Row]]:
    """Blank lines are left out, and rows of empty cells kept."""
    while source.peek(1):
        if delimiter == "\t" and not has_quoted_header and any('"' in x for x in source.lines):
            records = _tab_records(source, width, legacy)
        else:
            records = _quoted_records(source, delimiter)
        source.take(sum(len(lines) for _, lines in records))
        yield [row for row, lines in records if lines[0].strip(" \n")]


def _records(
    source: Source, delimiter: str, backslashes: bool = False, **dialect: Any
) -> list[Record]:
    """Those that begin in the lines that have arrived, each with its lines."""

    def doubled(lines: Iterable[str]) -> Iterable[str]:
        # The module's escapechar would also drop every other backslash, which R does not escape.
        return (line.replace(_ESCAPED_QUOTE, '""') for line in lines) if backslashes else lines

    records, count = [], len(source.lines)
    reader = csv.reader(
        doubled(source.ahead()), delimiter=delimiter, skipinitialspace=True, strict=True, **dialect
    )
    while (start := reader.line_num) < count:
        try:
            row = Row(source.taken + start + 1, next(reader))
        except csv.Error:
            raise source.error(
                source.taken + start + 1,
                f"a field opens with a double quote and does not end with one, or has over "
                f"{MAX_LINE:,} characters. Put double quotes round the whole field, and write "
                'those inside it as ""',
            ) from None
        records.append((row, list(doubled(source.lines[start : reader.line_num]))))
    return records


def _quoted_records(source: Source, delimiter: str) -> list[Record]:
    """Quotes inside a field are doubled, or else they all follow a backslash."""
    try:
        records = _records(source, delimiter)
    except DataError:
        if escaped := _escaped_records(source, delimiter):
            return escaped
        raise
    if _has_escapes(source) and any(map(_has_stray_quote, records)):
        return _escaped_records(source, delimiter) or records
    return records


def _has_escapes(source: Source) -> bool:
    return any(_ESCAPED_QUOTE in line for line in source.lines)


def _escaped_records(source: Source, delimiter: str) -> list[Record] | None:
    """None, unless backslashes explain every quote."""
    if _has_escapes(source):
        with suppress(DataError):
            records = _records(source, delimiter, backslashes=True)
            if not any(map(_has_stray_quote, records)):
                return records
    return None


def _has_stray_quote(record: Record) -> bool:
    """Whether a field has a quote and is not itself in quotes, which no writer that quotes does."""
    row, lines = record
    text = "".join(lines)
    return any('"' in c and '"' + c.replace('"', '""') + '"' not in text for c in row.cells)


def _is_mostly_quoted(plain: list[Record]) -> bool:
    """Whether these lines, split at every tab, show that their writer quotes its texts."""
    count = sum(any(map(_QUOTED_FIELD.fullmatch, row.cells)) for row, _ in plain)
    return count > 1 and 2 * count > len(plain)


def _tab_records(source: Source, width: int, legacy: bool) -> list[Record]:
    """Many a TSV has no quoting, and there two stray quotes must not join the rows between them."""
    plain = _records(source, "\t", quoting=csv.QUOTE_NONE)
    if not legacy and _is_mostly_quoted(plain):
        return _quoted_records(source, "\t")
    try:
        records = _records(source, "\t") if legacy else _quoted_records(source, "\t")
    except DataError:
        return plain
    has_stray = has_quoting = needs_quoting = False
    doubtful = []  # whether each quoted text's lines are like rows
    for row, lines in records:
        if '"' not in (text := "".join(lines)):
            continue
        has_stray |= _has_stray_quote((row, lines))
        split = [line.rstrip("\n").split("\t") for line in lines if line.strip(" \n")]
        if len(lines) > 1 and all(1 < len(cells) <= width for cells in split):
            shapes = {(not cells[0].strip(), *map(str.isdigit, cells)) for cells in split}
            doubtful.append((row.line, len(shapes) == 1 and text.count('"') == 2))
        else:
            has_quoting = True
            needs_quoting |= len(lines) > 1 or len(split[0]) > len(row.cells)
    are_rows = bool(doubtful) and (legacy or (not has_quoting and all(d for _, d in doubtful)))
    is_plain = not needs_quoting and (has_stray or are_rows)
    if doubtful and not needs_quoting and not has_stray:
        log.warning(
            f"{source.path}, line {doubtful[0][0]}: the lines between two double quotes may be one "
            f"text or several rows, and are read as {'rows' if is_plain else 'one text'}. If that "
            "is wrong, save the file as CSV or JSON Lines"
        )
    return plain if is_plain else records
