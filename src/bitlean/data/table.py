"""Rows under named columns, whichever format they come from."""

import math
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bitlean.data.messages import DataError

SURROGATE = re.compile("[\ud800-\udfff]")


class Row(NamedTuple):
    line: int
    cells: list[Any]  # text, or any value of JSON, Parquet or a workbook


@dataclass(frozen=True)
class Table:
    path: Path
    header_line: int
    columns: list[str]
    rows: list[Row]

    def error(self, line: int, message: str) -> DataError:
        return DataError(f"{self.path}, line {line}: {message}")

    def text(self, row: Row, column: int) -> str:
        value, name = row.cells[column], self.columns[column]
        if isinstance(value, list | dict | bytes):
            held = "bytes" if isinstance(value, bytes) else "several values"
            raise self.error(row.line, f"{name!r} holds {held}. Give one text or number")
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        text = str(value).lower() if isinstance(value, bool) else str(value)
        if SURROGATE.search(text):
            raise self.error(row.line, f"{name!r} holds half of a \\u escape pair. Mend it")
        # NUL pads fixed-width exports, and no-break spaces come with text copied from the web.
        return unicodedata.normalize("NFC", text).replace("\0", "").replace("\xa0", " ").strip()
