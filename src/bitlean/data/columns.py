"""Finding the text and label columns of a table."""

import re
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from bitlean.data.messages import DataError, listed, log
from bitlean.data.table import Table

COLUMNS_KEY = "bitlean_text_columns"  # in a fine-tuned model's config.json

# As column keys, the likeliest first.
_TEXTS = [
    *("text", "sentence", "review", "reviewtext", "content", "comment", "commenttext", "message"),
    *("tweet", "body", "document", "utterance", "description", "input", "question", "query"),
    "title",
]
PAIRS = [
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
_TEXTS_OR_PAIRS = [*_TEXTS, *(first for first, _ in PAIRS)]
_ASKING_PAIRS = [("question", "context"), ("question", "text"), ("query", "text")]
LABELS = [
    *("label", "labels", "goldlabel", "class", "target", "category", "sentiment", "intent"),
    *("topic", "emotion", "isduplicate", "y"),
]
SCORES = ("score", "similarity", "relevance", "rating", "stars", "value", "price")
ROW_NUMBERS = ("", "id", "idx", "index", "unnamed0", "indexlevel0")
_MAX_NAME = 1000  # characters


def column_key(name: str) -> str:
    """What is left of a column's name when case, spaces and punctuation are ignored."""
    return re.sub(r"[\W_]", "", name.casefold()) or name.strip()


class ColumnNames(NamedTuple):
    """The columns that the user named; the others are found."""

    text: str | None = None
    text_pair: str | None = None
    label: str | None = None
    trained: tuple[str, ...] = ()  # those of the model's training texts
    needs_label: bool = False
    expected: tuple[str, ...] = ()  # further names that a task's header is likely to have

    def is_given(self, name: str) -> bool:
        """Whether the user, or the model's training, named this column."""
        given = (self.text, self.text_pair, self.label, *self.trained)
        return any(other and column_key(other) == column_key(name) for other in given)

    def has_text(self, names: list[str]) -> bool:
        """Whether one of these names is that of a column of texts."""
        return bool(self._weight(names, self.text, [*self.trained, "text"], _TEXTS_OR_PAIRS))

    def evidence(self, names: list[str]) -> int:
        """How much these cells sound like a header."""
        text = self._weight(names, self.text, [*self.trained, "text"], _TEXTS_OR_PAIRS)
        label = self._weight(names, self.label, ["label"], LABELS if self.needs_label else [])
        label += self._weight(names, None, list(self.expected), [])
        return text + label + self._weight(names, None, [], list(ROW_NUMBERS[1:]))

    @staticmethod
    def _weight(names: list[str], given: str | None, sure: list[str], likely: list[str]) -> int:
        """A word such as "review" is also found in titles and rows, and so counts half."""
        keys = {column_key(name) for name in names if len(name) < _MAX_NAME}
        if not keys.isdisjoint(map(column_key, [given] if given else sure)):
            return 2
        return int(not given and not keys.isdisjoint(likely))


class Columns(NamedTuple):
    texts: tuple[int, ...]  # one, or two for pairs
    label: int


def find_columns(table: Table, named: ColumnNames, labels: Sequence[str] = ()) -> Columns:
    """`labels` are likelier names for the label than those of classes, but for "label" itself."""
    likely = [*LABELS[:2], *map(column_key, labels), *LABELS[2:]]
    texts, label = _find(table, _as_trained(table, named), PAIRS, likely, True)
    assert label is not None
    return Columns(texts, label)


def find_text_columns(
    table: Table, named: ColumnNames, pairs: bool, taken: Sequence[int] = ()
) -> tuple[int, ...]:
    """For a table that need not have labels, or has them in the columns `taken`."""
    known = [*PAIRS, *_ASKING_PAIRS] if pairs and len(named.trained) != 1 else []
    return _find(table, _as_trained(table, named), known, LABELS, False, taken)[0]


def _as_trained(table: Table, named: ColumnNames) -> ColumnNames:
    """The columns of training come before any other that the user did not name."""
    trained, keys = named.trained, set(map(column_key, table.columns))
    if named.text or not trained:
        return named
    if keys.issuperset(map(column_key, trained[:1] if named.text_pair else trained)):
        text_pair = named.text_pair or (trained[1] if trained[1:] else None)
        return named._replace(text=trained[0], text_pair=text_pair)
    if len(keys.difference(ROW_NUMBERS, LABELS)) > len(trained):
        log.warning(
            f"training reads {' and '.join(map(repr, trained))}, and {table.path} has other "
            "columns: --text-column chooses among them"
        )
    return named


def find_column(table: Table, name: str, is_given: bool = True) -> int:
    """The index of the one column of this name."""
    # Only a name that the user gave can tell "label" from "Label".
    exact = [i for i, column in enumerate(table.columns) if column == name and is_given]
    alike = [i for i, column in enumerate(table.columns) if column_key(column) == column_key(name)]
    if not alike:
        raise _column_error(table, f"there is no column {name!r}", "Name one of them")
    if len(exact or alike) > 1:
        raise _column_error(table, f"more than one column is called {name!r}", "Rename all but one")
    return (exact or alike)[0]


def _column_error(table: Table, problem: str, remedy: str) -> DataError:
    found = f"the columns are {listed(table.columns, limit=20)}"
    return table.error(table.header_line, f"{problem}; {found}. {remedy}")


def _find(
    table: Table,
    named: ColumnNames,
    pairs: list[tuple[str, str]],
    labels: list[str],
    needs_label: bool,
    others: Sequence[int] = (),
) -> tuple[tuple[int, ...], int | None]:
    """The indices of the texts and of any label. `others` are taken already."""
    keys = [column_key(name) for name in table.columns]

    fail = partial(_column_error, table)

    def position(name: str) -> int:
        return find_column(table, name, is_given=name in named[:3])

    text, text_pair, label = (None if name is None else position(name) for name in named[:3])
    given = [index for index in (text, text_pair, label) if index is not None]
    if len(set(given)) < len(given):
        raise fail("one column is named for two purposes", "Name different ones")
    free = [key for index, key in enumerate(keys) if index not in (*given, *others)]

    if label is None:
        label = next((position(key) for key in labels if key in free), None)
    if text is None and text_pair is None:
        pair = next((pair for pair in pairs if set(pair) <= set(free)), None)
        text, text_pair = map(position, pair) if pair else (None, None)
    if text is None:
        text = next((position(key) for key in _TEXTS if key in free), None)

    # With one of the two known, a single other column can only be the other.
    taken = (text, text_pair, label, *others)
    rest = [
        index for index, key in enumerate(keys) if index not in taken and key not in ROW_NUMBERS
    ]
    lacks_label = needs_label and label is None
    if len(rest) == 1 and len(keys) > 1 and (text is None) != lacks_label:
        text, label = (rest[0], label) if text is None else (text, rest[0])
    if text is None or (needs_label and label is None):
        missing = ["text"] if text is None else []
        if lacks_label:
            missing.append("label")
        flags = " and ".join(f"--{name}-column" for name in missing)
        raise fail(
            f"cannot tell which column holds the {' or the '.join(missing)}",
            f"Choose with {flags}, or add a header if this line is none",
        )
    return (text,) if text_pair is None else (text, text_pair), label
