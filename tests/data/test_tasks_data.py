"""Each task's data, in the forms that users have, gives the same rows or names what is wrong."""

import json

import datasets
import numpy as np
import pandas as pd
import pytest

from bitlean.data.given import Reading
from bitlean.data.messages import DataError
from bitlean.training.tasks import load_dataset
from tests.data.files import ROWS, delimited, load, read, rows_of, workbook, write


def lines(records):
    return "\n".join(map(json.dumps, records))


def table(header, *rows, **dialect):
    return delimited(rows, header.split(","), **dialect)


def given(folder, content):
    """A file's name and content, or rows in memory."""
    return write(folder, content[1], content[0]) if isinstance(content, tuple) else content


SETS = [("a", ["film", "very good"]), ("b", ["film"]), ("c", []), ("d", ["very good"])]
SET_RECORDS = [{"text": text, "labels": labels} for text, labels in SETS]
FLAGS = [("a", 1, 1), ("b", 1, 0), ("c", 0, 0), ("d", 0, 1)]
LABEL_SETS = {
    "lists": ("a.jsonl", lines(SET_RECORDS)),
    "arrays in a frame": pd.DataFrame(
        [(t, np.array(x)) for t, x in SETS], columns=["text", "tags"]
    ),
    "lists that pandas saved": ("a.csv", pd.DataFrame(SET_RECORDS).to_csv()),
    "arrays that it saved": ("a.csv", table("text,labels", *[(t, np.array(x)) for t, x in SETS])),
    **{
        f"joined by {mark!r}": ("a.csv", table("text,Tags", *[(t, mark.join(x)) for t, x in SETS]))
        for mark in (",", ", ", "; ", "|", "\n")
    },
    "in another case": ("a.csv", 'text,labels\na,"film,very good,"\nb,Film\nc,\nd,very good\n'),
    "columns": (
        "a.csv",
        table("id,text,film,very good", *[(i % 2, *r) for i, r in enumerate(FLAGS)]),
    ),
    **{
        f"a column in the format {form}": (
            "a.csv",
            table("text,film,very good", *[(t, format(int(a), form), b) for t, a, b in FLAGS]),
        )
        for form in (".2f", ".0E", ".18e")
    },
    "columns with crosses": (
        "a.xlsx",
        workbook(
            Data=[
                ["Export"],
                ["text", "film", "very good"],
                ["a", "x", True],
                ["b", "X"],
                ["c"],
                ["d", "no", 1],
            ]
        ),
    ),
}


@pytest.mark.parametrize("form", LABEL_SETS)
def test_label_sets(tmp_path, form):
    found = load(given(tmp_path, LABEL_SETS[form]), "multi-label")
    assert rows_of(found) == SETS
    assert found.labels == ["film", "very good"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["Arts, Music|Sport", "Arts, Music"], [["Arts, Music", "Sport"], ["Arts, Music"]]),
        (["a;b", "a, b", "b"], [["a", "b"], ["a", "b"], ["b"]]),
        (["a b", "a", "b"], [["a", "b"], ["a"], ["b"]]),
        ([[0, 1, 1], [1, 0, 0]], [["1", "2"], ["0"]]),
        ([[0, 2], [1]], [["0", "2"], ["1"]]),
    ],
)
def test_what_separates_labels(cells, expected):
    found = load([{"text": "t", "labels": cell} for cell in cells], "multi-label")
    assert [example.label for example in found.train] == expected


@pytest.mark.parametrize(
    "cells",
    [
        ["1234.5", "-0.25", "3"],
        ["1234,5", "\N{MINUS SIGN}0,25", "3"],
        ["1,234.5", "-.25", "3e0"],
        ["1.234,50", "-0,250", "3,0"],
        ["1 234,5", "-0,25", "+3"],
        [1234.5, "-0,25", np.int64(3)],
    ],
    ids=str,
)
def test_numbers(cells):
    found = load([{"review": "t", "price": cell, "other": 1} for cell in cells], "regression")
    assert [example.label for example in found.train] == [1234.5, -0.25, 3]
    assert found.labels == ["price"]


TOKENS = [["New", "York", ",", "#", "Al", "Bo"], ["no", "one"]]
TAGS = [["B-loc", "I-loc", "O", "O", "B-per", "B-per"], ["O", "O"]]
ENTITIES = [[(0, 8, "loc"), (13, 15, "per"), (16, 18, "per")], []]
TEXTS = list(map(" ".join, TOKENS))
TAG_RECORDS = [{"tokens": a, "ner_tags": b} for a, b in zip(TOKENS, TAGS, strict=True)]
NAMES = ["O", "B-loc", "I-loc", "B-per"]


def conll(line="{}\t{}", gap="\n\n", tags=TAGS):
    sentences = ("\n".join(map(line.format, *pair)) for pair in zip(TOKENS, tags, strict=True))
    return gap.join(sentences) + "\n"


def with_spans(key, span):
    return [{"text": t, key: [span(*e) for e in x]} for t, x in zip(TEXTS, ENTITIES, strict=True)]


TAGGED = {
    "tabs": ("a.conll", conll()),
    "spaces": ("a.txt", conll("{}  {} ", "\n\n\n")),
    "a tab on the empty line": ("a.tsv", "Token\tTag\n" + conll(gap="\n\t\n")),
    "CoNLL-2003": ("a.txt", "-DOCSTART- -X- -X- O\n\n" + conll("{} NN B-NP {}")),
    "numbered, with comments": ("a.iob", "# id = 1\n" + conll("1\t{}\t{}\t-", "\n\n# text = no\n")),
    "from a spreadsheet": ("a.csv", ("word;tag\n" + conll('"{}";{}', "\n;\n")).encode("utf-16")),
    "BIOES": ("a.conll", conll(tags=[["B-loc", "E-loc", "O", "O", "S-per", "S-per"], "OO"])),
    "IOB1": ("a.conll", conll(tags=[["I-loc", "i-LOC", "o", "O", "I-per", "B_per"], "OO"])),
    "JSON": ("a.jsonl", lines(TAG_RECORDS)),
    "lists that pandas saved": ("a.csv", pd.DataFrame(TAG_RECORDS).to_csv(index=False)),
    "a ClassLabel": datasets.Dataset.from_list(TAG_RECORDS).cast_column(
        "ner_tags", datasets.Sequence(datasets.ClassLabel(names=NAMES))
    ),
    "spans": with_spans("spans", lambda a, b, x: {"start": a, "end": b, "label": x}),
    "triples": ("a.jsonl", lines(with_spans("label", lambda a, b, x: [a - bool(a), b, x]))),
}


LONG = pd.DataFrame(
    [(f"s{i}", *pair) for i in (0, 1) for pair in zip(TOKENS[i], TAGS[i], strict=True)],
    columns=["sentence_id", "token", "tag"],
)
FIRST_ONLY = LONG.assign(sentence_id=LONG.sentence_id.drop_duplicates())
PER_TOKEN = {
    "a frame": LONG.set_axis(["sentence_id", "words", "labels"], axis=1),
    "CSV": ("a.csv", LONG.to_csv()),
    "TSV": ("a.tsv", LONG.to_csv(sep="\t")),
    "numbers": ("a.tsv", LONG.to_csv(sep="\t", index=False).replace("\ns", "\n")),
    "no header": ("a.txt", LONG.to_csv(sep="\t", index=False, header=False)),
    "an id in the first row": ("a.csv", FIRST_ONLY.to_csv(header=["Sentence #", "Word", "Tag"])),
    "the same in TSV": ("a.tsv", FIRST_ONLY.to_csv(sep="\t", index=False)),
    "empty rows": ("a.csv", "word,pos,tag\n" + conll('"{}",NN,{}', "\n,,\n")),
    "xlsx": (
        "a.xlsx",
        workbook(Data=[line.split() for line in ("word tag\n" + conll()).splitlines()]),
    ),
}


@pytest.mark.parametrize("form", PER_TOKEN)
def test_a_row_per_token(tmp_path, form):
    found = load(given(tmp_path, PER_TOKEN[form]), "tagging")
    assert [example.texts[0] for example in found.train] == TEXTS
    assert [example.label.entities for example in found.train] == ENTITIES


@pytest.mark.parametrize("form", TAGGED)
def test_entities(tmp_path, form):
    task, found = load_dataset(None, given(tmp_path, TAGGED[form]), None, Reading(), 0, 0)
    assert task == "tagging"
    assert [example.texts[0] for example in found.train] == TEXTS
    assert [example.label.entities for example in found.train] == ENTITIES
    assert found.labels == ["O", "B-loc", "I-loc", "B-per", "I-per"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Pairs\n\nAnchor;Positive\nq;a\nr;b\n", [("q", "a", None), ("r", "b", None)]),
        ("id,left,right\n1,q,a\n2,r,b\n", [("q", "a", None), ("r", "b", None)]),
        ("negative,positive,query\nn,a,q\n,b,r\n", [("q", "a", "n", None), ("r", "b", None)]),
        ('sentence1,sentence2,score\nq,a,"4,5"\nr,b,0\n', [("q", "a", 4.5), ("r", "b", 0)]),
        ("query,passage,label\nq,a,TRUE\nq,b,false\n", [("q", "a", 1), ("q", "b", 0)]),
        (
            lines([{"query": "q", "pos": ["a", "b"], "neg": ["m", "n"]}]),
            [("q", "a", "m", "n", None), ("q", "b", "m", "n", None)],
        ),
    ],
)
def test_pairs(tmp_path, content, expected):
    assert rows_of(read(tmp_path, content, task="embedding")) == expected


ALPACA = {"instruction": "Add", "input": "1 2", "output": "3"}


@pytest.mark.parametrize(
    "content",
    [
        ("a.json", json.dumps([ALPACA | {"text": "Below is a task"}])),
        ("a.csv", "Tasks\n\nInstruction;Input;Output\nAdd;1 2;3\n"),
        ("a.xlsx", workbook(Data=[["prompt", "completion"], ["Add\n\n1 2", 3]])),
        [{"instruction": "Add\n\n1 2", "input": "", "output": "3"}],
        pd.DataFrame([{"instruction": "Add", "context": "1 2", "response": "3"}]),
    ],
)
def test_instructions(tmp_path, content):
    task, found = load_dataset(None, given(tmp_path, content), None, Reading(), 0, 0)
    assert task == "causal-lm"
    assert [[turn["content"] for turn in chat] for chat in found.train] == [["Add\n\n1 2", "3"]]


RECORDS = [{"text": text, "label": label} for text, label in ROWS]


@pytest.mark.parametrize(
    "data",
    [
        RECORDS,
        iter(RECORDS),
        pd.DataFrame(RECORDS, index=[9, 3, 2, 1]).astype({"label": "category", "text": "string"}),
        datasets.Dataset.from_list(RECORDS).class_encode_column("label").with_format("numpy"),
    ],
    ids=lambda data: type(data).__name__,
)
def test_rows_in_memory(data):
    assert rows_of(load(data)) == ROWS


MANY = range(50)


@pytest.mark.parametrize(
    ("content", "task"),
    [
        (("a.jsonl", '{"messages": [{"role": "assistant", "content": "a"}]}'), "causal-lm"),
        (("a.jsonl", '{"text": "a"}'), "causal-lm"),
        (("a.txt", "Once upon a time, there was\na film, a book, and a play.\n"), "causal-lm"),
        (("a.csv", "anchor,positive\nq,a\nr,b\n"), "embedding"),
        (("a.csv", delimited([("a", index / 7) for index in MANY])), "regression"),
        (("a.csv", delimited([("a", f"t{i % 9},u{i % 7}") for i in MANY])), "multi-label"),
        (LABEL_SETS["lists"], "multi-label"),
        (LABEL_SETS["columns"], "multi-label"),
        # These have always been classes.
        (("a.csv", delimited([("a", index % 9 / 2) for index in MANY])), "classification"),
        (("a.csv", delimited([("a", x) for x in ("a,b", "a", "b") * 3])), "classification"),
        (("a.csv", "query,passage,label\nq,a,1\nq,b,0\n"), "classification"),
        (("a.txt", "text\tlabel\nYork\tB-loc\nno\tO\n"), "classification"),
    ],
)
def test_a_clear_shape_picks_its_task(tmp_path, caplog, content, task):
    assert load_dataset(None, given(tmp_path, content), None, Reading(), 0, 0)[0] == task
    assert (f"so --task is {task}" in caplog.text) == (task != "classification")


REFUSED = [
    (None, [{"question": f"q{i}", "answer": f"a {i}"} for i in MANY], "causal-lm or embedding or"),
    (None, [{"text1": "a", "text2": "b", "score": i / 7} for i in MANY], "regression or embedding"),
    (None, [*RECORDS, {"text": "a", "label": np.nan}], "data, row 4: 'label' is empty"),
    (None, ["a", "b"], "row 0: each row must be a dict"),
    (None, [], "has no rows"),
    ("regression", ("a.csv", "text;score\na;1,234\nb;2\n"), "line 2: the comma .* or thousands"),
    ("regression", ("a.csv", "text,score\na,1\nb,$2\n"), r"line 3: 'score' holds '\$2'"),
    ("regression", ("a.csv", "text,score\na,1\nb,1e99\n"), "line 3: .* at most 1e\\+30"),
    ("regression", ("a.csv", "text,score\na,1\nb,2\nTotal,3\n"), "line 4: .* row of totals"),
    ("regression", ("a.csv", "text,score\na,1\nb,1\n"), "every row has the value 1"),
    ("multi-label", ("a.csv", "text,x,y\na,1,0\nb,0,1\nc,1,2\n"), "line 4: 'y' holds '2'"),
    ("multi-label", ("a.csv", "text,labels\na,x\nb,x\n"), "has 1 labels"),
    ("tagging", ("a.conll", conll() + "word\n"), "line 10: 'word' is not 2 columns"),
    ("tagging", ("a.conll", conll() + "word\tper\n"), "line 10: the tag 'per' is not like"),
    ("tagging", ("a.csv", LONG[["token", "tag"]].to_csv()), "nothing tells its sentences apart"),
    ("tagging", ("a.csv", "id,text,class\n1,so very good,a\n"), "needs tokens and tags"),
    ("tagging", ("a.csv", 'text,label\nab c,"[[0, 2, x]]"\n'), "a list, in JSON or Parquet"),
    ("tagging", [{"tokens": ["a"], "tags": ["O", "O"]}], "row 0: there are 1 tokens and 2 tags"),
    ("tagging", [{"tokens": ["a", "b"], "tags": [0, 1]}], "the tags are numbers"),
    ("tagging", [{"text": "abc", "spans": [[0, 2, "x"], [1, 3, "y"]]}], "'ab' and 'bc' overlap"),
    ("tagging", [{"text": "abc", "spans": [[1, 4, "x"]]}], "from 1 to 4 is 'bc', in a text of 3"),
    ("tagging", [{"text": "abc", "spans": []}], "marks no entity"),
    ("embedding", ("a.csv", "a,b,c\n1,2,3\n"), "cannot tell which two columns"),
    ("embedding", ("a.csv", "anchor,positive\nq,a\nr,\n"), "line 3: 'positive' is empty"),
    ("reranking", ("a.csv", "query,pos,neg\nq,a,a\n"), "line 2: a negative is also"),
    ("reranking", ("a.csv", "query,passage,label\nq,a,1\nr,b,1\n"), "every pair has the score 1"),
    ("causal-lm", [ALPACA, ALPACA | {"output": None}], "row 1: the assistant says nothing"),
]


@pytest.mark.parametrize(("task", "content", "message"), REFUSED, ids=[r[2] for r in REFUSED])
def test_names_the_place_and_the_cause(tmp_path, task, content, message):
    with pytest.raises(DataError, match=message):
        load(given(tmp_path, content), task)


@pytest.mark.parametrize(
    ("task", "name", "good", "bad"),
    [
        ("classification", "a.csv", delimited(), "no label,\none,two,good\nx,#N/A\n"),
        ("classification", "a.jsonl", lines(RECORDS), '\n{"text": "cut\n[1]\n{"text": "a"}'),
        (
            "causal-lm",
            "a.jsonl",
            lines([ALPACA] * 4),
            ("\n" + lines([ALPACA | {"output": ""}])) * 3,
        ),
        ("tagging", "a.conll", conll() + "\n" + conll(), "\nx\n\ny\tper\n\nz\tB-a\tb\n"),
    ],
)
def test_bad_rows_are_skipped_and_counted(tmp_path, caplog, task, name, good, bad):
    with pytest.raises(DataError):
        read(tmp_path, good + bad, name, task=task)
    found = read(tmp_path, good + bad, name, task=task, skip=True)
    assert found.train == read(tmp_path, good, name, task=task).train
    assert found.skipped_rows == 3
    assert "Bad rows skipped: 3" in caplog.text
    with pytest.raises(DataError, match="too many to skip"):
        read(tmp_path, good + ("\n" + bad) * 2, name, task=task, skip=True)


def test_no_query_is_on_both_sides():
    rows = [{"query": f"q{i % 20}", "passage": f"p{i}", "label": i % 3} for i in range(100)]
    found = load(rows, "reranking", holdout=0.2)
    trained, measured = ({e.texts[0] for e in side} for side in (found.train, found.evaluation))
    assert len(measured) == 4 and not trained & measured
