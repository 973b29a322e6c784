"""From a table to labelled examples."""

import math
import random
import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from bitlean.cli.columns import ColumnNames, find_columns
from bitlean.cli.messages import UserError, listed, note, quoted
from bitlean.cli.tables import Table, read_table

# What spreadsheets and data frames write where a value is missing.
_NO_VALUE = re.compile(r"nan|[+-]?inf(inity)?|null|#?n/a|<na>|#[a-z/0]+[!?]", re.IGNORECASE)
_NUMBER = re.compile(r"[+-]?[0-9]{1,99}(\.[0-9]*)?([eE][+-]?[0-9]{1,2})?")
_SURROGATE = re.compile("[\ud800-\udfff]")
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


def load_dataset(
    path: Path,
    eval_path: Path | None,
    named: ColumnNames,
    encoding: str | None,
    holdout: float,
    seed: int,
) -> Dataset:
    """Read and check both files. Without the second, hold out a share of the first."""
    table = read_table(path, named.header_score, encoding)
    train = _examples_of(table, named)
    spellings = _usual_spellings(train)
    train = _respelled(table, train, spellings)
    labels = _checked_labels(table, train)
    note(f"{len(labels)} labels: {listed(labels)}")

    if eval_path is None:
        train, held_out = _hold_out(train, holdout, seed)
        if held_out:
            note(f"{len(held_out):,} rows are held out for the accuracy; --holdout 0 trains on all")
            return Dataset(train, held_out, "held-out rows", labels)
        return Dataset(train, train[:_MAX_HELD_OUT], "training rows (none were held out)", labels)

    eval_table = read_table(eval_path, named.header_score, encoding)
    evaluation = _respelled(eval_table, _examples_of(eval_table, named), spellings)
    if len(evaluation[0].texts) != len(train[0].texts):
        raise UserError(
            f"one of {path} and {eval_path} has pairs of texts: give both the same columns"
        )
    return Dataset(train, evaluation, f"rows of {eval_path}", labels)


def _examples_of(table: Table, named: ColumnNames) -> list[Example]:
    columns = find_columns(table, named)
    examples = []
    gaps = []
    for line, cells in table.rows:
        *texts, label = values = [
            cell_text(table, line, index, cells[index]) for index in (*columns.texts, columns.label)
        ]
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
    text_names = " and ".join(repr(table.columns[index]) for index in columns.texts)
    label_name = table.columns[columns.label]
    note(f"{table.path}: {len(examples):,} rows, text in {text_names}, label in {label_name!r}")
    return examples


def cell_text(table: Table, line: int, column: int, value: Any) -> str:
    name = table.columns[column]
    if isinstance(value, list | dict):
        raise table.error(line, f"{name!r} holds several values. Give one text or number")
    is_missing = value is None or (isinstance(value, float) and math.isnan(value))
    text = "" if is_missing else str(value).lower() if isinstance(value, bool) else str(value)
    if _SURROGATE.search(text):
        raise table.error(line, f"{name!r} holds half of a \\u escape pair. Mend or delete it")
    # NUL pads fixed-width exports, and no-break spaces come with text copied from the web.
    return unicodedata.normalize("NFC", text).replace("\0", "").replace("\xa0", " ").strip()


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
            note(f"the label {quoted(label)} is read as {quoted(usual)}")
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
        raise UserError(
            f"{table.path}: every row has the label {quoted(examples[0].label)}. Add rows of "
            "another class, or choose another column with --label-column"
        )
    if len(counts) > max(20, len(examples) / 2):
        raise UserError(
            f"{table.path}: {len(counts):,} different labels in {len(examples):,} rows do not look "
            f"like classes ({listed(counts, limit=3)}). Choose another column with --label-column"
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
        note(
            f"{table.path}, line {example.line}: no other row has the label {quoted(example.label)}"
        )
    numeric = all(map(_NUMBER.fullmatch, counts))
    return sorted(counts, key=float if numeric else str.casefold)


def _hold_out(
    examples: list[Example], share: float, seed: int
) -> tuple[list[Example], list[Example]]:
    """Hold out the same share of each label, rounding down so that every label is trained on."""
    share = min(share, _MAX_HELD_OUT / len(examples))
    by_label = defaultdict(list)
    for index, example in enumerate(examples):
        by_label[example.label].append(index)
    generator = random.Random(seed)
    held_out = set()
    for indices in by_label.values():
        held_out.update(generator.sample(indices, int(share * len(indices))))
    train = [example for index, example in enumerate(examples) if index not in held_out]
    return train, [examples[index] for index in sorted(held_out)]
