"""Finding the text and label columns of a table."""

from functools import partial
from typing import NamedTuple

from bitlean.cli.messages import listed
from bitlean.cli.tables import Table, column_key

# As column keys, the likeliest first.
_TEXTS = [
    *("text", "sentence", "review", "reviewtext", "content", "comment", "commenttext", "message"),
    *("tweet", "body", "document", "utterance", "description", "input", "question", "query"),
    "title",
]
_PAIRS = [
    *((f"{stem}1", f"{stem}2") for stem in ("text", "sentence", "question")),
    *((f"{stem}a", f"{stem}b") for stem in ("text", "sentence")),
    ("text", "textpair"),
    ("premise", "hypothesis"),
    *(
        (first, second)
        for first in ("question", "query")
        for second in ("sentence", "passage", "document")
    ),
]
_ASKING_PAIRS = [("question", "context"), ("question", "text"), ("query", "text")]
_LABELS = [
    *("label", "labels", "goldlabel", "class", "target", "category", "sentiment", "intent"),
    *("topic", "emotion", "isduplicate", "y"),
]
_ROW_NUMBERS = ("", "id", "idx", "index", "unnamed0")


class ColumnNames(NamedTuple):
    """The columns that the user named; the others are found."""

    text: str | None = None
    text_pair: str | None = None
    label: str | None = None

    def has_text(self, keys: list[str]) -> bool:
        texts = [column_key(self.text)] if self.text else _TEXTS + [pair[0] for pair in _PAIRS]
        return any(key in texts for key in keys)

    def header_score(self, keys: list[str]) -> int:
        labels = [column_key(self.label)] if self.label else _LABELS
        return self.has_text(keys) + any(key in labels for key in keys)


class Columns(NamedTuple):
    texts: tuple[int, ...]  # one, or two for pairs
    label: int


def find_columns(table: Table, named: ColumnNames) -> Columns:
    texts, label = _find(table, named, _PAIRS, needs_label=True)
    assert label is not None
    return Columns(texts, label)


def find_text_columns(table: Table, named: ColumnNames, pairs: bool) -> tuple[int, ...]:
    """For a table that need not have labels."""
    known = [*_PAIRS, *_ASKING_PAIRS] if pairs else []
    return _find(table, named, known, needs_label=False)[0]


def find_column(table: Table, name: str, is_given: bool = True) -> int:
    # Only a name that the user gave can tell "label" from "Label".
    exact = [i for i, column in enumerate(table.columns) if column == name and is_given]
    alike = [i for i, column in enumerate(table.columns) if column_key(column) == column_key(name)]
    if not alike:
        raise _column_error(table, f"there is no column {name!r}", "Name one of them")
    if len(exact or alike) > 1:
        raise _column_error(table, f"more than one column is called {name!r}", "Rename all but one")
    return (exact or alike)[0]


def _column_error(table: Table, problem: str, remedy: str) -> Exception:
    found = f"the columns are {listed(table.columns, limit=20)}"
    return table.error(table.header_line, f"{problem}; {found}. {remedy}")


def _find(
    table: Table, named: ColumnNames, pairs: list[tuple[str, str]], needs_label: bool
) -> tuple[tuple[int, ...], int | None]:
    keys = [column_key(name) for name in table.columns]

    fail = partial(_column_error, table)

    def position(name: str) -> int:
        return find_column(table, name, is_given=name in named)

    text, text_pair, label = (None if name is None else position(name) for name in named)
    given = [index for index in (text, text_pair, label) if index is not None]
    if len(set(given)) < len(given):
        raise fail("one column is named for two purposes", "Name different ones")
    free = [key for index, key in enumerate(keys) if index not in given]

    if label is None:
        label = next((position(key) for key in _LABELS if key in free), None)
    if text is None and text_pair is None:
        pair = next((pair for pair in pairs if set(pair) <= set(free)), None)
        text, text_pair = map(position, pair) if pair else (None, None)
    if text is None:
        text = next((position(key) for key in _TEXTS if key in free), None)

    # With one of the two known, a single other column can only be the other.
    taken = (text, text_pair, label)
    rest = [
        index for index, key in enumerate(keys) if index not in taken and key not in _ROW_NUMBERS
    ]
    lacks_label = needs_label and label is None
    if len(rest) == 1 and len(keys) > 1 and (text is None) != lacks_label:
        text, label = (rest[0], label) if text is None else (text, rest[0])
    if text is None or (needs_label and label is None):
        missing = ["text"] * (text is None) + ["label"] * lacks_label
        flags = " and ".join(f"--{name}-column" for name in missing)
        raise fail(
            f"cannot tell which column holds the {' or the '.join(missing)}",
            f"Choose with {flags}, or add a header if this line is none",
        )
    return (text,) if text_pair is None else (text, text_pair), label
