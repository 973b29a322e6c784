"""Writing users' files, and reading them as the commands do."""

import csv
import io

import openpyxl

from bitlean.data.columns import ColumnNames
from bitlean.data.examples import load_dataset
from bitlean.data.source import opened
from bitlean.data.texts import read_texts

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


def read(folder, content, name="data.csv", evaluation=None, encoding=None, holdout=0, **named):
    eval_path = write(folder, evaluation, "eval.csv") if evaluation else None
    path = write(folder, content, name)
    return load_dataset(path, eval_path, ColumnNames(**named), encoding, holdout, seed=0)


def rows_of(dataset):
    return [(*example.texts, example.label) for example in dataset.train]


def texts_of(folder, content, name="data.csv", pairs=False, **named):
    with opened(write(folder, content, name)) as source:
        blocks = read_texts(source, ColumnNames(**named), pairs)
        return [row.texts if pairs else row.texts[0] for block in blocks for row in block]
