"""Which task data is for, where none is named."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from bitlean.data.cells import NUMBER
from bitlean.data.classes import other_task, read_classes
from bitlean.data.columns import SCORES, column_key, find_columns
from bitlean.data.corpus import CHAT_KEYS
from bitlean.data.dataset import Rows, names_for
from bitlean.data.given import Given
from bitlean.data.label_sets import LABEL_LISTS, flag_columns
from bitlean.data.messages import DataError, log
from bitlean.data.pairs import ANCHORS, POSITIVES
from bitlean.data.source import Source
from bitlean.data.table import Table
from bitlean.data.tags import OUTSIDE, split_tag
from bitlean.data.token_rows import SPANS, TOKENS, is_conll

_SHAPES = {
    "causal-lm": "text or chats",
    "embedding": "anchors and positives",
    "multi-label": "several labels a row",
    "regression": "a number for each text",
    "tagging": "tagged tokens or spans",
}


def classes_or_task(given: Given) -> Rows | str:
    """What reads as classes is classes. Else name the task of its shape, if that is clear."""
    try:
        with _holding_the_log() as held:
            rows = read_classes(given, None)
    except DataError as error:
        with _holding_the_log():
            tasks = _tasks_for(given)
        if len(tasks) == 1:
            log.warning(f"{given.name} has {_SHAPES[tasks[0]]}, so --task is {tasks[0]}")
            return tasks[0]
        if tasks:
            raise DataError(
                f"{error}. If these are no classes, add --task {' or '.join(tasks)}"
            ) from None
        raise
    for record in held:
        log.handle(record)
    return rows


@contextmanager
def _holding_the_log() -> Iterator[list[logging.LogRecord]]:
    """Collect the messages of a reading that may turn out to be the wrong one."""
    held: list[logging.LogRecord] = []
    log.addFilter(hold := lambda record: bool(held.append(record)))  # type: ignore[func-returns-value]
    try:
        yield held
    finally:
        log.removeFilter(hold)


def _tasks_for(given: Given) -> list[str]:
    """Those that data fits which does not read as classes."""
    source = given.rewound()
    if source and is_conll(source) and _has_tags(source):
        return ["tagging"]
    is_text = bool(source and source.suffix in (".txt", ".md"))
    is_prose = bool(source and 2 * sum("\t" in line for line in source.lines) < len(source.lines))
    named = names_for(given, None, "anchor", "instruction", "prompt", *TOKENS)
    try:
        table = given.table(named)
    except DataError:
        table = None
    if is_text and is_prose and not (table and named.evidence(table.columns) > 1):
        return ["causal-lm"]
    return _tasks_for_table(given, table) if table else []


def _has_tags(source: Source) -> bool:
    """Whether its extension is CoNLL's, or most lines end in a tag."""
    lines = (line.replace(",", " ").replace(";", " ").split() for line in source.lines[:2000])
    ends = [words[-1].upper() for words in lines if words[1:]]
    tags = sum(end == OUTSIDE or bool(split_tag(end)[0]) for end in ends)
    return source.suffix in (".conll", ".iob", ".bio") or 2 * tags > len(ends)


def _tasks_for_table(given: Given, table: Table) -> list[str]:
    keys, named = {*map(column_key, table.columns)}, names_for(given, None)
    is_delimited = bool(given.source and given.source.suffix in (".csv", ".tsv", ".xlsx"))
    if {"question", "answer"} <= keys:
        return ["causal-lm", "embedding", "reranking"]
    if any(keys.issuperset(chat) for chat in CHAT_KEYS) or (keys == {"text"} and not is_delimited):
        return ["causal-lm"]
    if not keys.isdisjoint(ANCHORS) and not keys.isdisjoint(POSITIVES):
        return ["embedding"] if "anchor" in keys else ["embedding", "reranking"]
    if not keys.isdisjoint((*TOKENS, *SPANS)) and len(keys) > 1:
        is_tagged = (isinstance(cell, list) or str(cell)[:1] == "[" for cell in table.rows[0].cells)
        if any(is_tagged):
            return ["tagging"]
    try:
        if flag_columns(table, named, []):
            return ["multi-label"]
        columns = find_columns(table, named, (*LABEL_LISTS, *SCORES))
    except DataError:
        return ["embedding", "reranking"] if len(keys) == 2 and "text" not in keys else []
    cells = [row.cells[columns.label] for row in table.rows]
    lists = [cell for cell in cells if isinstance(cell, list)]
    if 2 * len(lists) > len(cells):
        has_spans = any(isinstance(item, list | dict) for cell in lists for item in cell)
        return ["tagging" if has_spans else "multi-label"]
    counts = Counter(str(cell).strip() for cell in cells if cell not in (None, ""))
    numbers = sum(bool(NUMBER.fullmatch(cell.replace(",", "."))) for cell in counts)
    is_varied = len(counts) > max(20, len(cells) / 2)
    if is_varied and 10 * numbers > 9 * len(counts):
        if len(columns.texts) == 2:
            return ["regression", "embedding", "reranking"]
        return ["regression"]
    task, _ = other_task(list(counts)) or ("", "")
    is_short = max(map(len, counts), default=0) < 200
    is_named = column_key(table.columns[columns.label]) in LABEL_LISTS
    if task == "multi-label" and is_short and (is_varied or is_named):
        return ["multi-label"]
    return []
