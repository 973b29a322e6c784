"""Files as people save them give the clean file's examples, or an error with the line and cause."""

import csv
import gzip
import json
import random
import sys
import unicodedata

import pandas as pd
import pytest

from bitlean.data import source
from bitlean.data.messages import DataError
from tests.data.files import ROWS, delimited, load, read, rows_of, texts_of, workbook

CSV = delimited()
RAW_TSV = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)


SHEET = [("text", "label"), *ROWS]

SAME = {
    "clean": CSV,
    **{name: CSV.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32")},
    **{f"{name} without a mark": CSV.encode(name) for name in ("utf-16-le", "utf-16-be")},
    "Excel's Unicode text": delimited(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "semicolons": delimited(delimiter=";"),
    "Excel's separator line": "sep=;\n" + delimited(delimiter=";"),
    "pipes": delimited(delimiter="|"),
    "all quoted": delimited(quoting=csv.QUOTE_ALL),
    "all quoted, tabs": delimited(quoting=csv.QUOTE_ALL, delimiter="\t"),
    "CRLF": CSV.replace("\n", "\r\n"),
    "CR": CSV.replace("\n", "\r"),
    "CR CR LF": CSV.replace("\n", "\r\r\n"),
    "blank rows": "\n" + CSV.replace("good\n", "good\n\n,\n  \n"),
    "title": "Review, by label\n\nExported,2026-01-05\n" + CSV,
    "padded title": "Reviews,\n,\n" + CSV,
    "title with a column's name": "Title,Film reviews\n" + delimited(header=("phrase", "label")),
    "title with a label's name": "Sentiment, March\n\n" + delimited(header=("text", "verdict")),
    "repeated header in another case": CSV + "Text,Label\n",
    "header case": delimited(header=(" TEXT", "Label ")),
    "trailing separators": CSV.replace("\n", ",\n"),
    "row numbers": delimited([(i, *row) for i, row in enumerate(ROWS)], ("", "text", "verdict")),
    "other columns": delimited([(b, "x", a) for a, b in ROWS], ("Class", "source", "Review")),
    "repeated header": delimited(ROWS[:2]) + "\ufeff" + delimited(ROWS[2:]),
    "decomposed accents": unicodedata.normalize("NFD", CSV),
    "label case": CSV.replace('crack",bad', 'crack", BAD '),
    "label with a period": CSV.replace('crack",bad', 'crack",bad.'),
    "no-break spaces": CSV.replace(" ", "\xa0"),
    "Markdown fence": f"```csv\n{CSV}```\n",
    "stray quotes in a TSV": RAW_TSV,
    "JSON Lines": JSONL,
    "JSON Lines, loose": "\ufeff" + JSONL.replace("\n", ",\r\n\r\n").replace('"text"', '"Text"', 1),
    "JSON array": json.dumps(RECORDS, indent=2),
    "gzip": gzip.compress(CSV.encode("utf-16")),
    "gzip, in two members": gzip.compress(JSONL[:9].encode()) + gzip.compress(JSONL[9:].encode()),
    "Parquet": pd.DataFrame(RECORDS, index=[7, 3, 5, 1]).to_parquet(),
    "xlsx": workbook(Data=SHEET),
    "xlsx, below a title": workbook(Data=[["Export"], [], *([None, *row] for row in SHEET), [""]]),
    "xlsx, after notes": workbook(Empty=[], Notes=[["Review", "by Monday"]], Data=SHEET),
    "a name on two lines": delimited(header=("Review\ntext", "label")),
}


@pytest.mark.parametrize("form", SAME)
def test_gives_the_clean_files_rows(tmp_path, form):
    dataset = read(tmp_path, SAME[form])
    assert rows_of(dataset) == ROWS
    assert dataset.labels == ["bad", "good"]
    if form not in ("title with a column's name", "blank rows"):
        assert texts_of(tmp_path, SAME[form]) == [text for text, _ in ROWS]


@pytest.mark.parametrize("header", ["text\tlabel", "text\tlabel\toptional note"])
def test_two_stray_quotes_do_not_join_the_lines_between_them(tmp_path, caplog, header):
    content = header + '\n"so it begins\ta\nmiddle\tb\nand ends"\ta\n'
    texts = [row[0] for row in rows_of(read(tmp_path, content))]
    assert texts == ['"so it begins', "middle", 'and ends"']
    assert "line 2: the lines between two double quotes may be one text or several" in caplog.text


REFUSED = {
    "is empty": " \n",
    "has no rows": "text,label\n",
    "cannot read .* as xlsx": b"PK\x03\x04...",
    "cannot read .* as Parquet": SAME["Parquet"][:-9],
    "is cut off or damaged": SAME["gzip"][:-9],
    "is a PDF": b"%PDF-1.7",
    "line 3: 'label' is empty. Fill": workbook(Data=[*SHEET[:2], ["a", "=A1"]]),
    "line 1: 'text' holds bytes": pd.DataFrame({"text": [b"a"], "label": [1]}).to_parquet(),
    "the header is missing": "How do I pay?,question\nNice shop,comment\n",
    "line 1: cannot tell .* 'fine', 'good'.*add a header": "fine,good\nawful,bad\n",
    "line 1: cannot tell which column holds the label": "text,a,b\nx,1,2\n",
    "line 1: more than one column is called 'label'": "text,label,Label\nx,1,2\n",
    "line 6: there are 3 fields": CSV + "one, two,good\n",
    "line 6: there are 3 fields, but": RAW_TSV + "one\ttwo\tgood\n",
    "line 6: a field opens with a double quote": CSV + '"open,good\nnext,bad\n',
    r"line 6: 'label' is empty.* 1 more rows are bad too \(7\). --skip-bad-rows": CSV
    + "no label\n,good\n",
    "line 6: the label '#N/A' stands for a missing value": CSV + "x,#N/A\n",
    "line 6: this looks like a row of totals": CSV + "Total,4\n",
    "line 4: the label 'about 1' is no number": "text,label\na,0\nb,0\nc,about 1\n",
    "every row has the label 'x'": "text,label\na,x\nb,x\n",
    "line 6: this is not utf-8.*--encoding": CSV.encode() + b"\x81\x8d,good\n",
    "30 different labels .* regression": delimited([("a", index / 7) for index in range(30)]),
    "line 5: this is not JSON": JSONL + '{"text": "cut of',
    "line 5: this is not JSON .too long": JSONL + "[" * 100_000,
    "line 5: each line must be an object": JSONL + '["a", "b"]',
    "line 5: 'label' holds several values, as for multi-label": JSONL
    + '{"text": "a", "label": ["x", "y"]}',
    "line 5: 'text' is empty": JSONL + '{"text": null, "label": "bad"}',
    "line 5: 'text' is empty. Fill": JSONL + '{"text": NaN, "label": "bad"}',
    "line 1: cannot tell .* 'Satz', 'Art'": "Satz,Art\na,question\nb,answer\nc,question\n",
    "line 5: 'text' holds half of": JSONL + '{"text": "\\ud83d", "label": "bad"}',
}


@pytest.mark.parametrize("message", REFUSED)
def test_names_the_line_and_the_cause(tmp_path, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, REFUSED[message])


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (path := tmp_path / "huge.csv").open("wb") as file:
        file.truncate(source.MAX_BYTES + 1)
    with pytest.raises(DataError, match="over the limit of 1024 MiB"):
        load(path)


@pytest.mark.parametrize("text", ["zu süß… „Spaß“ für Jörg", "“CAFÉ”", "well…………", "«café…»"])
def test_western_text_that_resembles_other_encodings(tmp_path, text):
    content = f"text,label\n{text},a\nb,b\n".encode("cp1252")
    assert rows_of(read(tmp_path, content, encoding="cp1252"))[0][0] == text
    with pytest.raises(DataError, match=r"line 2: this is not utf-8.*--encoding cp1252"):
        read(tmp_path, content)


def test_another_encoding_can_be_named(tmp_path):
    content = "text,label\nотлично,good\nплохо,bad\n".encode("cp1251")
    with pytest.raises(DataError, match="line 2: this is not ascii"):
        read(tmp_path, content, encoding="ascii")
    assert rows_of(read(tmp_path, CSV.encode("utf-16"), encoding="cp1251")) == ROWS
    assert rows_of(read(tmp_path, content, encoding="cp1251"))[0] == ("отлично", "good")
    with pytest.raises(DataError, match="no text encoding"):
        read(tmp_path, content, encoding="russian")


def test_columns_are_found_or_named(tmp_path):
    content = "idx,Premise,Hypothesis,Gold label,Mood\n1,a,b,x,up\n2,c,d,y,down\n"
    assert rows_of(read(tmp_path, content))[0] == ("a", "b", "x")
    assert rows_of(read(tmp_path, content, text="hypothesis", label="mood"))[0] == ("b", "up")
    assert rows_of(read(tmp_path, content, text="Mood", text_pair="idx"))[0] == ("up", "1", "x")
    with pytest.raises(DataError, match="no column 'tone'; the columns are 'idx', 'Premise'"):
        read(tmp_path, content, label="tone")
    with pytest.raises(DataError, match="two purposes"):
        read(tmp_path, content, text="mood", label="mood")


def test_numbers_are_one_label_however_written_and_sort_by_value(tmp_path):
    labels = ["10", "2.0", "2", "1e1", "\N{FULLWIDTH DIGIT TWO}", "-1", "007"]
    assert read(tmp_path, delimited([("a", x) for x in labels])).labels == ["-1", "2", "007", "10"]


def test_the_eval_file_must_fit_the_training_file(tmp_path):
    assert read(tmp_path, CSV, evaluation="text,label\nx,GOOD\n").evaluation[0].label == "good"
    with pytest.raises(DataError, match=r"eval.csv, line 3: the label 'fair' is not among"):
        read(tmp_path, CSV, evaluation="text,label\nx,good\ny,fair\n")
    with pytest.raises(DataError, match="pairs of texts"):
        read(tmp_path, CSV, evaluation="text1,text2,label\nx,y,good\n")


def test_held_out_rows_are_apart_and_leave_every_label_in_training(tmp_path):
    rows = [(f"text {index}", "ab"[index % 2]) for index in range(40)] + [("only one", "c")]
    dataset = read(tmp_path, delimited(rows), holdout=0.25)
    assert sorted(example.label for example in dataset.evaluation) == ["a"] * 5 + ["b"] * 5
    assert sorted(example.line for example in dataset.train + dataset.evaluation) == [*range(2, 43)]


@pytest.mark.parametrize("classes", [2, 5])
def test_no_text_is_on_both_sides(tmp_path, classes):
    generator = random.Random(0)
    spellings = ["text {}", "Text  {}"] * 5
    rows = [(text.format(i), generator.randrange(classes)) for text in spellings for i in range(30)]
    dataset = read(tmp_path, delimited(rows), holdout=0.1)
    trained, held_out = (
        {example.texts[0].split()[1] for example in side}
        for side in (dataset.train, dataset.evaluation)
    )
    assert dataset.evaluation_name == "held-out rows" and 2 <= len(held_out) <= 5
    assert not trained & held_out and len(dataset.train + dataset.evaluation) == 300


def test_a_label_keeps_a_training_row_though_its_text_recurs(tmp_path):
    rows = [(f"text {index}", "a") for index in range(9)] + [(f"text {i}", i) for i in range(9)]
    dataset = read(tmp_path, delimited(rows), holdout=0.9)
    assert {example.label for example in dataset.train} == set(dataset.labels)


def test_evaluation_texts_that_are_trained_on_are_counted(tmp_path, caplog):
    read(tmp_path, CSV, evaluation="text,label\nworth every €,good\nnew,bad\n")
    assert "eval.csv: 1 of its 2 texts are also trained on" in caplog.text


def test_the_eval_file_is_read_by_the_columns_of_training(tmp_path):
    content, evaluation = "Feedback,label\na,x\nb,y\n", "Title,Feedback,label\nno,yes,x\n"
    assert read(tmp_path, content, evaluation=evaluation).evaluation[0].texts == ("yes",)


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        ([f"{step / 5}" for step in range(26)], "regression"),
        (["0,2", "0,4", "1"], "regression"),
        (["pos,film", "neg,film", "pos,book"], "multi-label"),
        (["['pos', 'film']", "['pos']"], "multi-label"),
        (["pos film", "pos", "film"], "multi-label"),
        (range(26), None),
        (["Arts, Music", "Sport", "very good", "good", "C++", "C"], None),
    ],
)
def test_labels_of_another_task_are_classes_with_a_warning(tmp_path, caplog, labels, task):
    dataset = read(tmp_path, delimited([("a", label) for label in labels] * 3))
    assert len(dataset.labels) == len(labels)
    assert f"call for --task {task}" in caplog.text if task else not caplog.text


def test_unnamed_columns_are_left_out_with_a_warning(tmp_path, caplog):
    dataset = read(tmp_path, "text,label,,\nhello,a,,\nbye,b,note,\n")
    assert rows_of(dataset) == [("hello", "a"), ("bye", "b")]
    assert "line 3: 'note' is in a column without a name" in caplog.text


def test_a_row_that_holds_a_columns_name_is_no_header(tmp_path):
    rows = [("great", "praise"), ("why so", "question"), ("so", "rant")]
    assert rows_of(read(tmp_path, delimited(rows, ("text", "type")))) == rows


def test_the_sheets_that_are_not_read_are_named(tmp_path, caplog):
    assert rows_of(read(tmp_path, workbook(March=SHEET, April=SHEET[:3]))) == ROWS
    assert "the sheet 'March' is read, not 'April'" in caplog.text


@pytest.mark.parametrize(("form", "module"), [("Parquet", "pyarrow.parquet"), ("xlsx", "openpyxl")])
def test_a_missing_library_names_the_extra(tmp_path, monkeypatch, form, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DataError, match=r'pip install "\.\[data\]"'):
        read(tmp_path, SAME[form])
