"""Reading CSV, TSV and JSON Lines as people save them. The content decides, not the extension."""

import csv
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bitlean.cli.messages import UserError
from bitlean.cli.text_files import MAX_BYTES, read_text

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")

DELIMITERS = "\t,;|"
HEADER_WITHIN = 50  # lines
_QUOTED_FIELD = re.compile(r' *"((?:[^"]|"")*+)" *')
_BETWEEN_RECORDS = re.compile(r"[\s,]*")

HeaderScore = Callable[[list[str]], int]


class Row(NamedTuple):
    line: int
    cells: list[Any]  # one per column: text, or any JSON value


@dataclass(frozen=True)
class Table:
    path: Path
    header_line: int
    columns: list[str]
    rows: list[Row]

    def error(self, line: int, message: str) -> UserError:
        return _error(self.path, line, message)


def column_key(name: str) -> str:
    """What is left of a column's name when case, spaces and punctuation are ignored."""
    return re.sub(r"[\W_]", "", name.casefold()) or name.strip()


def read_table(path: Path, header_score: HeaderScore, encoding: str | None = None) -> Table:
    """Read a table. `header_score` counts the roles, up to 2, that a line's column keys fill."""
    return parse_table(path, read_text(path, encoding).split("\n"), header_score)


def is_json(path: Path, lines: list[str]) -> bool:
    return path.suffix.lower() in JSON_SUFFIXES or starts_like_json(lines)


def parse_table(path: Path, lines: list[str], header_score: HeaderScore) -> Table:
    filled = [index for index, line in enumerate(lines) if line.strip()]
    if not filled:
        raise UserError(f"{path} is empty: it needs a header and at least one row")
    if lines[filled[0]].startswith("```") and lines[filled[-1]].strip() == "```":
        lines[filled[0]] = lines[filled[-1]] = ""  # copied with its Markdown fence

    if is_json(path, lines):
        table = read_json(path, "\n".join(lines))
    else:
        header = find_header(lines, header_score)
        table = read_rows(path, lines[header[0] + 1 :], header[0] + 2, *header)
        table.rows[:] = filter(_width, table.rows)
    if not table.rows:
        raise UserError(f"{path} has no rows of data: add some")
    return table


def _error(path: Path, line: int, message: str) -> UserError:
    return UserError(f"{path}, line {line}: {message}")


def starts_like_json(lines: list[str]) -> bool:
    return bool(re.match(r'\s*(\[\s*)?\{\s*"', "".join(lines[:HEADER_WITHIN])))


def read_json(path: Path, text: str, first_line: int = 1) -> Table:
    records = list(_json_records(path, text, first_line))
    names: dict[str, str] = {}
    for _, record in records:
        for name in record:
            names.setdefault(name.strip().casefold(), name.strip())
    rows = []
    for line, record in records:
        cells = {name.strip().casefold(): value for name, value in record.items()}
        rows.append(Row(line, [cells.get(key) for key in names]))
    return Table(path, records[0][0] if records else 1, list(names.values()), rows)


def _json_records(path: Path, text: str, line: int) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield the objects of JSON Lines, or of one JSON array, each after its line number."""
    text = text.rstrip()
    position = len(text) - len(text.lstrip())
    if re.match(r"\s*\[\s*\{", text) and text.endswith("]"):
        position, text = position + 1, text[:-1]
    decoder = json.JSONDecoder()
    counted_to = 0
    while (gap := _BETWEEN_RECORDS.match(text, position)) and gap.end() < len(text):
        line += text.count("\n", counted_to, gap.end())
        counted_to = gap.end()
        try:
            record, position = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "too long or too deeply nested")
            raise _error(
                path, line, f"this is not JSON ({cause}). Write one object per line"
            ) from None
        if not isinstance(record, dict):
            raise _error(
                path, line, 'each line must be an object, such as {"text": ..., "label": ...}'
            )
        yield line, record


def read_rows(
    path: Path,
    lines: list[str],
    first_line: int,
    header_index: int,
    delimiter: str,
    columns: list[str],
) -> Table:
    """Blank lines are left out, and rows of empty cells kept."""
    while columns and not columns[-1]:
        columns.pop()
    body = [Row(number, [line]) for number, line in enumerate(lines, first_line)]

    if delimiter == "\t":
        rows = _parse_tabs(path, body, len(columns))
    else:
        rows = _parse_quoted(path, body, delimiter)

    for row in rows:
        if _width(row) > len(columns):
            raise _error(
                path,
                row.line,
                f"there are {_width(row)} fields, but the header (line {header_index + 1}) has "
                f"{len(columns)}. Put double quotes round any text that holds {delimiter!r}",
            )
        cells = [cell.strip() for cell in row.cells[: len(columns)]]
        row.cells[:] = cells + [""] * (len(columns) - len(cells))
    # Files that were joined end to end repeat their header.
    keys = [column.casefold() for column in columns]
    rows = [row for row in rows if not keys[1:] or list(map(str.casefold, row.cells)) != keys]
    return Table(path, header_index + 1, columns, rows)


def find_header(lines: list[str], header_score: HeaderScore) -> tuple[int, str, list[str]]:
    csv.field_size_limit(MAX_BYTES)
    candidates = []
    for delimiter in DELIMITERS:
        split = [
            [
                cell.strip()
                for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            ]
            for line in lines[: 4 * HEADER_WITHIN]
        ]
        for index, names in enumerate(split[:HEADER_WITHIN]):
            count = sum(map(bool, names))
            score = header_score(list(map(column_key, names))) if count > 1 else 0
            # One known word may also be a title's or a row's. Titles come first, so take the last.
            if score == 1 and not _stands_like_a_header(split, index):
                score = 0
            rank = (score, min(count, 2), index if score == 1 else -index, count)
            candidates.append((rank, (index, delimiter, names)))
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _stands_like_a_header(split: list[list[str]], index: int) -> bool:
    """Rows follow it at once, and none of its cells recurs in its column, as a label would."""
    names, following = split[index], split[index + 1 : index + 2]
    others = (row for row in split if row != names)
    recurs = any(a and a == b for row in others for a, b in zip(names, row, strict=False))
    return bool(following and any(following[0])) and not recurs


def _width(row: Row) -> int:
    """The number of fields up to the last that holds anything."""
    return max((index + 1 for index, cell in enumerate(row.cells) if cell.strip()), default=0)


def _parse_tabs(path: Path, body: list[Row], width: int) -> list[Row]:
    """Many a TSV has no quoting, and one stray quote must not swallow the lines that follow."""
    plain = [Row(line, text.split("\t")) for line, (text,) in body if text.strip(" ")]
    if not all(len(row.cells) >= width >= _width(row) for row in plain if _width(row)):
        with suppress(UserError):
            quoted = _parse_quoted(path, body, "\t")
            if not any("\t" in cell and "\n" in cell for row in quoted for cell in row.cells):
                return quoted
    return _without_field_quotes(plain)


def _without_field_quotes(rows: list[Row]) -> list[Row]:
    """Undo CSV quoting, if that explains every quote in the file."""
    if not all(_QUOTED_FIELD.fullmatch(c) for row in rows for c in row.cells if '"' in c):
        return rows
    for row in rows:
        row.cells[:] = [c.strip()[1:-1].replace('""', '"') if '"' in c else c for c in row.cells]
    return rows


def _parse_quoted(path: Path, body: list[Row], delimiter: str) -> list[Row]:
    lines = (text + "\n" for _, (text,) in body)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = []
    while reader.line_num < len(body):
        line = body[reader.line_num].line
        try:
            rows.append(Row(line, next(reader)))
        except csv.Error:
            raise _error(
                path,
                line,
                "a field opens with a double quote and does not end with one. Put double quotes "
                'round the whole field, and write those inside it as ""',
            ) from None
    return [row for row in rows if body[row.line - body[0].line].cells[0].strip(" ")]
