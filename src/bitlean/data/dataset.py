"""The rows that a task trains on, and those that it is measured on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bitlean.data.columns import ColumnNames
from bitlean.data.given import Given
from bitlean.data.splits import hold_out, text_key

MAX_HELD_OUT = 2000


class Example(NamedTuple):
    """One row as a task reads it, with its line for messages."""

    texts: tuple[str, ...]
    label: Any  # of the task's own kind
    line: int


@dataclass(frozen=True)
class Rows:
    """Those of one file. A reader that is given those of training reads another file to fit."""

    items: list[Any]
    labels: list[str] = field(default_factory=list)
    text_columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class Dataset:
    """All that a fine-tune trains and is measured on."""

    train: list[Any]
    validation: list[Any]  # held out of the same file
    evaluation: list[Any]
    evaluation_name: str
    labels: list[str]
    text_columns: tuple[str, ...]
    skipped_rows: int


Split = tuple[list[Any], list[Any]]


def names_for(given: Given, trained: Rows | None, *expected: str) -> ColumnNames:
    """The columns to look for in labelled data."""
    columns = trained.text_columns if trained else ()
    return given.reading.columns._replace(needs_label=True, trained=columns, expected=expected)


def key_of(example: Example) -> bytes:
    """Equal for examples that must not be on both sides of a split."""
    return text_key(*example.texts)


def split_examples(
    examples: list[Example],
    share: float,
    seed: int,
    keys: Sequence[bytes] | None,
    classes: list[str] | None = None,
    limit: int = MAX_HELD_OUT,
) -> Split:
    """Those to train on, and about `share` of each class, up to `limit` in all, to measure on."""
    share = min(share, limit / len(examples))
    return hold_out(examples, keys, classes or [""] * len(examples), share, seed)
