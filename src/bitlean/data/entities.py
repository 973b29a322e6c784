"""Texts with entities: CoNLL's columns, lists of tokens and tags, or spans of characters."""

import re
from collections import Counter
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

from bitlean.data.cells import Spellings, in_order, label_key, list_in
from bitlean.data.columns import column_key, find_column, find_text_columns
from bitlean.data.dataset import Example, Rows, names_for
from bitlean.data.given import Given
from bitlean.data.messages import DataError, listed, log, quoted
from bitlean.data.source import Source
from bitlean.data.table import Row, Table
from bitlean.data.tables import JSON_SUFFIXES, starts_like_json
from bitlean.data.tags import OUTSIDE, entities_of, split_tag

TOKENS, SPANS = ("tokens", "words"), ("spans", "entities")
_TAGS = ("nertags", "tags", "labels", "ner", "label", "tag", "nertag")
_PLACED = re.compile(r"([BIELSU])[-_](.+)", re.IGNORECASE)
_HEADER_WORDS = (*TOKENS, "token", "word", "text", "form")
_SPAN_KEYS = (
    ("start", "start_offset", "begin"),
    ("end", "end_offset"),
    ("label", "labels", "type", "tag", "entity", "entity_group"),
)


class Tagged(NamedTuple):
    """An example's label, in offsets of its text."""

    entities: list[tuple[int, int, str]]
    words: list[tuple[int, int]] | None  # if the text came as tokens


class _Sentence(NamedTuple):
    tokens: list[str]
    tags: list[str]
    lines: list[int]


def read_entities(given: Given, trained: Rows | None) -> Rows:
    """Its labels are tags in BIO, unless the file's have no such prefixes."""
    named, has_places = names_for(given, None, *TOKENS, *SPANS), True
    if named.text_pair:
        raise DataError("tagging reads single texts: leave out --text-pair-column")
    if (source := given.rewound()) and is_conll(source):
        if named.text or named.label:
            raise DataError(f"{source.path} is CoNLL, whose columns have no names: name none")
        table = Table(source.path, 1, ["token", "tag"], [])
        sentences, columns = _conll_sentences(given, source, table), tuple[str, ...]()
    else:
        table = given.table(named)
        keys = [column_key(name) for name in table.columns]
        text, label = (
            next((key for key in some if key in keys), None) for some in (TOKENS, (*_TAGS, *SPANS))
        )
        if not (label := named.label or label):
            raise table.error(
                table.header_line,
                f"tagging needs tokens and tags, or text and spans, and the columns are "
                f"{listed(table.columns)}. Choose with --text-column and --label-column",
            )
        marks = find_column(table, label, bool(named.label))
        has_spans = column_key(label) in SPANS or any(_holds_spans(r, marks) for r in table.rows)
        named = named._replace(text=named.text or (None if has_spans else text), label=label)
        (texts,) = find_text_columns(table, named, pairs=False)
        sentences, columns = None, (table.columns[texts],) * has_spans
        if has_spans:
            examples = given.parsed(table.rows, lambda row: _from_spans(table, row, texts, marks))
        else:
            sentences = given.parsed(table.rows, lambda row: _from_lists(table, row, texts, marks))
    if sentences is not None:
        has_places = _have_places(given, sentences)
        examples = given.parsed(sentences, lambda s: _from_tags(table, s, has_places))

    known = [*dict.fromkeys(split_tag(tag)[1] for tag in trained.labels)] if trained else None
    spellings = Spellings((kind for e in examples for *_, kind in e.label.entities), known)

    def respelled(e: Example) -> Example:
        entities = [(a, b, spellings.usual(table, e.line, kind)) for a, b, kind in e.label.entities]
        return e._replace(label=e.label._replace(entities=entities))

    examples = given.parsed(examples, respelled)
    counts = Counter(kind for example in examples for *_, kind in example.label.entities)
    if not counts:
        raise DataError(f"{given.name} marks no entity: add some")
    kinds = in_order(counts)
    log.info(f"{given.name}: {len(examples):,} texts, {counts.total():,} of {listed(kinds)}")
    tags = [f"{place}-{kind}" for kind in kinds for place in "BI"] if has_places else kinds
    return Rows(examples, trained.labels if trained else [OUTSIDE, *tags], columns)


def is_conll(source: Source) -> bool:
    """A table of tokens and tags has a header of its own, and no table has sentences apart."""
    if source.kind != "text" or source.suffix in JSON_SUFFIXES or starts_like_json(source):
        return False
    heads = ({*map(column_key, re.split(r"[\t,;|]", line))} for line in source.lines[:50])
    is_table = any(not keys.isdisjoint((*TOKENS, *SPANS, "text", "sentence")) for keys in heads)
    rows = [_fields(source, line) for line in source.lines[:2000] if line.strip()]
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


def _conll_sentences(given: Given, source: Source, table: Table) -> list[_Sentence]:
    rows = [Row(n, _fields(source, line)) for n, line in enumerate(source.take(), 1)]
    counts = Counter(len(row.cells) for row in rows if any(row.cells))
    if not counts or (width := counts.most_common(1)[0][0]) < 2:
        raise DataError(f"{source.path} has no tags: write a token and its tag on each line")
    whole = [row.cells for row in rows if len(row.cells) == width][:10_000]
    placed = [i for i in range(1, width) if _are_placed(Counter(cells[i] for cells in whole))]
    if width > 2 and not placed:
        raise DataError(
            f"{source.path} has {width} columns, and none with tags such as B-PER: keep only the "
            "tokens and the tags"
        )
    tag = placed[-1] if placed else 1
    token = int(tag > 1 and 2 * sum(cells[0].isdigit() for cells in whole) > len(whole))

    def is_remark(cells: list[str]) -> bool:
        is_token = len(cells) == width and (not placed or _is_placed(cells[tag]))
        is_comment = cells[0].startswith("#") and (not is_token or "=" in cells[1:2])
        return is_comment or cells[0] == "-DOCSTART-"

    rows = [row for row in rows if not is_remark(row.cells)]
    for index, (_, cells) in enumerate(rows[:50]):
        keys = [column_key(cell) for cell in cells]
        if len(keys) == width and keys[token] in _HEADER_WORDS and keys[tag] in _TAGS:
            rows = rows[index + 1 :]
            break

    def sentence_of(some: list[Row]) -> _Sentence:
        for line, cells in some:
            if len(cells) != width or not (cells[token] and cells[tag]):
                found = f"{quoted(' '.join(cells))} is not {width} columns, as the other lines are"
                raise table.error(line, f"{found}. Write a token and its tag, with a tab between")
        tokens = [table.text_of(row.cells[token], row.line, 0) for row in some]
        return _Sentence(tokens, [row.cells[tag] for row in some], [row.line for row in some])

    groups = groupby(rows, lambda row: any(row.cells))
    return given.parsed((list(some) for is_filled, some in groups if is_filled), sentence_of)


def _from_lists(table: Table, row: Row, *columns: int) -> _Sentence:
    tokens, tags = (list_in(table, row, i) or table.filled(row, i).split() for i in columns)
    if len(tokens) != len(tags) or not all(tags):
        found = f"there are {len(tokens)} tokens and {sum(map(bool, tags))} tags"
        raise table.error(row.line, f"{found}. Give each token one tag")
    return _Sentence(tokens, tags, [row.line] * len(tags))


def _is_placed(tag: str) -> bool:
    return tag.upper() == OUTSIDE or bool(_PLACED.fullmatch(tag))


def _are_placed(counts: Counter[str]) -> bool:
    marked = Counter(_is_placed(tag) for tag in counts.elements() if tag.upper() not in "O0")
    return marked[True] > marked[False]


def _have_places(given: Given, sentences: list[_Sentence]) -> bool:
    counts = Counter(tag for sentence in sentences for tag in sentence.tags)
    if counts and all(tag.lstrip("-").isdigit() for tag in counts):
        raise DataError(
            f"{given.name}: the tags are numbers, which do not tell where an entity begins. Write "
            "their names, such as B-PER, or give a datasets.Dataset that has them as a ClassLabel"
        )
    return _are_placed(counts)


def _from_tags(table: Table, sentence: _Sentence, has_places: bool) -> Example:
    tokens, tags, spelled = [], [], dict[str, str]()
    for token, tag, line in zip(*sentence, strict=True):
        if has_places and not _is_placed(tag):
            raise table.error(line, f"the tag {quoted(tag)} is not like O or B-PER. Correct it")
        if token:
            tokens.append(token)
            place, kind = (f"{tag[0].upper()}-", tag[2:]) if has_places else ("", tag)
            kind = spelled.setdefault(label_key(kind), kind)
            tags.append(OUTSIDE if tag.upper() == OUTSIDE else place + kind)
    if not tokens:
        raise table.error(sentence.lines[0], "there is no token. Fill it in or delete the row")
    starts = accumulate((len(token) + 1 for token in tokens), initial=0)
    words = [(start, start + len(token)) for start, token in zip(starts, tokens, strict=False)]
    entities = [(words[first][0], words[last][1], kind) for kind, first, last in entities_of(tags)]
    return Example((" ".join(tokens),), Tagged(entities, words), sentence.lines[0])


def _holds_spans(row: Row, column: int) -> bool:
    return isinstance(cell := row.cells[column], list) and any(
        type(x) in (list, dict) for x in cell
    )


def _from_spans(table: Table, row: Row, texts: int, column: int) -> Example:
    table.filled(row, texts)
    text, spans = str(row.cells[texts]), row.cells[column]  # as it is, since offsets count in it
    if not isinstance(spans, list):
        raise table.error(
            row.line,
            f"{table.columns[column]!r} must be a list, in JSON or Parquet, such as "
            '[{"start": 0, "end": 4, "label": "PER"}], or [] for none',
        )
    entities = sorted({_entity(table, row.line, text, span, column) for span in spans})
    for (start, end, _), (other, last, _) in pairwise(entities):
        if other < end:
            both = f"{quoted(text[start:end])} and {quoted(text[other:last])}"
            raise table.error(row.line, f"the spans {both} overlap. Keep one of them")
    return Example((text,), Tagged(entities, None), row.line)


def _entity(table: Table, line: int, text: str, span: Any, column: int) -> tuple[int, int, str]:
    shown = span.get("text") if isinstance(span, dict) else None
    if isinstance(span, dict):
        span = [next((span[key] for key in keys if key in span), None) for keys in _SPAN_KEYS]
    start, end, kind = span if isinstance(span, list | tuple) and len(span) == 3 else [None] * 3
    kind = table.text_of(
        kind[0] if isinstance(kind, list) and len(kind) == 1 else kind, line, column
    )
    if not (type(start) is type(end) is int and kind):
        raise table.error(line, "a span lacks its start, its end or its label. Give all three")
    piece = text[start:end]
    if not (0 <= start < end <= len(text) and piece.strip()) or shown not in (None, piece):
        raise table.error(
            line,
            f"the span from {start} to {end} is {quoted(piece)}, in a text of {len(text):,} "
            "characters. Count characters from 0, and end after the last",
        )
    start += len(piece) - len(piece.lstrip())
    return start, start + len(piece.strip()), kind
