"""Sentences from a row for each token: CoNLL's columns, or those of a table."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain, groupby, pairwise
from typing import NamedTuple

from bitlean.data.columns import column_key
from bitlean.data.given import Given
from bitlean.data.messages import DataError, quoted
from bitlean.data.source import Source
from bitlean.data.table import Row, Table
from bitlean.data.tables import JSON_SUFFIXES, starts_like_json
from bitlean.data.tags import OUTSIDE

TOKENS, SPANS = ("tokens", "words"), ("spans", "entities")
TAGS = ("nertags", "tags", "labels", "ner", "label", "tag", "nertag")
_PLACED = re.compile(r"([BIELSU])[-_](.+)", re.IGNORECASE)
TOKEN_COLUMNS = (*TOKENS, "token", "word")
_HEADER_WORDS = (*TOKEN_COLUMNS, "text", "form")
_SENTENCE_ID = re.compile(r"(sentence|sent|text|document|doc)(id|idx|index|no|num|number)?|id")


class Sentence(NamedTuple):
    """A tag and a line for each token."""

    tokens: list[str]
    tags: list[str]
    lines: list[int]


def is_conll(source: Source) -> bool:
    """A table of tokens and tags has a header of its own, and no table has sentences apart."""
    if source.kind != "text" or source.suffix in JSON_SUFFIXES or starts_like_json(source):
        return False
    filled = [line for line in source.lines[:2000] if line.strip()]
    wide = sum(line.count(",") > 1 or line.count(";") > 1 for line in filled)
    if source.suffix == ".csv" and 2 * wide > len(filled):
        return False
    heads = ({*map(column_key, re.split(r"[\t,;|]", line))} for line in source.lines[:50])
    is_table = any(not keys.isdisjoint((*TOKENS, *SPANS, "text", "sentence")) for keys in heads)
    rows = [_fields(source, line) for line in filled]
    is_narrow = 2 * sum(len(row[-1].split()) == len(row[0].split()) == 1 for row in rows) > len(
        rows
    )
    has_lists = 2 * sum(row[-1].endswith(("]", ']"')) for row in rows) >= len(rows) - 1
    return not is_table or (is_narrow and not has_lists and len(rows[-1]) > 1)


def _fields(source: Source, line: str) -> list[str]:
    """A spreadsheet saves the columns with commas or semicolons, which tokens may hold too."""
    line = line.strip("\n")
    if source.suffix == ".csv" and (found := re.fullmatch(r'(".*"|[^",;]*)[,;]([^",;]*)', line)):
        token = found[1][1:-1].replace('""', '"') if found[1][:1] == '"' else found[1]
        return [field.strip() for field in (token, found[2]) if token or found[2]] or [""]
    fields = line.rstrip().split("\t") if "\t" in line.strip() else line.split()
    return [field.strip() for field in fields] or [""]


def conll_sentences(given: Given, source: Source, table: Table) -> list[Sentence]:
    """The columns have no names, so their contents tell the token's and the tag's."""
    rows = [Row(n, _fields(source, line)) for n, line in enumerate(source.take(), 1)]
    counts = Counter(len(row.cells) for row in rows if any(row.cells))
    if not counts or (width := counts.most_common(1)[0][0]) < 2:
        raise DataError(f"{source.path} has no tags: write a token and its tag on each line")
    whole = [row.cells for row in rows if len(row.cells) == width][:10_000]
    placed = [i for i in range(1, width) if are_placed(Counter(cells[i] for cells in whole))]
    if width > 2 and not placed:
        raise DataError(
            f"{source.path} has {width} columns, and none with tags such as B-PER: keep only the "
            "tokens and the tags"
        )
    tag = placed[-1] if placed else 1
    # Ids of sentences and numbers of tokens may come first.
    ids = [i for i in range(tag - 1) if _repeats([cells[i] for cells in whole])]
    numbers = [i for i in range(tag - 1) if 2 * sum(c[i].isdigit() for c in whole) > len(whole)]
    token = min({*range(tag)} - {*ids, *numbers})

    def is_remark(cells: list[str]) -> bool:
        is_token = len(cells) == width and (not placed or is_placed(cells[tag]))
        is_comment = cells[0].startswith("#") and (not is_token or "=" in cells[1:2])
        return is_comment or cells[0] == "-DOCSTART-"

    rows = [row for row in rows if not is_remark(row.cells)]
    for index, (_, cells) in enumerate(rows[:50]):
        keys = [column_key(cell) for cell in cells]
        if len(keys) == width and keys[token] in _HEADER_WORDS and keys[tag] in TAGS:
            rows = rows[index + 1 :]
            break

    def sentence_of(some: list[Row]) -> Sentence:
        for line, cells in some:
            if len(cells) != width or not (cells[token] and cells[tag]):
                found = f"{quoted(' '.join(cells))} is not {width} columns, as the other lines are"
                raise table.error(line, f"{found}. Write a token and its tag, with a tab between")
        tokens = [table.text_of(row.cells[token], row.line, 0) for row in some]
        return Sentence(tokens, [row.cells[tag] for row in some], [row.line for row in some])

    groups = groupby(rows, lambda row: any(row.cells))
    ids = [i for i in ids if i < token]
    parts = (_by_ids(list(some), ids) for is_filled, some in groups if is_filled)
    return given.parsed(chain.from_iterable(parts), sentence_of)


def has_a_row_per_token(table: Table, *columns: int) -> bool:
    """Whether nearly all cells of these columns are single words."""
    cells = (row.cells[i] for row in table.rows for i in columns)
    singles = sum(
        not isinstance(c, list) and not re.search(r"\S\s+\S|^\[.+", str(c)) for c in cells
    )
    return 10 * singles > 9 * len(columns) * len(table.rows)


def table_sentences(given: Given, table: Table, token: int, tag: int) -> list[Sentence]:
    """A sentence ends where its id changes, or else at an empty row."""
    names = [column_key(name) for name in table.columns]
    named = [i for i, name in enumerate(names) if i != token and _SENTENCE_ID.fullmatch(name)]
    if ids := [i for i in named if _repeats([table.text(row, i) for row in table.rows])]:
        groups = list(_by_ids(table.rows, ids))
    else:
        runs = groupby(enumerate(table.rows), lambda pair: pair[1].line - pair[0])
        groups = [[row for _, row in run] for _, run in runs]
    if not (ids or groups[1:]):
        raise DataError(
            f"{table.path} has one token a row, and nothing tells its sentences apart: add a "
            "column sentence_id, or give each row a sentence's tokens and tags as lists"
        )

    def sentence_of(some: list[Row]) -> Sentence:
        tokens, tags = ([table.filled(row, i) for row in some] for i in (token, tag))
        return Sentence(tokens, tags, [row.line for row in some])

    return given.parsed(groups, sentence_of)


def _repeats(cells: list[str]) -> bool:
    """As a sentence's id does, which may stand in its first row alone."""
    return 3 * sum(cell in ("", above) for above, cell in pairwise(cells)) > len(cells)


def _by_ids(rows: list[Row], columns: list[int]) -> Iterator[list[Row]]:
    """Split where one of these columns gets another value; an empty cell keeps the last."""
    start, ids = 0, dict[int, object]()
    for index, (_, cells) in enumerate(rows):
        own = {i: cells[i] for i in columns if i < len(cells) and cells[i] not in (None, "")}
        if any(ids.get(i, cell) != cell for i, cell in own.items()):
            yield rows[start:index]
            start = index
        ids |= own
    yield rows[start:]


def is_placed(tag: str) -> bool:
    """Whether it is O, or has a prefix as B-PER has."""
    return tag.upper() == OUTSIDE or bool(_PLACED.fullmatch(tag))


def are_placed(counts: Counter[str]) -> bool:
    """Whether most tags other than O have such a prefix."""
    marked = Counter(is_placed(tag) for tag in counts.elements() if tag.upper() not in "O0")
    return marked[True] > marked[False]
