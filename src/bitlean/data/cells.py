"""Labels, lists and numbers, in the forms in which they are typed into cells or saved there."""

import ast
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from bitlean.data.messages import listed, log, quoted
from bitlean.data.table import Row, Table

NUMBER = re.compile(r"[+-]?[0-9]{1,99}(\.[0-9]*)?([eE][+-]?[0-9]{1,2})?")
_TRUTHS = {
    **dict.fromkeys(("1", "true", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "false", "no", "n"), False),
}
_ONE_OR_ZERO = re.compile(r"[01](,00?|\.0*)?(e[+-]?0+)?")  # but 1,000 may be a thousand

# What spreadsheets and data frames write where a value is missing.
_NO_VALUE = re.compile(r"nan|[+-]?inf(inity)?|null|#?n/a|<na>|#[a-z/0]+[!?]", re.IGNORECASE)
_LIST_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,'"][^,]*""", re.DOTALL)
_WITH_DECIMAL_MARK = {
    mark: re.compile(
        rf"[+-]?(?=[{mark}]?\d)([1-9]\d{{0,2}}([{group} ']\d{{3}})+|\d*)([{mark}]\d*)?"
        r"([eE][+-]?\d{1,3})?"
    )
    for mark, group in (".,", ",.")
}
_LARGEST = 1e30  # float32 has room for its sums


def plain_label(table: Table, line: int, label: str) -> str:
    """Write 1.0, 1e0 and a full-width 1 as 1. Codes such as 007 and 1.10 stay as they are."""
    if _NO_VALUE.fullmatch(label):
        raise table.error(
            line,
            f"the label {label!r} stands for a missing value. Fill it in or delete the row; if "
            "it is a class, give it another name",
        )
    number = _narrow(label)
    if not NUMBER.fullmatch(number):
        return " ".join(label.split())
    value = Decimal(number)
    return str(int(value)) if not number.isdigit() and value == int(value) else number


def _narrow(text: str) -> str:
    """With full-width digits and the typeset minus as ASCII's."""
    return unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-")


def truth_of(cell: str) -> bool | None:
    """Of a flag, such as yes, 1, 1.00 or 1E+00. None if it is no flag."""
    text = _narrow(cell.strip()[:99]).casefold()
    return _TRUTHS.get(text[:1] if _ONE_OR_ZERO.fullmatch(text) else text)


def label_key(label: str) -> str:
    """Equal for spellings of one label."""
    return unicodedata.normalize("NFKC", label).casefold().removesuffix(".")


def in_order(labels: Iterable[str]) -> list[str]:
    """The distinct labels: by value if all are numbers, else by the alphabet."""
    distinct = list(dict.fromkeys(labels))
    return sorted(distinct, key=float if all(map(NUMBER.fullmatch, distinct)) else str.casefold)


class Spellings:
    """Labels that differ only in case, width or a final period are one, in its usual spelling."""

    def __init__(self, found: Iterable[str], known: list[str] | None) -> None:
        self._usual: dict[str, str] = {}
        counts = Counter(found)
        for label in [label for label, _ in counts.most_common()] if known is None else known:
            if (usual := self._usual.setdefault(label_key(label), label)) != label:
                log.info(f"the label {quoted(label)} is read as {quoted(usual)}")
        self._known = list(self._usual.values())
        numbered = {str(index): label for index, label in enumerate(known or ())}
        is_named = not any(map(NUMBER.fullmatch, self._known))
        if counts and is_named and counts.keys() <= numbered.keys():
            log.warning(f"the labels are numbers, and are read from 0 on as {listed(self._known)}")
            self._usual = numbered

    def usual(self, table: Table, line: int, label: str) -> str:
        """The label as training spells it; one that training lacks is an error."""
        if (usual := self._usual.get(label_key(label))) is None:
            raise table.error(
                line,
                f"the label {quoted(label)} is not among those trained on "
                f"({listed(self._known)}). Correct it or delete the row",
            )
        return usual


def list_in(table: Table, row: Row, column: int) -> list[str] | None:
    """The items of a cell that holds a list, or the text that Python, NumPy or JSON made of one."""
    value: Any = row.cells[column]
    if isinstance(value, str) and (text := value.strip())[:1] + text[-1:] in ("[]", "()", "{}"):
        try:
            value = [
                ast.literal_eval(item) if item[0] in "'\"" else item
                for item in _LIST_ITEM.findall(text[1:-1])
            ]
        except (ValueError, SyntaxError):
            return None
        value = [_joined_surrogates(item) for item in value]
    if not isinstance(value, list):
        return None
    return [table.text_of(item, row.line, column) for item in value]


def _joined_surrogates(text: str) -> str:
    """Python reads JSON's two escapes of an emoji as two characters."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


class Numbers:
    """A column's. Whether its decimal mark is a point or a comma is told by all of its cells."""

    def __init__(self, table: Table, column: int) -> None:
        self._table, self._column, self._mark = table, column, "."
        cells = [(row.line, row.cells[column]) for row in table.rows]
        texts = [(line, _narrow(cell).strip()) for line, cell in cells if isinstance(cell, str)]
        point, comma = (
            sum(bool(form.fullmatch(text)) for _, text in texts)
            for form in _WITH_DECIMAL_MARK.values()
        )
        self._mark = "," if comma > point else "."
        for line, text in texts if comma == point else ():
            if "," in text and all(form.fullmatch(text) for form in _WITH_DECIMAL_MARK.values()):
                raise table.error(
                    line,
                    f"the comma of {quoted(text)} may mark decimals or thousands. Write the "
                    "numbers with decimal points, and no other marks",
                )

    def of(self, row: Row) -> float:
        table, name = self._table, self._table.columns[self._column]
        text = _narrow(table.filled(row, self._column))
        if text.casefold() in ("true", "false", "yes", "no"):
            return float(_TRUTHS[text.casefold()])
        mark = self._mark if isinstance(row.cells[self._column], str) else "."
        if _WITH_DECIMAL_MARK[mark].fullmatch(text):
            value = float(re.sub(rf"[^\d{mark}eE+-]", "", text).replace(",", "."))
            if abs(value) <= _LARGEST:
                return value
        raise table.error(
            row.line,
            f"{name!r} holds {quoted(text)}, which is no number such as 3{mark}5 (of at most "
            f"{_LARGEST:g}, and without a unit). Correct it or delete the row",
        )
