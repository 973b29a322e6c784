"""Questions, each with a context and the answers that count as right."""

from bitlean.data.cells import list_in
from bitlean.data.columns import find_columns
from bitlean.data.dataset import Example, Rows, names_for
from bitlean.data.given import Given
from bitlean.data.table import Row

_ANSWERS = ("answers", "answer")


def read_questions(given: Given, trained: Rows | None) -> Rows:
    named = names_for(given, trained, "question")
    named = named._replace(text=named.text or "question", text_pair=named.text_pair or "context")
    columns = find_columns(table := given.table(named), named, _ANSWERS)

    def example_of(row: Row) -> Example:
        cells = list(row.cells)
        if isinstance(cell := cells[columns.label], dict):  # as in SQuAD
            cells[columns.label] = cell.get("text")
        row = Row(row.line, cells)
        is_list = isinstance(cells[columns.label], list)
        answers = list_in(table, row, columns.label) if is_list else None
        texts = tuple(table.filled(row, index) for index in columns.texts)
        if answers == []:
            raise table.error(row.line, "there is no answer. Fill it in or delete the row")
        return Example(texts, answers or [table.filled(row, columns.label)], row.line)

    return Rows(given.parsed(table.rows, example_of))
