"""Files as people save them give the clean file's examples, or an error with the line and cause."""

import csv
import io
import json
import unicodedata

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from bitlean.cli import text_files
from bitlean.cli.columns import ColumnNames
from bitlean.cli.examples import load_dataset
from bitlean.cli.messages import UserError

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


CSV = delimited()
RAW_TSV = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)


def read(folder, content, name="data.csv", evaluation=None, encoding=None, holdout=0, **named):
    (path := folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    if evaluation:
        (folder / "eval.csv").write_text(evaluation, encoding="utf-8")
    eval_path = folder / "eval.csv" if evaluation else None
    return load_dataset(path, eval_path, ColumnNames(**named), encoding, holdout, seed=0)


def rows_of(dataset):
    return [(*example.texts, example.label) for example in dataset.train]


SAME = {
    "clean": CSV,
    **{name: CSV.encode(name) for name in ("utf-8-sig", "utf-16", "utf-32", "cp1252")},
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
}


@pytest.mark.parametrize("form", SAME)
def test_gives_the_clean_files_rows(tmp_path, form):
    dataset = read(tmp_path, SAME[form])
    assert rows_of(dataset) == ROWS
    assert dataset.labels == ["bad", "good"]


@pytest.mark.parametrize("header", ["text\tlabel", "text\tlabel\toptional note"])
def test_two_stray_quotes_do_not_join_the_lines_between_them(tmp_path, header):
    content = header + '\n"so it begins\ta\nmiddle\tb\nand ends"\ta\n'
    texts = [row[0] for row in rows_of(read(tmp_path, content))]
    assert texts == ['"so it begins', "middle", 'and ends"']


@given(
    texts=st.lists(st.text('ab ,;|\t"\né', min_size=1).filter(str.strip), min_size=2, max_size=5),
    delimiter=st.sampled_from(",;\t"),
    text_first=st.booleans(),
)
def test_whatever_the_csv_module_writes_reads_back(tmp_path_factory, texts, delimiter, text_first):
    # Line breaks and tabs in one quoted field can look exactly like rows with stray quotes.
    assume(delimiter != "\t" or not any("\t" in text and "\n" in text for text in texts))
    rows = [(text.strip(), "xy"[index % 2]) for index, text in enumerate(texts)]
    order = slice(None, None, 1 if text_first else -1)
    content = delimited([row[order] for row in rows], ("text", "label")[order], delimiter=delimiter)
    assert rows_of(read(tmp_path_factory.mktemp("data"), content)) == rows


REFUSED = {
    "is empty": " \n",
    "has no rows": "text,label\n",
    "is a workbook": b"PK\x03\x04...",
    "line 1: cannot tell .* 'fine', 'good'.*add a header": "fine,good\nawful,bad\n",
    "line 1: cannot tell which column holds the label": "text,a,b\nx,1,2\n",
    "line 1: more than one column is called 'label'": "text,label,Label\nx,1,2\n",
    "line 6: there are 3 fields": CSV + "one, two,good\n",
    "line 6: there are 3 fields, but": RAW_TSV + "one\ttwo\tgood\n",
    "line 6: a field opens with a double quote": CSV + '"open,good\nnext,bad\n',
    r"line 6: 'label' is empty \(1 more rows have gaps: lines 7\)": CSV + "no label\n,good\n",
    "line 6: the label '#N/A' stands for a missing value": CSV + "x,#N/A\n",
    "line 6: this looks like a row of totals": CSV + "Total,4\n",
    "line 4: the label 'about 1' is no number": "text,label\na,0\nb,0\nc,about 1\n",
    "every row has the label 'x'": "text,label\na,x\nb,x\n",
    "30 different labels": delimited([("a", index / 7) for index in range(30)]),
    "line 6: this is not UTF-8": CSV.encode() + b"caf\xe9,good\n",
    "line 2: this is not UTF-8.*--encoding": "text,label\nотличный фильм,good\n".encode("cp1251"),
    "line 5: this is not JSON": JSONL + '{"text": "cut of',
    "line 5: this is not JSON .too long": JSONL + "[" * 100_000,
    "line 5: each line must be an object": JSONL + '["a", "b"]',
    "line 5: 'label' holds several values": JSONL + '{"text": "a", "label": ["x", "y"]}',
    "line 5: 'text' is empty": JSONL + '{"text": null, "label": "bad"}',
    "line 5: 'text' is empty. Fill": JSONL + '{"text": NaN, "label": "bad"}',
    "line 1: cannot tell .* 'Satz', 'Art'": "Satz,Art\na,question\nb,answer\nc,question\n",
    "line 5: 'text' holds half of": JSONL + '{"text": "\\ud83d", "label": "bad"}',
}


@pytest.mark.parametrize("message", REFUSED)
def test_names_the_line_and_the_cause(tmp_path, message):
    with pytest.raises(UserError, match=message):
        read(tmp_path, REFUSED[message])


def test_a_file_over_the_limit_is_refused_unread(tmp_path):
    with (path := tmp_path / "huge.csv").open("wb") as file:
        file.truncate(text_files.MAX_BYTES + 1)
    with pytest.raises(UserError, match="over the limit of 1024 MiB"):
        text_files.read_text(path)


@pytest.mark.parametrize("text", ["zu süß… „Spaß“ für Jörg", "“CAFÉ”", "well…………", "«café…»"])
def test_western_text_that_resembles_other_encodings(tmp_path, text):
    assert rows_of(read(tmp_path, f"text,label\n{text},a\nb,b\n".encode("cp1252")))[0][0] == text


def test_another_encoding_can_be_named(tmp_path):
    content = "text,label\nотлично,good\nплохо,bad\n".encode("cp1251")
    assert rows_of(read(tmp_path, content, encoding="cp1251"))[0] == ("отлично", "good")
    with pytest.raises(UserError, match="no text encoding"):
        read(tmp_path, content, encoding="russian")


def test_columns_are_found_or_named(tmp_path):
    content = "idx,Premise,Hypothesis,Gold label,Mood\n1,a,b,x,up\n2,c,d,y,down\n"
    assert rows_of(read(tmp_path, content))[0] == ("a", "b", "x")
    assert rows_of(read(tmp_path, content, text="hypothesis", label="mood"))[0] == ("b", "up")
    assert rows_of(read(tmp_path, content, text="Mood", text_pair="idx"))[0] == ("up", "1", "x")
    with pytest.raises(UserError, match="no column 'tone'; the columns are 'idx', 'Premise'"):
        read(tmp_path, content, label="tone")
    with pytest.raises(UserError, match="two purposes"):
        read(tmp_path, content, text="mood", label="mood")


def test_numbers_are_one_label_however_written_and_sort_by_value(tmp_path):
    labels = ["10", "2.0", "2", "1e1", "\N{FULLWIDTH DIGIT TWO}", "-1", "007"]
    assert read(tmp_path, delimited([("a", x) for x in labels])).labels == ["-1", "2", "007", "10"]


def test_the_eval_file_must_fit_the_training_file(tmp_path):
    assert read(tmp_path, CSV, evaluation="text,label\nx,GOOD\n").evaluation[0].label == "good"
    with pytest.raises(UserError, match=r"eval.csv, line 3: the label 'fair' is not among"):
        read(tmp_path, CSV, evaluation="text,label\nx,good\ny,fair\n")
    with pytest.raises(UserError, match="pairs of texts"):
        read(tmp_path, CSV, evaluation="text1,text2,label\nx,y,good\n")


def test_held_out_rows_are_apart_and_leave_every_label_in_training(tmp_path):
    rows = [(f"text {index}", "ab"[index % 2]) for index in range(40)] + [("only one", "c")]
    dataset = read(tmp_path, delimited(rows), holdout=0.25)
    assert sorted(example.label for example in dataset.evaluation) == ["a"] * 5 + ["b"] * 5
    assert sorted(example.line for example in dataset.train + dataset.evaluation) == [*range(2, 43)]
