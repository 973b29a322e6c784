import csv
import io
import json
import re
import shutil
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from bitlean.cli.main import main
from bitlean.data import source
from bitlean.encoder import Encoder
from tests.tiny_models import save_encoder, sentences

TEXTS = ["the film, so great", 'a "book"\nwas awful', "café", "so so"] * 60


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_encoder(folder, "ForSequenceClassification", id2label={0: "-1", 1: "=good"})
    return folder


@pytest.fixture(params=[61, 2**18])
def chunk_size(request, monkeypatch):
    monkeypatch.setattr(source, "_BLOCK_BYTES", request.param)


def run(*arguments):
    return main(list(map(str, arguments)))


def predictions(capsys, *arguments):
    assert run("predict", *arguments) == 0
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def delimited(delimiter, header):
    writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
    writer.writerows([header] + [[i, text][-len(header) :] for i, text in enumerate(TEXTS)])
    return text.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", delimited(",", ["id", "text"]).encode("utf-8-sig")),
        ("a.csv", ("Export\r\n\r\n" + delimited(";", ["id", "Review"])).encode()),
        ("a.csv", delimited(",", ["text"]).encode()),
        ("a.txt", delimited("\t", ["n", "sentence"]).encode("utf-16")),
        ("a.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in TEXTS).encode()),
        ("a.json", json.dumps([{"text": text} for text in TEXTS], indent=1).encode()),
    ],
    ids=range(6),
)
@pytest.mark.usefixtures("chunk_size")
def test_tables_are_read_alike_in_any_chunks(model, tmp_path, capsys, name, content):
    (tmp_path / name).write_bytes(content)
    assert [row["text"] for row in predictions(capsys, model, tmp_path / name)] == TEXTS


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.usefixtures("chunk_size")
def test_each_line_gets_a_vector_blank_ones_too(model, tmp_path, end):
    texts = ["text, review and so on", *sentences(200, 5), "naïve"]
    (tmp_path / "in.txt").write_bytes(end.join(texts).encode())
    assert run("embed", model, tmp_path / "in.txt", "-o", tmp_path / "out.npy") == 0
    np.testing.assert_array_equal(
        np.load(tmp_path / "out.npy"), Encoder.from_pretrained(model).embed(texts)
    )


def test_standard_input_and_one_note_of_long_texts(model, monkeypatch, capsys):
    monkeypatch.setattr(source, "_BLOCK_BYTES", 200)
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(b"great\n" + (b"so " * 60 + b"\n") * 5))
    )
    assert run("predict", model, "-", "--quant", "none") == 0
    printed = capsys.readouterr()
    first, expected = (
        json.loads(printed.out.splitlines()[0]),
        Encoder.from_pretrained(model, None).classify("great"),
    )
    assert (first["line"], first["text"], first["label"]) == (1, "great", expected["label"])
    assert first["scores"] == pytest.approx(expected["scores"], rel=1e-5)
    assert printed.err.count("are cut there") == 1


def test_csv_keeps_text_as_text(model, tmp_path):
    texts = ["=1+1", "@x", "-so", "007", "3/4", "1e5", "TRUE", "12", "é, so"]
    (tmp_path / "in.txt").write_text("\n".join(texts), "utf-8")
    assert run("predict", model, tmp_path / "in.txt", "-o", tmp_path / "out.csv") == 0
    assert (tmp_path / "out.csv").read_bytes().startswith(b"\xef\xbb\xbfline,text,label,score,")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "out.csv").read_text("utf-8-sig"))))
    assert [row["text"] for row in rows] == [f"'{text}" for text in texts[:-2]] + texts[-2:]
    assert {row["label"] for row in rows} <= {"-1", "'=good"}


def test_pairs_entities_and_answers(model, tmp_path, capsys):
    (table := tmp_path / "in.csv").write_text("question,context\nthe film,so great a book\n")
    (row,) = predictions(capsys, model, table)
    assert (row["line"], row["text"], row["text_pair"]) == (2, "the film", "so great a book")

    save_encoder(tmp_path / "qa", "ForQuestionAnswering")
    (row,) = predictions(capsys, tmp_path / "qa", table)
    assert row["answer"] == row["context"][row["start"] : row["end"]] != ""

    save_encoder(tmp_path / "ner", "ForTokenClassification", id2label={0: "B-X", 1: "B-Y"})
    (row,) = predictions(capsys, tmp_path / "ner", table, "--text-column", "context")
    assert [entity["text"] for entity in row["entities"]] == ["so", "great", "a", "book"]
    assert run("predict", tmp_path / "ner", table, "--format", "csv") == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [(row["text"], row["entity"]) for row in rows] == [
        ("the film", "the"),
        ("the film", "film"),
    ]


def test_an_empty_file_gives_no_vectors(model, tmp_path):
    (tmp_path / "in.txt").touch()
    assert run("embed", model, tmp_path / "in.txt", "-o", tmp_path / "out.npy") == 0
    assert np.load(tmp_path / "out.npy").shape == (0, 64)


@pytest.mark.exhaustive
def test_memory_does_not_grow_with_the_input(model, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "_BLOCK_BYTES", 2**15)
    # The native workspace is bounded, but is larger than all else and varies with the last batch.
    monkeypatch.setenv("BITLEAN_BACKEND", "reference")
    file, peaks = tmp_path / "in.csv", []
    for count in (1, 500, 10_500):
        file.write_text("id,text\n" + f"1,so {'great' * 50}\n" * count)
        tracemalloc.start()
        assert run("embed", model, file, "-o", tmp_path / "o.npy", "--overwrite") == 0
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    # Keeping the further texts, or their vectors, would take 2.5 MB. Python's own caches fill up
    # by as much as 0.3 MB, depending on what ran before.
    assert peaks[2] - peaks[1] < 1_000_000


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n' * 40 + b"{oops\n", "line 41: this is not JSON"),
        ("a.csv", b"id,text\n" + b"1,a\n" * 300 + b"1,a,b\n", "line 302: there are 3 fields"),
        ("a.csv", b"id,text\n" + b"1,a\n" * 300 + b'1,"a\n', "line 302: a field opens"),
        ("a.csv", b"foo,bar\n1,2\n", "--text-column.*--lines"),
        ("a.txt", b"a\n" * 300 + b"\x81\x8d", "line 301: this is not utf-8"),
        ("a.txt", b"PK\x03\x04...", "cannot read .* as xlsx"),
    ],
    ids=range(6),
)
@pytest.mark.usefixtures("chunk_size")
def test_a_bad_file_keeps_the_old_output(model, tmp_path, capsys, name, content, message):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "out").write_text("old")
    assert run("embed", model, tmp_path / name, "-o", tmp_path / "out", "--overwrite") == 1
    assert re.search(message, capsys.readouterr().err)
    assert sorted(path.name for path in tmp_path.iterdir()) == [name, "out"]
    assert (tmp_path / "out").read_text() == "old"


def test_refusals(model, tmp_path, capsys):
    def refusal(*arguments):
        assert run(*arguments) == 1
        return capsys.readouterr().err

    (file := tmp_path / "in.txt").write_text("great\n")
    save_encoder(tmp_path / "bare")
    assert "no head to predict by" in refusal("predict", tmp_path / "bare", file)
    assert "is the input" in refusal("predict", model, file, "-o", file, "--overwrite")
    assert "add --overwrite" in refusal(
        "embed", model, file, "-o", tmp_path / "bare" / "config.json"
    )
    assert "cannot read" in refusal("predict", model, tmp_path / "absent")
    assert "max_length must be from 8 to 42" in refusal("predict", model, file, "--max-length", 99)


def test_convert_writes_a_folder_for_the_encoder(model, tmp_path, capsys):
    assert run("convert", model, "-o", tmp_path, "--layout", "encoder", "--quant", "nf4") == 0
    assert "an encoder in nf4, from " in capsys.readouterr().out
    assert Encoder.from_pretrained(tmp_path).classify("so") == Encoder.from_pretrained(
        model, "nf4"
    ).classify("so")


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("text,type\ngreat,praise\nwhy so,question\nso,rant\n", ["great", "why so", "so"]),
        ("id,text,shop\n1,great,Aldi\n2,so,Target\n3,a,Lidl\n", ["great", "so", "a"]),
        ("id,feedback\n1,great\n2,question\n", ["great", "question"]),
        ('text\ngreat\n""\n\nText\nso, so\n', ["great", "", "Text", "so, so"]),
        ("text,label\ngreat,a\n,\nawful,b\n", ["great", "", "awful"]),
        ("id,text\n" + '1,a 5" film\n2,"great\nfilm"\n' * 150, ['a 5" film', "great\nfilm"] * 150),
        ('{"text": "great"}\n' * 9 + '{"txt": "so"}\n' * 9, ["great"] * 9 + [""] * 9),
    ],
    ids=range(7),
)
@pytest.mark.usefixtures("chunk_size")
def test_no_row_is_lost(model, tmp_path, capsys, content, texts):
    (tmp_path / "in.csv").write_text(content)
    assert [row["text"] for row in predictions(capsys, model, tmp_path / "in.csv")] == texts


@pytest.mark.usefixtures("chunk_size")
def test_kept_columns_come_along(model, tmp_path, capsys):
    (path := tmp_path / "a.txt").write_text(delimited(";", ["Ticket ID", "text"]), newline="")
    rows = predictions(capsys, model, path, "--keep-column", "ticket_id", "--keep-column", "text")
    assert [(int(row["input_ticket_id"]), row["input_text"]) for row in rows] == [*enumerate(TEXTS)]
    assert run("predict", model, path, "--keep-column", "date") == 1
    assert "no column 'date'" in capsys.readouterr().err
    assert run("predict", model, path, "--keep-column", "text", "--lines") == 1


def test_semicolons_come_with_decimal_commas(model, tmp_path, capsys):
    (path := tmp_path / "a.txt").write_text("so; so. so\n")
    (expected,) = predictions(capsys, model, path)
    assert run("predict", model, path, "--format", "csv-semicolon") == 0
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out), delimiter=";")
    assert row["text"] == "so; so. so" and row["score"] == str(expected["score"]).replace(".", ",")


def test_a_table_without_rows_still_gets_its_header(model, tmp_path, capsys):
    outputs = []
    for rows in ("", "1,so so\n"):
        (path := tmp_path / "a.csv").write_text("id,text\n" + rows)
        assert run("predict", model, path, "--format", "csv", "--keep-column", "id") == 0
        outputs.append(capsys.readouterr().out.splitlines())
    assert outputs[0] == outputs[1][:1] and outputs[0][0].startswith("line,input_id,text,")


@pytest.mark.parametrize(
    ("command", "name"), [("embed", "v.jsonl"), ("embed", "v.NPZ"), ("predict", "v.xlsx")]
)
def test_an_extension_of_another_format_is_refused(model, tmp_path, capsys, command, name):
    (path := tmp_path / "a.txt").write_text("so\n")
    assert run(command, model, path, "-o", tmp_path / name) == 1
    assert f"does not write {name[1:].lower()} files" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [path]


def test_a_redirected_input_is_not_written_to(model, tmp_path, monkeypatch, capsys):
    (path := tmp_path / "f.csv").write_text("id,text\n1,so\n")
    with path.open() as reading, path.open("a") as adding, monkeypatch.context() as patch:
        patch.setattr(sys, "stdin", reading)
        assert run("predict", model, "-", "-o", path, "--overwrite") == 1
        assert "is the input" in capsys.readouterr().err
        patch.setattr(sys, "stdout", adding)
        assert run("predict", model, path) == 1
        assert "goes to the input" in capsys.readouterr().err
    assert path.read_text() == "id,text\n1,so\n"


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("header", "flags", "texts"),
    [
        ("question,text", [], ["great"]),
        ("Title,Feedback", ["--text-column", "feedback"], ["great"]),
        ("A,B", ["--text-column", "B", "--text-pair-column", "A"], ["great", "so"]),
        ("A,B", ["--text-column", "B", "--lora", 2], ["great"]),
    ],
)
def test_predict_takes_the_columns_of_training(model, tmp_path, capsys, header, flags, texts):
    (path := tmp_path / "a.csv").write_text(f"{header},label\nso,great,x\na,awful,y\n")
    assert run("finetune", model, path, "-o", tmp_path / "new", "--epochs", 1, *flags) == 0
    assert run("convert", tmp_path / "new", "-o", tmp_path / "int8", "--layout", "encoder") == 0
    capsys.readouterr()
    for folder in ("new", "int8"):
        row = predictions(capsys, tmp_path / folder, path)[0]
        assert [row[key] for key in ("text", "text_pair") if key in row] == texts

    (path := tmp_path / "a.txt").write_text("so\n")
    assert run("predict", tmp_path / "new", path) == 0
    assert ("was trained on pairs of texts" in capsys.readouterr().err) == (len(texts) == 2)


def test_a_fine_tune_that_records_no_columns_says_so(model, tmp_path, capsys):
    folder = shutil.copytree(model, tmp_path / "old")
    shutil.copy(Path(__file__).with_name("record_v1.json"), folder / "bitlean_finetune.json")
    (path := tmp_path / "a.csv").write_text("question,text\nso,great\n")
    assert run("predict", folder, path) == 0
    assert "does not record the columns" in capsys.readouterr().err
