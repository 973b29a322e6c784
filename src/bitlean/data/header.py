"""Finding the row that names the columns, below any titles."""

import re
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from bitlean.data.columns import ColumnNames
from bitlean.data.table import Row

HEADER_WITHIN = 50  # rows
PREVIEW = 4 * HEADER_WITHIN

Key = TypeVar("Key")


class Rank(NamedTuple):
    """The higher, the more a row is like a header."""

    evidence: float
    has_columns: bool
    earliness: int
    width: int


def find_header(readings: dict[Key, list[Row]], names: ColumnNames) -> tuple[Key, int, Rank]:
    """Of a file's first rows by each delimiter, or of each sheet's: the best, and its header."""
    found = ((key, *ranked) for key, rows in readings.items() for ranked in _ranks(rows, names))
    return max(found, key=lambda candidate: candidate[2])


def _ranks(rows: list[Row], names: ColumnNames) -> Iterator[tuple[int, Rank]]:
    filled = [sum(map(bool, row.cells)) for row in rows]
    for index, (line, cells) in enumerate(rows[:HEADER_WITHIN]):
        count, above = filled[index], sum(map(bool, filled[:index]))
        evidence: float = names.evidence(cells) if count > names.needs_label else 0
        below = [row.cells for row in rows[index + 1 :] if any(row.cells) and row.cells != cells]
        if evidence and above:
            # A known word may also be a row's. It then recurs, or has rows like its own above it.
            recurs = any(a and a == b for row in below for a, b in zip(cells, row, strict=False))
            follows_row = (
                filled[index - 1] == count if count > 1 else filled[index - 1] and above > 1
            )
            if (recurs and evidence < 3) or (follows_row and (evidence < 2 or count == 1)):
                evidence = 0
            elif count == 1 or 2 * sum(len(row) > 1 for row in below) <= len(below):
                evidence = 1
        if evidence and not any(filled[index + 1 : index + 2]):
            evidence -= 0.5  # as a title stands apart
        yield index, Rank(evidence, count > 1, -line if count else -len(rows) * 9, len(cells))


def lacks_header(header: list[str], rows: list[Row], names: ColumnNames) -> bool:
    """Whether its one known word is rather the label of a first row, as "question" may be."""
    known = [index for index, name in enumerate(header) if names.evidence([name])]
    if len(known) != 1 or sum(map(bool, header)) < 2:
        return False
    if names.is_given(word := header[known[0]]) or not names.has_text([word]):
        return False
    values = [cell for row in rows if row.cells != header for cell in row.cells[known[0] :][:1]]
    are_words = bool(values) and all(re.fullmatch(r"[A-Za-z_-]{1,30}", cell) for cell in values)
    return are_words and (word in values or any(len(name.split()) > 2 for name in header))
