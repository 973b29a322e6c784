"""Texts, each with any number of labels: in a list, in one cell, or a column for each."""

import re
from collections.abc import Callable

from bitlean.data.cells import Spellings, in_order, label_key, list_in, plain_label, truth_of
from bitlean.data.classes import text_columns
from bitlean.data.columns import (
    LABELS,
    ROW_NUMBERS,
    ColumnNames,
    Columns,
    column_key,
    find_column,
    find_columns,
    find_text_columns,
)
from bitlean.data.dataset import Example, Rows, names_for
from bitlean.data.given import Given
from bitlean.data.messages import DataError, listed, log, quoted
from bitlean.data.table import Row, Table

LABEL_LISTS = ("labels", "tags", "categories", "topics", "genres", "classes", "intents")
_SEPARATORS = "|\n;,"  # a label may hold a later one
_MOST_LABELS = 2**16


def read_label_sets(given: Given, trained: Rows | None) -> Rows:
    table = given.table(named := names_for(given, trained, *LABEL_LISTS))
    known = trained.labels if trained else []
    if flags := flag_columns(table, named, known):
        texts = find_text_columns(table, named._replace(label=None), pairs=True, taken=flags)
        columns, labels_of = Columns(texts, flags[0]), _from_flags(table, flags)
    else:
        columns = find_columns(table, named, LABEL_LISTS)
        labels_of = _from_cell(table, columns.label, known)

    def example_of(row: Row) -> Example:
        labels = [plain_label(table, row.line, label) for label in labels_of(row) if label]
        return Example(tuple(table.filled(row, i) for i in columns.texts), labels, row.line)

    examples = given.parsed(table.rows, example_of)
    names = text_columns(
        table, columns, len(examples), trained, "a column per label" if flags else None
    )
    spellings = Spellings((x for e in examples for x in e.label), known or None)
    examples = given.parsed(
        examples,
        lambda e: e._replace(label=sorted({spellings.usual(table, e.line, x) for x in e.label})),
    )
    if trained:
        return Rows(examples, trained.labels, names)
    unused = (plain_label(table, table.header_line, table.columns[index]) for index in flags)
    labels = in_order([*(label for example in examples for label in example.label), *unused])
    if not 1 < len(labels) <= _MOST_LABELS:
        raise DataError(
            f"{table.path} has {len(labels):,} labels, and multi-label needs from 2 to "
            f"{_MOST_LABELS:,}. Separate them with commas, or choose others with --label-column"
        )
    if all(len(example.label) == 1 for example in examples):
        log.warning(
            f"{table.path}: each row has one label, such as {quoted(examples[0].label[0])}. "
            "Separate several with commas, or use --task classification"
        )
    log.info(f"{len(labels)} labels: {listed(labels)}")
    return Rows(examples, labels, names)


def flag_columns(table: Table, named: ColumnNames, known: list[str]) -> list[int]:
    """Those of a table that has a column for each label."""
    keys = [column_key(name) for name in table.columns]
    if named.label:
        names = [] if column_key(named.label) in keys else named.label.split(",")
        return [find_column(table, name.strip()) for name in names if names[1:]]
    if known and {*map(column_key, known)} <= {*keys}:
        return [find_column(table, name) for name in known]
    found = []
    for index, key in enumerate(keys):
        cells = [row.cells[index] for row in table.rows if row.cells[index] not in (None, "")]
        flags = sum(truth_of(str(cell)) is not None for cell in cells)
        if 2 * flags > len(cells) and key not in ROW_NUMBERS:
            found.append(index)
    others = {key for index, key in enumerate(keys) if index not in found}
    return found if found[1:] and others.isdisjoint([*LABELS[:2], *LABEL_LISTS]) else []


def _from_flags(table: Table, flags: list[int]) -> Callable[[Row], list[str]]:
    """What reads a row's labels from a column for each."""

    def is_set(row: Row, index: int) -> bool:
        if (truth := truth_of(cell := table.text(row, index) or "0")) is None:
            raise table.error(
                row.line,
                f"{table.columns[index]!r} holds {quoted(cell)}, and a label's column holds 1 or "
                "0. Correct it, or name the labels' columns, as in --label-column a,b",
            )
        return truth

    return lambda row: [table.columns[index] for index in flags if is_set(row, index)]


def _from_cell(table: Table, column: int, known: list[str]) -> Callable[[Row], list[str]]:
    """What reads a row's labels from one cell, by the separator that the column uses."""
    cells = [row.cells[column] for row in table.rows]
    typed = {cell.strip() for cell in cells if isinstance(cell, str)}
    mark = next((mark for mark in _SEPARATORS if any(mark in cell for cell in typed)), ",")
    parts = {part.strip() for cell in typed for part in cell.split(mark)}
    alone = {label_key(label) for label in known or parts}
    is_multi_hot = _are_multi_hot(cells)

    def pieces(part: str) -> list[str]:
        """Another separator counts only between labels that also occur without it."""
        if not (known and label_key(part) in alone):
            for others in (r"\s*[|;,]\s*", r"[\s|;,]+"):
                some = re.split(others, part)
                if some[1:] and all(label_key(piece) in alone for piece in some):
                    return some
        return [part]

    def labels_of(row: Row) -> list[str]:
        if (items := list_in(table, row, column)) is not None:
            if is_multi_hot:
                return [str(place) for place, item in enumerate(items) if truth_of(item)]
            return items
        if label_key(text := table.text(row, column)) in alone and mark in text:
            return [text]
        return [label for part in text.split(mark) for label in pieces(part.strip())]

    return labels_of


def _are_multi_hot(cells: list[object]) -> bool:
    """Lists of one length, of ones and zeros, that cannot be lists of the labels 0 and 1."""
    lists = [re.findall(r"[\w.]+", text.casefold()) for text in {*map(str, cells)} - {"None", ""}]
    are_flags = all(
        truth_of(item) is not None and item not in "xyn" for items in lists for item in items
    )
    has_repeat = any(len({*items}) < len(items) or items[:1] > items[1:2] for items in lists)
    return are_flags and len({*map(len, lists)}) == 1 and len(lists[0]) > 1 and has_repeat
