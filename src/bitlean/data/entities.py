"""Texts with entities: a row for each token, lists of tokens and tags, or spans of characters."""

from collections import Counter
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from bitlean.data.cells import Spellings, in_order, label_key, list_in
from bitlean.data.columns import column_key, find_column, find_text_columns
from bitlean.data.dataset import Example, Rows, names_for
from bitlean.data.given import Given
from bitlean.data.messages import DataError, listed, log, quoted
from bitlean.data.table import Row, Table
from bitlean.data.tags import OUTSIDE, entities_of, split_tag
from bitlean.data.token_rows import (
    SPANS,
    TAGS,
    TOKEN_COLUMNS,
    Sentence,
    are_placed,
    conll_sentences,
    has_a_row_per_token,
    is_conll,
    is_placed,
    table_sentences,
)

_SPAN_KEYS = (
    ("start", "start_offset", "begin"),
    ("end", "end_offset"),
    ("label", "labels", "type", "tag", "entity", "entity_group"),
)


class Tagged(NamedTuple):
    """An example's label, in offsets of its text."""

    entities: list[tuple[int, int, str]]
    words: list[tuple[int, int]] | None  # if the text came as tokens


def read_entities(given: Given, trained: Rows | None) -> Rows:
    """Its labels are tags in BIO, unless the file's have no such prefixes."""
    named, has_places = names_for(given, None, *TOKEN_COLUMNS, *SPANS), True
    if named.text_pair:
        raise DataError("tagging reads single texts: leave out --text-pair-column")
    if (source := given.rewound()) and is_conll(source):
        if named.text or named.label:
            raise DataError(f"{source.path} is CoNLL, whose columns have no names: name none")
        table = Table(source.path, 1, ["token", "tag"], [])
        sentences, columns = conll_sentences(given, source, table), tuple[str, ...]()
    else:
        table = given.table(named)
        keys = [column_key(name) for name in table.columns]
        text, label = (
            next((key for key in some if key in keys), None)
            for some in (TOKEN_COLUMNS, (*TAGS, *SPANS))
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
        sentences, columns = None, (table.columns[texts],) if has_spans else ()
        if has_spans:
            examples = given.parsed(table.rows, lambda row: _from_spans(table, row, texts, marks))
        elif has_a_row_per_token(table, texts, marks):
            sentences = table_sentences(given, table, texts, marks)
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


def _from_lists(table: Table, row: Row, *columns: int) -> Sentence:
    """Of a row with a list of tokens and one of tags."""
    tokens, tags = (list_in(table, row, i) or table.filled(row, i).split() for i in columns)
    if len(tokens) != len(tags) or not all(tags):
        found = f"there are {len(tokens)} tokens and {sum(map(bool, tags))} tags"
        raise table.error(row.line, f"{found}. Give each token one tag")
    return Sentence(tokens, tags, [row.line] * len(tags))


def _have_places(given: Given, sentences: list[Sentence]) -> bool:
    """Whether the tags tell their place in an entity, as B-PER does."""
    counts = Counter(tag for sentence in sentences for tag in sentence.tags)
    if counts and all(tag.lstrip("-").isdigit() for tag in counts):
        raise DataError(
            f"{given.name}: the tags are numbers, which do not tell where an entity begins. Write "
            "their names, such as B-PER, or give a datasets.Dataset that has them as a ClassLabel"
        )
    return are_placed(counts)


def _from_tags(table: Table, sentence: Sentence, has_places: bool) -> Example:
    """Its text is the tokens with a space between them."""
    tokens, tags, spelled = [], [], dict[str, str]()
    for token, tag, line in zip(*sentence, strict=True):
        if has_places and not is_placed(tag):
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
    if isinstance(cell := row.cells[column], list):
        return any(type(x) in (list, dict) for x in cell)
    return str(cell)[:2] in ("[[", "[{", "[(")


def _from_spans(table: Table, row: Row, texts: int, column: int) -> Example:
    """Of a row with a text and a list of its entities' offsets."""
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
    """A span's start, end and label, without the spaces at its ends."""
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
