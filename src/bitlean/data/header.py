"""Finding the row that names the columns, below any titles."""

import re

from bitlean.data.columns import ColumnNames
from bitlean.data.table import Row

HEADER_WITHIN = 50  # rows
PREVIEW = 4 * HEADER_WITHIN


def find_header(rows: list[Row], names: ColumnNames) -> tuple[tuple[float, ...], int]:
    """How much the likeliest of these first rows is like a header, and its index."""
    filled, ranks = [sum(map(bool, row.cells)) for row in rows], [((-1.0, 0, 0, 0), 0)]
    for index, (line, cells) in enumerate(rows[:HEADER_WITHIN]):
        if not (count := filled[index]):
            continue
        evidence: float = names.evidence(cells) if count > 1 or not names.needs_label else 0
        if evidence and any(filled[:index]):
            # A known word may also be a row's. It then recurs, or has rows like its own above it.
            below = [other for _, other in rows[index + 1 :] if any(other) and other != cells]
            recurs = any(a and a == b for row in below for a, b in zip(cells, row, strict=False))
            texts = sum(any(row) and not re.search("^#|:", row[0]) for _, row in rows[:index])
            follows = filled[index - 1] and count in (1, filled[index - 1])
            is_row = evidence < 2 if count > 1 else texts > 1
            if (recurs and evidence < 3) or (is_row and follows):
                evidence = 0
            elif count == 1 or 2 * sum(len(row) > 1 for row in below) < max(len(below), 1):
                evidence = 1
        if evidence and not any(filled[index + 1 : index + 2]):
            evidence -= 0.5  # as a title stands apart
        ranks.append(((evidence, count > 1 or evidence > 1, -line, len(cells)), index))
    return max(ranks)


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
