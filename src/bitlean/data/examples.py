"""From a table to labelled examples."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from bitlean.data.columns import ColumnNames, column_key, find_columns
from bitlean.data.messages import DataError, listed, log, quoted
from bitlean.data.source import opened
from bitlean.data.splits import hold_out, text_key, warn_of_overlap
from bitlean.data.table import Table
from bitlean.data.tables import read_table

# What spreadsheets and data frames write where a value is missing.
_NO_VALUE = re.compile(r"nan|[+-]?inf(inity)?|null|#?n/a|<na>|#[a-z/0]+[!?]", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?[0-9]{1,99}(\.[0-9]*)?([eE][+-]?[0-9]{1,2})?")
_FRACTION = re.compile(r"[+-]?[0-9]*[.,][0-9]+([eE]-[0-9]+)?")
_CHAT_KEYS = ({"messages"}, {"conversations"}, {"prompt", "completion"})
_OTHER_TASK = "To train a language model on texts or chats, add --task causal-lm"
_MAX_HELD_OUT = 2000


class Example(NamedTuple):
    texts: tuple[str, ...]  # one, or a pair
    label: str
    line: int


@dataclass(frozen=True)
class Dataset:
    train: list[Example]
    evaluation: list[Example]
    evaluation_name: str
    labels: list[str]
    text_columns: tuple[str, ...]


def load_dataset(
    path: Path,
    eval_path: Path | None,
    named: ColumnNames,
    encoding: str | None,
    holdout: float,
    seed: int,
    legacy: bool = False,
) -> Dataset:
    """Read and check both files. Without the second, hold out a share of the first.

    `legacy` gives the rows and the split of a run whose record has format version 1.
    """
    named = named._replace(needs_label=True)
    table, train, columns = _read(path, named, encoding, legacy)
    spellings = _usual_spellings(train)
    train = _respelled(table, train, spellings)
    labels = _checked_labels(table, train)
    log.info(f"{len(labels)} labels: {listed(labels)}")
    keys = [text_key(*example.texts) for example in train]

    if eval_path is None:
        share = min(holdout, _MAX_HELD_OUT / len(train))
        classes = [example.label for example in train]
        train, held_out = hold_out(train, None if legacy else keys, classes, share, seed)
        if not held_out:
            name = "training rows (none were held out)"
            return Dataset(train, train[:_MAX_HELD_OUT], name, labels, columns)
        log.info(f"{len(held_out):,} rows are held out for the accuracy; --holdout 0 trains on all")
        return Dataset(train, held_out, "held-out rows", labels, columns)

    named = named._replace(trained=columns)
    eval_table, evaluation, _ = _read(eval_path, named, encoding, legacy)
    evaluation = _respelled(eval_table, evaluation, spellings)
    if len(evaluation[0].texts) != len(train[0].texts):
        raise DataError(
            f"one of {path} and {eval_path} has pairs of texts: give both the same columns"
        )
    warn_of_overlap(keys, [text_key(*example.texts) for example in evaluation], eval_path)
    return Dataset(train, evaluation, f"rows of {eval_path}", labels, columns)


def _read(
    path: Path, named: ColumnNames, encoding: str | None, legacy: bool
) -> tuple[Table, list[Example], tuple[str, ...]]:
    table = None
    with opened(path, encoding, whole=True) as source:
        try:
            table = read_table(source, named, legacy)
            return table, *_examples_of(table, named)
        except DataError as error:
            keys = set(map(column_key, table.columns)) if table else set()
            has_header = table and named.evidence(table.columns) > 1
            is_text = source.suffix in (".txt", ".md") and not has_header
            if is_text or keys == {"text"} or any(chat <= keys for chat in _CHAT_KEYS):
                raise DataError(f"{error}. {_OTHER_TASK}") from None
            raise


def _examples_of(table: Table, named: ColumnNames) -> tuple[list[Example], tuple[str, ...]]:
    columns = find_columns(table, named)
    examples = []
    gaps = []
    for row in table.rows:
        line = row.line
        if isinstance(row.cells[columns.label], list):
            raise table.error(
                line,
                f"{table.columns[columns.label]!r} holds several values, as for multi-label "
                "classification or tagging. Give each row one label",
            )
        *texts, label = values = [table.text(row, i) for i in (*columns.texts, columns.label)]
        if not all(values):
            gaps.append((line, (*columns.texts, columns.label)[values.index("")]))
        elif _NO_VALUE.fullmatch(label):
            raise table.error(
                line,
                f"the label {label!r} stands for a missing value. Fill it in or delete the row; if "
                "it is a class, give it another name",
            )
        examples.append(Example(tuple(texts), _plain_label(label), line))
    if gaps:
        line, index = gaps[0]
        others = ", ".join(str(line) for line, _ in gaps[1:6]) + (", ..." if gaps[6:] else "")
        also = f" ({len(gaps) - 1:,} more rows have gaps: lines {others})" if others else ""
        raise table.error(
            line, f"{table.columns[index]!r} is empty{also}. Fill it in or delete the row"
        )
    names = tuple(table.columns[index] for index in columns.texts)
    log.info(
        f"{table.path}: {len(examples):,} rows, text in {' and '.join(map(repr, names))}, label in "
        f"{table.columns[columns.label]!r}"
    )
    return examples, names


def _plain_label(label: str) -> str:
    """Write 1.0, 1e0 and a full-width 1 as 1. Codes such as 007 and 1.10 stay as they are."""
    number = unicodedata.normalize("NFKC", label).replace("\N{MINUS SIGN}", "-")
    if not _NUMBER.fullmatch(number):
        return " ".join(label.split())
    value = Decimal(number)
    return str(int(value)) if not number.isdigit() and value == int(value) else number


def _label_key(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".")


def _usual_spellings(examples: list[Example]) -> dict[str, str]:
    """Labels that differ only in case, width or a final period are one, in its usual spelling."""
    spellings: dict[str, str] = {}
    for label, _ in Counter(example.label for example in examples).most_common():
        if (usual := spellings.setdefault(_label_key(label), label)) != label:
            log.info(f"the label {quoted(label)} is read as {quoted(usual)}")
    return spellings


def _respelled(table: Table, examples: list[Example], spellings: dict[str, str]) -> list[Example]:
    for example in examples:
        if _label_key(example.label) not in spellings:
            raise table.error(
                example.line,
                f"the label {quoted(example.label)} is not among those trained on "
                f"({listed(spellings.values())}). Correct it or delete the row",
            )
    return [example._replace(label=spellings[_label_key(example.label)]) for example in examples]


def _checked_labels(table: Table, examples: list[Example]) -> list[str]:
    """Return the labels in the order of their ids, or refuse what does not look like classes."""
    counts = Counter(example.label for example in examples)
    if len(counts) == 1:
        raise DataError(
            f"{table.path}: every row has the label {quoted(examples[0].label)}. Add rows of "
            "another class, or choose another column with --label-column"
        )
    other_task = _other_task(list(counts))
    if len(counts) > max(20, len(examples) / 2):
        raise DataError(
            f"{table.path}: {len(counts):,} different labels in {len(examples):,} rows do not look "
            f"like classes ({other_task or listed(counts, limit=3)}). Choose another column with "
            "--label-column"
        )
    if other_task:
        log.warning(
            f"{table.path}: {other_task}. That is not offered, so they are learned as "
            f"{len(counts):,} unrelated classes"
        )
    lone = [example for example in examples if counts[example.label] == 1]
    usual = [label for label, count in counts.items() if count > 1]
    for example in lone:
        if usual and all(map(_NUMBER.fullmatch, usual)) and not _NUMBER.fullmatch(example.label):
            problem = f"the label {quoted(example.label)} is no number, unlike the others"
            raise table.error(example.line, f"{problem}. Correct it or delete the row")
        if example is examples[-1] and example.texts[0].casefold().rstrip(":") in ("total", "sum"):
            raise table.error(example.line, "this looks like a row of totals. Delete it")
    for example in lone[:5]:
        log.warning(
            f"{table.path}, line {example.line}: no other row has the label {quoted(example.label)}"
        )
    numeric = all(map(_NUMBER.fullmatch, counts))
    return sorted(counts, key=float if numeric else str.casefold)


def _other_task(labels: list[str]) -> str | None:
    """Say so, if the labels are rather those of another kind of task."""
    fractions = [label for label in labels if _FRACTION.fullmatch(label)]
    if len(labels) > 2 and fractions and all(map(_NUMBER.fullmatch, {*labels} - {*fractions})):
        return f"labels such as {quoted(fractions[0])} look like scores, which call for regression"
    parts = {label: re.findall(r"[^\s,;|+\[\]'\"][^,;|+\[\]'\"]*", label) for label in labels}
    counts = Counter(part.strip() for label in labels for part in set(parts[label]))
    for label in labels:
        has_shared_part = parts[label][1:] and any(counts[p.strip()] > 1 for p in parts[label])
        if has_shared_part or (" " in label and all(word in parts for word in label.split())):
            return (
                f"cells such as {quoted(label)} look like several labels each, which call for "
                "multi-label classification"
            )
    return None
