"""Texts, each with a number."""

from bitlean.data.cells import Numbers
from bitlean.data.classes import is_total, text_columns
from bitlean.data.columns import SCORES, find_columns
from bitlean.data.dataset import Example, Rows, names_for
from bitlean.data.given import Given
from bitlean.data.messages import DataError
from bitlean.data.table import Row


def read_scores(given: Given, trained: Rows | None) -> Rows:
    """Its one label is the name of the numbers' column."""
    likely = (*(trained.labels if trained else ()), *SCORES)
    table = given.table(named := names_for(given, trained, *likely))
    columns = find_columns(table, named, likely)
    numbers = Numbers(table, columns.label)

    def example_of(row: Row) -> Example:
        texts = tuple(table.filled(row, index) for index in columns.texts)
        if is_total(example := Example(texts, numbers.of(row), row.line)) and row is table.rows[-1]:
            raise table.error(row.line, "this looks like a row of totals. Delete it")
        return example

    examples = given.parsed(table.rows, example_of)
    if not trained and len({example.label for example in examples}) == 1:
        raise DataError(
            f"{table.path}: every row has the value {examples[0].label:g}. Add rows with others, "
            "or choose another column with --label-column"
        )
    names = text_columns(table, columns, len(examples), trained)
    return Rows(examples, [table.columns[columns.label]], names)
