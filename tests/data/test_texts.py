"""Tables without labels, as `embed` and `predict` stream them."""

import csv
import io
import logging.handlers
import os
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bitlean.data import source
from bitlean.data.columns import ColumnNames
from bitlean.data.messages import DataError, log
from bitlean.data.texts import read_texts
from tests.data.files import delimited, read, rows_of, texts_of, workbook


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        (
            'id\ttext\n1\t"Hi,\n\tplease refund me"\n2\tWhere is it?\n',
            ["Hi,\n\tplease refund me", "Where is it?"],
        ),
        ('id\ttext\tnote\n1\t"a\tb"\t\n', ["a\tb"]),
        ('id\ttext\n1\t"Great"\n2\ta 5" film\n', ['"Great"', 'a 5" film']),
        ('text,,\nfirst,,\n"a, b",,\n,,\n', ["first", "a, b"]),
        ('Customer reviews\n\ntext\nfirst\n"a, b"\n', ["first", "a, b"]),
        ("Customer reviews\nreview\nfirst\na, b\n", ["first", "a, b"]),
        ('sep=,\ntext\nfirst\n"a, b"\n', ["first", "a, b"]),
        ("text\nsend the form, id, text\nso\n", ["send the form, id, text", "so"]),
        ("Exported,2026-01-05\nid,text\n1,a\n2,b\n", ["a", "b"]),
        ("Review\n\nid,review\n1,a\n2,b\n", ["a", "b"]),
        ("How was your stay?,comment\nfine,a good bed\n", ["a good bed"]),
        ("comment,Date of the purchase\n很好,1\n", ["很好"]),
        ("id,What do you think\na,good\n", ["good"]),
        ("# Exported: today\n# Source: shop\ntext\na\n", ["a"]),
        ('{"text": "a"}\r{"text": "b"}\r', ["a", "b"]),
        (workbook(A=[["id", "text"], [1, "a"], [], [2, "b"]]), ["a", "b"]),
        ("text\naa;text\na;\n", ["aa;text", "a;"]),
        ('name,review\nAl,"so\n\nText\nso"\n', ["so\n\nText\nso"]),
        (workbook(A=[["text"], ["a_x000D_\nb"], [7], [True], [], []]), ["a\nb", "7", "true"]),
    ],
    ids=range(19),
)
def test_reads(tmp_path, content, texts):
    assert texts_of(tmp_path, content) == texts


@pytest.mark.parametrize(
    "content",
    [
        "How do I pay?,question\nNice shop,comment\nWhere is it?,question",
        "How do I pay?,question\nNice shop,praise\n",
        "hello,text\na.png,image\nbye,text\n",
        "first\nsecond\nthird\ntext\nfourth\n",
    ],
)
def test_a_missing_header_is_named(tmp_path, content):
    with pytest.raises(DataError, match=r"line 1: .*(header is missing|add a header)"):
        texts_of(tmp_path, content)


@pytest.mark.parametrize(
    ("header", "named", "texts"),
    [
        ("question,text,x", {}, ("a", "b")),
        ("question,text,x", {"trained": ("text",)}, ("b",)),
        ("Title,x,feedback", {"trained": ("Feedback",)}, ("c",)),
        ("x,y,z", {"trained": ("z", "x")}, ("c", "a")),
        ("x,y,z", {"trained": ("z", "x"), "text_pair": "y"}, ("c", "b")),
        ("x,y,z", {"trained": ("z",), "text": "y"}, ("b",)),
        ("id,text,label", {"trained": ("Feedback",)}, ("b",)),
    ],
)
def test_named_columns_come_first_and_then_those_of_training(tmp_path, header, named, texts):
    assert texts_of(tmp_path, f"{header}\na,b,c\n", pairs=True, **named) == [texts]


def test_a_choice_among_other_columns_than_in_training_is_named(tmp_path, caplog):
    assert texts_of(tmp_path, "Title,Answer\na,b\n", trained=("Feedback",)) == ["a"]
    assert "training reads 'Feedback'" in caplog.text


@pytest.mark.parametrize("block", [100, 2**18])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("encoding", "stray"), [("utf-8", b"\x92"), ("utf-16-le", b"\x92\xdc"), ("gbk", b"\xff")]
)
def test_a_stray_byte_is_refused_by_its_line(tmp_path, monkeypatch, block, end, encoding, stray):
    monkeypatch.setattr(source, "_BLOCK_BYTES", block)
    half = f"café 上海{end}" * 1500
    content = f"{half}it".encode(encoding) + stray + f"s{end}{half}".encode(encoding)
    named = "gbk" if encoding == "gbk" else None
    with pytest.raises(DataError, match=f"line 1501: this is not {encoding}, .* after 'it'"):
        texts_of(tmp_path, content, "a.txt", encoding=named)


def by_r(rows, header, delimiter="\t", numbered=False):
    """As write.table: texts in quotes, and a backslash before a quote but before nothing else."""
    rows = [[str(number), *row] for number, row in enumerate(rows, 1)] if numbered else rows

    def field(value):
        return '"' + value.replace('"', '\\"') + '"' if isinstance(value, str) else str(value)

    return "".join(delimiter.join(map(field, row)) + "\n" for row in [header, *rows])


@pytest.mark.parametrize("block", [7, 2**18])
@pytest.mark.parametrize("numbered", [False, True])
@pytest.mark.parametrize("delimiter", "\t,")
@pytest.mark.parametrize("odd", ['a "so" film', '"Hi"', '5", so', 'C:\\tmp "a"\nb', '5"\nlong'])
def test_a_table_as_r_writes_it(tmp_path, monkeypatch, block, numbered, delimiter, odd):
    monkeypatch.setattr(source, "_BLOCK_BYTES", block)
    texts = ["fine", odd, "good"]
    for rows, header in [([[t] for t in texts], ["text"]), (enumerate(texts), ["id", "text"])]:
        assert texts_of(tmp_path, by_r(rows, header, delimiter, numbered), "a.tsv") == texts


def test_backslashes_are_quoting_only_inside_quotes(tmp_path):
    assert texts_of(tmp_path, 'id\ttext\n1\tso\n2\t"a \\"b\\""\n') == ["so", 'a "b"']
    assert texts_of(tmp_path, 'id\ttext\n1\tso\n2\ta \\"b\\"\n') == ["so", 'a \\"b\\"']
    assert texts_of(tmp_path, 'id,text\n1,"C:\\"\n2,"a \\""b"\n') == ["C:\\", 'a \\"b']


@pytest.mark.parametrize("header", ['"id"\t"text"', "id\ttext"])
def test_one_broken_row_does_not_turn_the_others_quotes_into_text(tmp_path, header):
    rows = f'{header}\n1\t"fine"\n2\t"good"\n'
    assert texts_of(tmp_path, rows + '3\ta 5" film\n') == ["fine", "good", 'a 5" film']
    with pytest.raises(DataError, match="line 4: a field opens with a double quote"):
        texts_of(tmp_path, rows + '3\t"a 5" film"\n')


def test_a_line_without_end_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(source, "MAX_LINE", 100)
    with pytest.raises(DataError, match="line 2: over 100 bytes"):
        texts_of(tmp_path, "a\n" + "b" * 101, "a.txt")


@pytest.mark.parametrize("line", [b"so\n", b'{"text": "so"}\n'])
def test_a_pipe_gives_each_line_as_it_arrives(monkeypatch, line):
    reading, writing = os.pipe()
    os.set_blocking(reading, False)  # to read ahead would look like the end
    with os.fdopen(reading) as stdin, os.fdopen(writing, "wb", buffering=0) as pipe:
        monkeypatch.setattr(sys, "stdin", stdin)
        pipe.write(line)
        with source.opened(Path("-")) as lines:
            blocks = read_texts(lines, ColumnNames())
            assert next(blocks) == [(1, ("so",), ())]
            pipe.write(line)
            assert next(blocks) == [(2, ("so",), ())]


def by_pandas(method, **options):
    def write(rows, header):
        getattr(pd.DataFrame(rows, columns=header), method)(buffer := io.BytesIO(), **options)
        return buffer.getvalue()

    return write


def by_csv(encoding="utf-8", **dialect):
    return lambda rows, header: delimited(rows, header, **dialect).encode(encoding)


WRITERS = {
    "csv": by_csv(lineterminator="\r\n"),
    "csv, tabs": by_csv(delimiter="\t"),
    "csv, all quoted": by_csv(delimiter="\t", quoting=csv.QUOTE_ALL),
    "Excel, semicolons": by_csv("utf-8-sig", delimiter=";", lineterminator="\r\n"),
    "Excel, Unicode text": by_csv("utf-16", delimiter="\t", lineterminator="\r\n"),
    "pandas": by_pandas("to_csv"),
    "pandas, tabs and gzip": by_pandas("to_csv", sep="\t", index=False, compression="gzip"),
    "pandas, JSON Lines": by_pandas("to_json", orient="records", lines=True),
    "pandas, Parquet": by_pandas("to_parquet"),
    "pandas, xlsx": by_pandas("to_excel", index=False),
}
PIECES = [*'ab1 ,;|\t\t""\n\né', "text", "question", "id"]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1).map("".join).map(str.strip).filter(bool)


@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "300")))
@given(
    texts=st.lists(TEXTS, min_size=2, max_size=5),
    writer=st.sampled_from(list(WRITERS)),
    header=st.sampled_from(["text", "text label", "label text", "id text", "id text label"]),
    block=st.sampled_from([7, 2**18]),
)
def test_all_that_is_written_reads_back(tmp_path_factory, texts, writer, header, block):
    rows = [{"id": i, "text": text, "label": "xy"[i % 2]} for i, text in enumerate(texts)]
    names, folder = header.split(), tmp_path_factory.getbasetemp()
    content = WRITERS[writer]([[row[name] for name in names] for row in rows], names)
    log.addHandler(warnings := logging.handlers.BufferingHandler(99))
    try:
        with mock.patch.object(source, "_BLOCK_BYTES", block):
            found = texts_of(folder, content)
    finally:
        log.removeHandler(warnings)
    # The very same bytes may be rows of a TSV without quoting, which is the one exception.
    if not any("are read as rows" in record.getMessage() for record in warnings.buffer):
        assert found == texts
        if "label" in names:
            assert rows_of(read(folder, content)) == [(r["text"], r["label"]) for r in rows]
