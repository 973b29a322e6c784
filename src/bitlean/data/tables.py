"""Reading a table of any format, some rows at a time. The content decides, not the extension."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from itertools import chain, islice
from typing import Any
from zipfile import ZipFile

from bitlean.data import delimited
from bitlean.data.columns import ColumnNames
from bitlean.data.header import HEADER_WITHIN, PREVIEW, find_header, lacks_header
from bitlean.data.messages import DataError, listed, log, quoted
from bitlean.data.source import Source
from bitlean.data.table import Row, Table, table_of_records

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

_ROWS_AT_ONCE = 256
_BETWEEN_RECORDS = re.compile(r"(?:[\s,]+|//.*)*+")


def read_table(source: Source, names: ColumnNames, legacy: bool = False) -> Table:
    """Of a source that is read whole."""
    if not (tables := list(read_tables(source, names, legacy))):
        raise DataError(f"{source.path} is empty: it needs a header and at least one row")
    if not (rows := [row for table in tables for row in table.rows]):
        raise DataError(f"{source.path} has no rows of data: add some")
    return replace(tables[0], rows=rows)


def read_tables(source: Source, names: ColumnNames, legacy: bool = False) -> Iterator[Table]:
    """Only in JSON may the columns vary from one table to the next."""
    if source.kind != "text":
        return _parquet(source) if source.kind == "Parquet" else _workbook(source, names)
    if not (first := first_line(source)):
        return iter(())
    if first.startswith("```"):  # copied with its Markdown fence
        source.read_all()
        filled = [index for index, line in enumerate(source.lines) if line.strip()]
        if source.lines[filled[-1]].strip() == "```":
            source.lines[filled[0]] = source.lines[filled[-1]] = "\n"
    if source.suffix in JSON_SUFFIXES or starts_like_json(source):
        return _json(source)
    lines = source.peek(PREVIEW)
    readings = {mark: delimited.preview(lines, mark) for mark in delimited.DELIMITERS}
    delimiter = max(readings, key=lambda mark: find_header(readings[mark], names)[0])
    _, index = find_header(rows := readings[delimiter], names)
    header = lines[rows[index].line - 1]
    source.take(rows[index + 1].line - 1 if rows[index + 1 :] else len(lines))
    is_quoted = not legacy and all(f'"{name}"' in header for name in rows[index].cells if name)
    blocks = delimited.blocks(source, delimiter, len(rows[index].cells), is_quoted, legacy)
    return _under_header(source, names, rows, index, blocks)


def first_line(source: Source) -> str:
    """The first that is not blank, which stays to be taken."""
    return next(filter(None, map(str.strip, source.ahead())), "")


def starts_like_json(source: Source) -> bool:
    """Whether an object with a key comes first, or an array of them."""
    start = ""
    for line in islice(source.ahead(), HEADER_WITHIN):
        if (start := start + line).strip("[{ \t\n"):
            break
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', start))


def _under_header(
    source: Source, names: ColumnNames, first: list[Row], index: int, blocks: Iterable[list[Row]]
) -> Iterator[Table]:
    """`first` are the first rows, and `blocks` all that follow the header, which is at `index`."""
    line, header = first[index]
    if lacks_header(header, first[index + 1 :], names):
        raise source.error(
            line,
            f"{listed(header)} looks like a row, so the header is missing. Add one, or if this is "
            "it, choose a column with --text-column",
        )
    if any(any(row.cells) for row in first[:index]):
        log.info(f"{source.path}: the header is on line {line}, and what is above it is left out")
    width = max((place + 1 for place, name in enumerate(header) if name), default=0)
    keys, is_told = [name.casefold() for name in header], False
    empty: list[int] = []  # a spreadsheet saves empty rows below its table, which are none of it
    for block in chain([[]], blocks):
        rows = []
        for number, cells in block:
            cells = [cell.strip() for cell in cells]
            if any(cells[width:]) and len(cells) > len(header) and source.kind == "text":
                source.refuse_row(
                    number,
                    f"there are {len(cells)} fields, but the header (line {line}) has "
                    f"{len(header)}. Put double quotes round any text that holds the delimiter",
                )
                continue
            if any(cells[width:]) and not is_told:
                is_told, value = True, next(filter(None, cells[width:]))
                log.warning(
                    f"{source.path}, line {number}: {quoted(value)} is in a column without a name, "
                    "and such columns are not read. If it is a part of the text, move it there"
                )
            cells = cells[:width] + [""] * (width - len(cells))
            if not any(cells) and (len(header) > 1 or source.kind == "xlsx"):
                if source.kind == "text" and not names.needs_label:
                    empty.append(number)
            # Files that were joined end to end repeat their header.
            elif width < 2 or [cell.casefold() for cell in cells] != keys[:width]:
                rows += [*(Row(gap, [""] * width) for gap in empty), Row(number, cells)]
                empty.clear()
        yield Table(source.path, line, header[:width], rows)


def _json(source: Source) -> Iterator[Table]:
    """Of JSON Lines, of objects one after another, or of one array."""
    if not (has_lines := bool(re.fullmatch(r'\{\s*".*\}[\s,]*|//.*', first_line(source)))):
        source.read_all()
    while source.peek(1):
        first, text = source.taken + 1, "".join(source.take()).rstrip()
        yield table_of_records(source.path, _objects(source, first, text, has_lines))


def _objects(
    source: Source, line: int, text: str, has_lines: bool
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each with its line. `text` begins at `line`; with `has_lines`, a bad one can be skipped."""
    position, counted, decoder = 0, 0, json.JSONDecoder()
    if re.match(r"\s*\[\s*[{\]]", text) and text.endswith("]"):
        position, text = text.index("[") + 1, text[:-1]
    while (gap := _BETWEEN_RECORDS.match(text, position)) and gap.end() < len(text):
        line, counted = line + text.count("\n", counted, gap.end()), gap.end()
        # An error counts the lines before it, which would be slow for each of many in one text.
        end = text.find("\n", gap.end()) + 1 if has_lines and source.skipped is not None else 0
        start, piece = (gap.end(), text[gap.end() : end]) if end else (0, text)
        try:
            record, position = decoder.raw_decode(piece, gap.end() - start)
            position += start
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too long or too deeply nested")
            problem = f"this is not JSON ({cause}), or not one whole JSON object. Write one a line"
            if not has_lines:
                raise source.error(line, problem) from None
            source.refuse_row(line, problem)
            position = end or len(text)
        else:
            if isinstance(record, dict):
                yield line, record
            else:
                source.refuse_row(line, 'each line must be an object, such as {"text": ...}')


@contextmanager
def _library(source: Source, name: str) -> Iterator[Any]:
    """Import an optional reader, and turn its errors into ours."""
    try:
        yield import_module(name)
    except ImportError:
        raise DataError(
            f"{source.path} is {source.kind}, which needs {name.split('.')[0]}: install bitlean "
            'with its data extra (in its checkout, pip install ".[data]")'
        ) from None
    except DataError:
        raise
    except Exception as error:  # each library has many of its own
        raise DataError(
            f"cannot read {source.path} as {source.kind} ({error}). It must be a whole file, not a "
            "pipe; unpack a zip archive, and save any other workbook as xlsx or CSV"
        ) from error


def _parquet(source: Source) -> Iterator[Table]:
    with _library(source, "pyarrow.parquet") as parquet:
        file = parquet.ParquetFile(source.file, buffer_size=2**20, pre_buffer=False)
        table, count, size = Table(source.path, 1, file.schema_arrow.names, []), 0, 0
        yield table
        # Fewer rows at once, if they are long.
        stored = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
        rows = min(2**18 * file.metadata.num_rows // (stored + 1) + 1, _ROWS_AT_ONCE)
        for batch in file.iter_batches(rows, use_threads=False):
            if source.whole:
                source.check_size(size := size + batch.nbytes)
            cells = zip(*(column.to_pylist() for column in batch.columns), strict=True)
            yield replace(table, rows=[Row(n, list(c)) for n, c in enumerate(cells, count + 1)])
            count += len(batch)


def _workbook(source: Source, names: ColumnNames) -> Iterator[Table]:
    """Of the visible sheet with the likeliest header."""
    with _library(source, "openpyxl") as openpyxl:
        source.check_size(sum(part.file_size for part in ZipFile(source.file).infolist()))
        unescape = import_module("openpyxl.utils.escape").unescape

        def text(value: Any) -> str:
            value = str(value).lower() if isinstance(value, bool) else value
            return "" if value is None else re.sub("\r\n?", "\n", unescape(str(value))).strip()

        def rows(sheet: Any) -> Iterator[Row]:
            sheet.reset_dimensions()  # some writers state them wrongly
            return (Row(n, list(map(text, cells))) for n, cells in enumerate(sheet.values, 1))

        book = openpyxl.load_workbook(source.file, read_only=True, data_only=True)
        sheets = {s: list(islice(rows(s), PREVIEW)) for s in book if s.sheet_state == "visible"}
        sheets = {s: first for s, first in sheets.items() if any(any(row.cells) for row in first)}
        if not sheets:
            return
        sheet = max(sheets, key=lambda sheet: find_header(sheets[sheet], names)[0][0])
        if others := [other.title for other in sheets if other is not sheet]:
            log.warning(f"{source.path}: the sheet {sheet.title!r} is read, not {listed(others)}")
        _, index = find_header(first := sheets[sheet], names)
        body = islice(rows(sheet), index + 1, None)
        blocks = iter(lambda: list(islice(body, _ROWS_AT_ONCE)), [])
        yield from _under_header(source, names, first, index, blocks)
