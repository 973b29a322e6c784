"""Writing users' files, and reading them as the commands do."""

import csv
import io
from pathlib import Path

import openpyxl

from bitlean.data.columns import ColumnNames
from bitlean.data.given import Reading
from bitlean.data.source import opened
from bitlean.data.texts import read_texts
from bitlean.training.tasks import load_dataset

ROWS = [
    ("Café au lait, très bon", "good"),
    ('"Never again"; so rude', "bad"),
    ("Worth every €", "good"),
    ('A 5" crack', "bad"),
]


def delimited(rows=ROWS, header=("text", "label"), **dialect):
    writer = csv.writer(buffer := io.StringIO(), **{"lineterminator": "\n", **dialect})
    writer.writerows([header, *rows])
    return buffer.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook(write_only=True)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(buffer := io.BytesIO())
    return buffer.getvalue()


def write(folder, content, name="data.csv"):
    (path := folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def load(data, task="classification", evaluation=None, holdout=0, **reading):
    return load_dataset(task, data, evaluation, Reading(**reading), holdout, seed=0)[1]


def read(
    folder,
    content,
    name="data.csv",
    evaluation=None,
    encoding=None,
    holdout=0,
    task="classification",
    skip=False,
    **named,
):
    eval_path = write(folder, evaluation, f"eval{Path(name).suffix}") if evaluation else None
    reading = {"columns": ColumnNames(**named), "encoding": encoding, "skip_bad_rows": skip}
    return load(write(folder, content, name), task, eval_path, holdout, **reading)


def rows_of(dataset):
    return [(*example.texts, example.label) for example in dataset.train]


def texts_of(folder, content, name="data.csv", pairs=False, encoding=None, **named):
    with opened(write(folder, content, name), encoding) as source:
        blocks = read_texts(source, ColumnNames(**named), pairs)
        return [row.texts if pairs else row.texts[0] for block in blocks for row in block]
