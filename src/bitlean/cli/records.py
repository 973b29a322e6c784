"""Writing predictions as JSON Lines or CSV, in UTF-8."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

Record = dict[str, Any]

_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r]")
# Numbers, dates, times and truth values, which a spreadsheet would rewrite.
_VALUE = re.compile(r"\s*([$€£(]?[.,]?\d[\d\s.,:/%eE+)-]*|true|false)\s*", re.IGNORECASE)
_SMALL_INTEGER = re.compile(r"0|-?[1-9]\d{0,8}")  # shown as it is written
_NO_ENTITY = dict.fromkeys(("entity", "label", "start", "end", "score"), "")


def _rounded(value: Any) -> Any:
    """Scores are float32, so more digits would be noise."""
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_rounded, value))
    return float(f"{value:.6g}") if isinstance(value, float) else value


def write_json_lines(file: BinaryIO, records: list[Record]) -> None:
    text = "".join(json.dumps(_rounded(record), ensure_ascii=False) + "\n" for record in records)
    # Some readers split lines at these too.
    file.write(
        re.sub("[\x85\u2028\u2029]", lambda match: json.dumps(match[0])[1:-1], text).encode()
    )


class CsvWriter:
    """A row for each record, or for each of its entities. Excel needs the byte order mark."""

    def __init__(self, marked: bool, delimiter: str) -> None:
        self._delimiter = delimiter
        self._start: str | None = "\ufeff" if marked else ""

    def write_header(self, file: BinaryIO, example: Record) -> None:
        if self._start is not None:
            file.write(self._start.encode())
            self._write_rows(file, [next(_flat(_rounded(example)))])
            self._start = None

    def write(self, file: BinaryIO, records: list[Record]) -> None:
        self.write_header(file, records[0])
        rows = (row for record in records for row in _flat(_rounded(record)))
        self._write_rows(file, (map(self._as_cell, row.values()) for row in rows))

    def _write_rows(self, file: BinaryIO, rows: Iterable[Iterable[Any]]) -> None:
        csv.writer(text := io.StringIO(), delimiter=self._delimiter).writerows(rows)
        file.write(text.getvalue().encode())

    def _as_cell(self, value: Any) -> Any:
        """An apostrophe tells a spreadsheet that what follows is text."""
        if isinstance(value, float) and self._delimiter == ";":
            return str(value).replace(".", ",")
        if not isinstance(value, str) or _SMALL_INTEGER.fullmatch(value):
            return value
        return f"'{value}" if _FORMULA.match(value) or _VALUE.fullmatch(value) else value


def _flat(record: Record) -> Iterator[Record]:
    scores, entities = record.pop("scores", {}), record.pop("entities", None)
    if entities is None:
        given = {"labels": "|".join(record.pop("labels"))} if "labels" in record else {}
        each = {f"score_{label}": score for label, score in scores.items() if len(scores) > 1}
        yield record | each | given
    elif not entities:
        yield record | _NO_ENTITY
    for entity in entities or ():
        yield record | _NO_ENTITY | {"entity": entity.pop("text")} | entity
