"""Reading a table of texts some rows at a time. It need not have labels."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path

from bitlean.cli import tables
from bitlean.cli.messages import UserError
from bitlean.cli.tables import Table, column_key
from bitlean.cli.text_files import MAX_BYTES

_NO_DELIMITER = "\x1f"  # for a table of one column
_MAX_QUOTED_FIELD = 2**21  # characters on several lines


def stream_tables(
    path: Path, chunks: Iterator[list[str]], has_text: Callable[[list[str]], bool]
) -> Iterator[Table]:
    """`has_text` tells if column keys include a text's. In JSON, the columns may vary."""
    lines: list[str] = []
    first = ""
    while (
        len(lines) < 4 * tables.HEADER_WITHIN
        and not _is_json_line(first)
        and (chunk := next(chunks, None))
    ):
        lines += chunk
        first = next((line.strip() for line in lines if line.strip()), "")

    if _is_json_line(first):
        count = 0
        for chunk in chain([lines], chunks):
            yield tables.read_json(path, "\n".join(chunk), count + 1)
            count += len(chunk)
    elif not first or first.startswith("```") or tables.is_json(path, lines):
        yield tables.parse_table(path, _all_lines(path, chain([lines], chunks)), has_text)
    else:
        index, delimiter, columns = _find_header(lines, has_text)
        count = index + 1
        for chunk in _whole_records(chain([lines[count:]], chunks), delimiter):
            yield tables.read_rows(path, chunk, count + 1, index, delimiter, columns)
            count += len(chunk)


def _is_json_line(line: str) -> bool:
    return bool(re.fullmatch(r'\{\s*".*\}[\s,]*', line))


def _find_header(
    lines: list[str], has_text: Callable[[list[str]], bool]
) -> tuple[int, str, list[str]]:
    """One known word is weak evidence, so a line of the table's width is never skipped for it."""
    top = next(number for number, line in enumerate(lines) if line.strip())
    name = lines[top].strip().strip('"')
    if not re.search(f"[{tables.DELIMITERS}]", name) and has_text([column_key(name)]):
        return top, _NO_DELIMITER, [name]
    index, delimiter, columns = tables.find_header(lines, lambda keys: 2 * has_text(keys))
    for earlier, line in enumerate(lines[:index]):
        names = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]
        if len(names) == len(columns) and sum(map(bool, names)) >= max(
            2, sum(map(bool, columns)) - 1
        ):
            return earlier, delimiter, names
    return index, delimiter, columns


def _all_lines(path: Path, chunks: Iterable[list[str]]) -> list[str]:
    lines, size = [], 0
    for chunk in chunks:
        lines += chunk
        if (size := size + sum(map(len, chunk))) > MAX_BYTES:
            raise UserError(f"{path} is too large to read whole: save it as JSON Lines or CSV")
    return lines


def _whole_records(chunks: Iterable[list[str]], delimiter: str) -> Iterator[list[str]]:
    """Regroup lines so that no group ends in a quoted field, unless that never seems to end."""
    mark, opened = re.escape(delimiter), ' *"(?:[^"]|"")*+'
    ends_in_quotes = re.compile(f'(?:(?:{opened}"|(?! *"))[^{mark}]*+{mark})*+{opened}')
    held: list[str] = []
    is_quoted = False
    for chunk in chunks:
        end = 0
        for line in chunk:
            held.append(line)
            if '"' in line:
                is_quoted = bool(ends_in_quotes.fullmatch('"' * is_quoted + line))
            end = end if is_quoted else len(held)
        if not end and sum(map(len, held)) > _MAX_QUOTED_FIELD:
            end, is_quoted = len(held), False
        yield held[:end]
        held = held[end:]
    yield held
