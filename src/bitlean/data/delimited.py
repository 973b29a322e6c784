"""The records of CSV and TSV, by the csv module."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from bitlean.data.messages import DataError, log
from bitlean.data.source import MAX_LINE, Source
from bitlean.data.table import Row

# The first is in no text: it leaves the lines of a single column whole.
DELIMITERS = "\x1f\t,;|"


def preview(lines: list[str], delimiter: str) -> list[Row]:
    """What these lines hold if this is their delimiter. Bad quotes are let pass."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows, line = [], 1
    with suppress(csv.Error):  # a field over the limit
        for cells in reader:
            rows.append(Row(line, [cell.strip() for cell in cells]))
            line = reader.line_num + 1
    return rows or [Row(1, [])]


def blocks(source: Source, delimiter: str, width: int, legacy: bool) -> Iterator[list[Row]]:
    """Blank lines are left out, and rows of empty cells kept."""
    while source.peek(1):
        if delimiter == "\t" and any('"' in line for line in source.lines):
            records = _tab_records(source, width, legacy)
        else:
            records = _records(source, delimiter)
        source.take(sum(len(lines) for _, lines in records))
        yield [row for row, lines in records if lines[0].strip(" \n")]


def _records(source: Source, delimiter: str, **dialect: Any) -> list[tuple[Row, list[str]]]:
    """Those that begin in the lines that have arrived, each with its lines."""
    records, count = [], len(source.lines)
    reader = csv.reader(
        source.ahead(), delimiter=delimiter, skipinitialspace=True, strict=True, **dialect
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
        records.append((row, source.lines[start : reader.line_num]))
    return records


def _tab_records(source: Source, width: int, legacy: bool) -> list[tuple[Row, list[str]]]:
    """Many a TSV has no quoting, and there two stray quotes must not join the rows between them."""
    plain = _records(source, "\t", quoting=csv.QUOTE_NONE)
    try:
        records = _records(source, "\t")
    except DataError:
        return plain
    has_stray = has_quoting = needs_quoting = False
    doubtful = []  # whether each quoted text's lines are like rows
    for row, lines in records:
        if '"' not in (text := "".join(lines)):
            continue
        has_stray |= any('"' in c and '"' + c.replace('"', '""') + '"' not in text for c in row[1])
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
