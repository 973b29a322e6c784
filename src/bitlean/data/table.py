"""Rows under named columns, whichever format they come from."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bitlean.data.messages import RowError

SURROGATE = re.compile("[\ud800-\udfff]")


class Row(NamedTuple):
    line: int
    cells: list[Any]  # text, or any value of JSON, Parquet or a workbook


@dataclass(frozen=True)
class Table:
    """Some or all of a file's rows. `unit` is what messages count them in."""

    path: Path | str
    header_line: int
    columns: list[str]
    rows: list[Row]
    unit: str = "line"

    def place(self, line: int) -> str:
        return f"{self.path}, {self.unit} {line}"

    def error(self, line: int, message: str) -> RowError:
        return RowError(f"{self.place(line)}: {message}", line)

    def text(self, row: Row, column: int) -> str:
        return self.text_of(row.cells[column], row.line, column)

    def filled(self, row: Row, column: int) -> str:
        """The cell's text, which must not be empty."""
        if not (text := self.text(row, column)):
            name = self.columns[column]
            raise self.error(row.line, f"{name!r} is empty. Fill it in or delete the row")
        return text

    def text_of(self, value: Any, line: int, column: int) -> str:
        """A cell's value, trimmed and normalized; that of a missing one is empty."""
        name = self.columns[column]
        if isinstance(value, list | dict | bytes):
            held = "bytes" if isinstance(value, bytes) else "several values"
            raise self.error(line, f"{name!r} holds {held}. Give one text or number")
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        text = str(value).lower() if isinstance(value, bool) else str(value)
        if SURROGATE.search(text):
            raise self.error(line, f"{name!r} holds half of a \\u escape pair. Mend it")
        # NUL pads fixed-width exports, and no-break spaces come with text copied from the web.
        return unicodedata.normalize("NFC", text).replace("\0", "").replace("\xa0", " ").strip()


def table_of_records(
    path: Path | str, records: Iterable[tuple[int, Mapping[str, Any]]], unit: str = "line"
) -> Table:
    """Keys match in any case, and a record may lack some."""
    kept, columns = [], dict[str, str]()
    for line, record in records:
        keys = [name.strip().casefold() for name in record]
        keys = keys if len(set(keys)) == len(keys) else list(record)
        for key, name in zip(keys, record, strict=True):
            columns.setdefault(key, name.strip())
        kept.append((line, dict(zip(keys, record.values(), strict=True))))
    rows = [Row(line, list(map(record.get, columns))) for line, record in kept]
    return Table(path, rows[0].line if rows else 1, list(columns.values()), rows, unit)
