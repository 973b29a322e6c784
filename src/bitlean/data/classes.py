"""Texts, each of one class."""

import re
from collections import Counter

from bitlean.data.cells import NUMBER, Spellings, in_order, plain_label
from bitlean.data.columns import Columns, find_columns
from bitlean.data.dataset import Example, Rows, names_for
from bitlean.data.given import Given
from bitlean.data.messages import DataError, listed, log, quoted
from bitlean.data.table import Row, Table

_FRACTION = re.compile(r"[+-]?[0-9]*[.,][0-9]+([eE]-[0-9]+)?")
_MOST_FEW_SHOT = 100  # labels
_OTHER_TASKS = {"regression": "scores", "multi-label": "several labels each"}


def read_classes(given: Given, trained: Rows | None) -> Rows:
    """With `trained`, the labels must be among its own."""
    table = given.table(named := names_for(given, trained))
    columns = find_columns(table, named)

    def example_of(row: Row) -> Example:
        if isinstance(row.cells[columns.label], list):
            raise table.error(
                row.line,
                f"{table.columns[columns.label]!r} holds several values, as for multi-label "
                "classification or tagging. Give each row one label",
            )
        *texts, label = (table.filled(row, index) for index in (*columns.texts, columns.label))
        return Example(tuple(texts), plain_label(table, row.line, label), row.line)

    examples = given.parsed(table.rows, example_of)
    names = text_columns(table, columns, len(examples), trained)
    known = trained.labels if trained else None
    spellings = Spellings((example.label for example in examples), known)
    examples = given.parsed(
        examples, lambda e: e._replace(label=spellings.usual(table, e.line, e.label))
    )
    if trained:
        return Rows(examples, trained.labels, names)
    examples = _checked(given, table, examples)
    labels = in_order(example.label for example in examples)
    log.info(f"{len(labels)} labels: {listed(labels)}")
    return Rows(examples, labels, names)


def text_columns(
    table: Table, columns: Columns, count: int, trained: Rows | None, labels: str | None = None
) -> tuple[str, ...]:
    """Say what was read, and return the names of the texts' columns."""
    names = tuple(table.columns[index] for index in columns.texts)
    if trained and trained.text_columns and len(trained.text_columns) != len(names):
        raise DataError(
            f"one of {table.path} and the training data has pairs of texts: give both the same "
            "columns"
        )
    labels = labels or f"label in {table.columns[columns.label]!r}"
    log.info(f"{table.path}: {count:,} rows, text in {' and '.join(map(repr, names))}, {labels}")
    return names


def is_total(example: Example) -> bool:
    """Whether it looks like a spreadsheet's row of sums."""
    return example.texts[0].casefold().rstrip(":") in ("total", "sum")


def _checked(given: Given, table: Table, examples: list[Example]) -> list[Example]:
    """Refuse what does not look like classes."""
    counts = Counter(example.label for example in examples)
    task, sample = other_task(list(counts)) or ("", "")
    looks = task and f"labels such as {quoted(sample)} look like {_OTHER_TASKS[task]}"
    # A few dozen rows of many intents have few of each, but some labels do recur.
    may_be_few_shot = not task and len(counts) <= min(_MOST_FEW_SHOT, len(examples) - 1)
    if len(counts) > max(20, len(examples) / 2) and not may_be_few_shot:
        other = f", or add --task {task}" if task else ""
        raise DataError(
            f"{table.path}: {len(counts):,} different labels in {len(examples):,} rows do not look "
            f"like classes ({looks or listed(counts, limit=3)}). Choose another column with "
            f"--label-column{other}"
        )
    if task:
        log.warning(
            f"{table.path}: {looks}, which call for --task {task}. Without it they are learned "
            f"as {len(counts):,} unrelated classes"
        )
    usual = [label for label, count in counts.items() if count > 1]
    is_numeric = bool(usual) and all(map(NUMBER.fullmatch, usual))

    def checked(example: Example) -> Example:
        if counts[example.label] == 1 and is_numeric and not NUMBER.fullmatch(example.label):
            problem = f"the label {quoted(example.label)} is no number, unlike the others"
            raise table.error(example.line, f"{problem}. Correct it or delete the row")
        if counts[example.label] == 1 and example is examples[-1] and is_total(example):
            raise table.error(example.line, "this looks like a row of totals. Delete it")
        return example

    kept = given.parsed(examples, checked)
    if len({example.label for example in kept}) == 1:
        raise DataError(
            f"{table.path}: every row has the label {quoted(kept[0].label)}. Add rows of "
            "another class, or choose another column with --label-column"
        )
    for example in [example for example in kept if counts[example.label] == 1][:5]:
        place = table.place(example.line)
        log.warning(f"{place}: no other row has the label {quoted(example.label)}")
    return kept


def other_task(labels: list[str]) -> tuple[str, str] | None:
    """The task that these distinct labels rather call for, and one that shows it."""
    fractions = [label for label in labels if _FRACTION.fullmatch(label)]
    if len(labels) > 2 and fractions and all(map(NUMBER.fullmatch, {*labels} - {*fractions})):
        return "regression", fractions[0]
    parts = {label: re.findall(r"[^\s,;|+\[\]'\"][^,;|+\[\]'\"]*", label) for label in labels}
    counts = Counter(part.strip() for label in labels for part in set(parts[label]))
    for label in labels:
        has_shared_part = parts[label][1:] and any(counts[p.strip()] > 1 for p in parts[label])
        if has_shared_part or (" " in label and all(word in parts for word in label.split())):
            return "multi-label", label
    return None
