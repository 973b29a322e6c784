"""Texts that belong together: pairs, triplets, or pairs with a score.

An example without a score has the texts (anchor, positive, negative, ...).
"""

import re

from bitlean.data.cells import Numbers, list_in
from bitlean.data.columns import PAIRS, ROW_NUMBERS, SCORES, column_key, find_column
from bitlean.data.dataset import Example, Rows, names_for
from bitlean.data.given import Given
from bitlean.data.messages import DataError, listed, log
from bitlean.data.table import Row, Table

ANCHORS = ("anchor", "query", "question")
POSITIVES = ("positive", "pos", "positives")
_PAIRS = [
    *((first, second) for second in POSITIVES for first in ANCHORS),
    *PAIRS,
    *((first, second) for second in ("answer", "context", "text", "doc") for first in ANCHORS),
    *(("title", second) for second in ("text", "body", "content", "abstract")),
]
_NEGATIVE = re.compile(r"(hard)?neg(ative)?s?\d*")


def read_pairs(given: Given, trained: Rows | None) -> Rows:
    table = given.table(named := names_for(given, trained, *ANCHORS, *(a for a, _ in PAIRS)))
    keys = [column_key(name) for name in table.columns]
    negatives = [index for index, key in enumerate(keys) if _NEGATIVE.fullmatch(key)]
    score_name = named.label or next((n for n in (*SCORES, "label", "labels") if n in keys), None)
    score = None if score_name is None else find_column(table, score_name, bool(named.label))
    first, second = _text_columns(table, named.text, named.text_pair, trained, [score, *negatives])
    if keys[second] in POSITIVES and not named.label:
        score = None  # a miner's own, which says nothing of what is to be learned
    if score is not None and negatives:
        raise DataError(f"{table.path} has both scores and negatives: delete one of the two")
    numbers = None if score is None else Numbers(table, score)

    def texts_in(row: Row, column: int) -> list[str]:
        is_list = isinstance(row.cells[column], list) or keys[column] in ("positives", "negatives")
        found = list_in(table, row, column) if is_list else None
        return list(filter(None, [table.text(row, column)] if found is None else found))

    def examples_of(row: Row) -> list[Example]:
        anchor, positives = table.filled(row, first), texts_in(row, second)
        if not positives:
            raise table.error(row.line, f"{table.columns[second]!r} is empty. Fill it in")
        others = [text for index in negatives for text in texts_in(row, index)]
        if not {anchor, *positives}.isdisjoint(others):
            raise table.error(row.line, "a negative is also the anchor or a positive. Replace it")
        label = numbers and numbers.of(row)
        return [Example((anchor, text, *others), label, row.line) for text in positives]

    examples = [example for some in given.parsed(table.rows, examples_of) for example in some]
    if numbers and len({example.label for example in examples}) == 1:
        raise DataError(
            f"{table.path}: every pair has the score {examples[0].label:g}. Add pairs with "
            "others or, if all belong together, delete that column"
        )
    if not (trained or numbers or negatives) and len({e.texts[1] for e in examples}) == 1:
        raise DataError(f"{table.path} has no two different positives to tell apart: add pairs")
    used = [first, second, *negatives, *([] if score is None else [score])]
    shape = "scored pairs" if numbers else "pairs with negatives" if negatives else "pairs"
    log.info(f"{table.path}: {len(examples):,} {shape} in {listed(table.columns[i] for i in used)}")
    return Rows(examples, [], (table.columns[first], table.columns[second]))


def _text_columns(
    table: Table, text: str | None, pair: str | None, trained: Rows | None, taken: list[int | None]
) -> tuple[int, int]:
    """Those of the anchor and the positive: as named, as in training, or by usual names."""
    keys = [column_key(name) for name in table.columns]
    free = [key for index, key in enumerate(keys) if index not in taken and key not in ROW_NUMBERS]
    wanted = [name and column_key(name) for name in (text, pair)]
    for name in filter(None, (text, pair)):
        find_column(table, name)
    known = [*([tuple(map(column_key, trained.text_columns))] if trained else []), *_PAIRS]
    candidates = [*known, *([tuple(free), tuple(free[::-1])] if len(free) == 2 else [])]
    for names in [tuple(wanted)] if text and pair else candidates:
        is_there = len({*names}) == 2 and (bool(text and pair) or {*names} <= {*free})
        if is_there and all(w in (None, name) for w, name in zip(wanted, names, strict=True)):
            first, second = (given or str(n) for given, n in zip((text, pair), names, strict=True))
            return find_column(table, first, bool(text)), find_column(table, second, bool(pair))
    raise table.error(
        table.header_line,
        f"cannot tell which two columns hold the texts; the columns are "
        f"{listed(table.columns, limit=20)}. Call them anchor and positive, or choose with "
        "--text-column and --text-pair-column",
    )
