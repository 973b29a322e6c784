"""Damaged files either load or are refused by name. FUZZ_EXAMPLES=5000 searches for longer."""

import gzip
import json
import os
import shutil

import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

import bitlean
from bitlean.cli.main import main
from bitlean.data.messages import DataError
from bitlean.encoder import Encoder
from bitlean.errors import CheckpointError
from bitlean.formats.schemes import to_record
from bitlean.numerics.schemes import format_for, from_record
from bitlean.training.options import TRAINED_TASKS
from tests.data.files import load, read, rows_of, texts_of, workbook, write
from tests.helpers import SCHEMES, TOLERANCES, assert_same, parameter, relative_error, train
from tests.tiny_models import save_encoder

fuzzed = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", "100")))

CHAT = [{"role": "user", "content": [{"text": "a"}]}, {"role": "assistant", "content": "b"}]
TABLES = {
    "a.csv": 'Export\r\ntext,label\r\n"a, ""b""",1\r\n"c\nd",0\r\ncafé,1\r\ne,0\r\n'.encode(),
    "a.tsv": b'sentence\tlabel\nsay "hi\tgood\nno\tbad\nyes\tgood\n',
    "a.jsonl": b'{"text": "a", "label": 1}\n{"text": "b", "label": 0}\n',
    "a.json": b'[{"text": "a", "label": "x"}, {"text": "b", "label": "y"}]',
    "b.csv": "text;label\na;x\nb;y\n".encode("utf-16"),
    "chat.jsonl": json.dumps({"messages": CHAT}).encode(),
    "tags.conll": b"Ada\tB-person\nran\tO\n\nto\tO\nNew\tB-place\nYork\tI-place\n",
    "tags.jsonl": b'{"tokens": ["a", "b"], "tags": ["B-x", "O"]}\n' * 2,
    "spans.jsonl": b'{"text": "a b", "spans": [{"start": 0, "end": 1, "label": "x"}]}\n' * 2,
    "sets.csv": b'text,labels\na,"x, y"\nb,y\nc,\n',
    "marks.csv": b"text,x,y\na,1,0\nb,1,1\nc,0,0\n",
    "scores.csv": b"text;price\na;1,5\nb;20\nc;-3\n",
    "pairs.tsv": b"anchor\tpositive\tnegative\na\tb\tc\nd\te\tf\n",
    "alpaca.json": b'[{"instruction": "a", "input": "", "output": "b"}]',
    "a.csv.gz": gzip.compress(b"text,label\na,x\nb,y\n", mtime=0),
    "a.parquet": pd.DataFrame({"text": ["a", "b"], "label": [0, 1]}).to_parquet(),
    "a.xlsx": workbook(Data=[["text", "label"], ["a", 0], ["b", 1]]),
}
PIECES = [
    *(bytes([byte]) for byte in b'",;\t\n\r\0{}[]:\\\xff\xc3 '),
    b"null",
    b"1e999",
    b"NaN",
    b"\\ud800",
    b"\xef\xbb\xbf",
]
PIECES += [b"9" * 5000, b"[" * 5000, b"label", b"text", b"sep=;\n"]
EDITS = st.lists(
    st.tuples(st.integers(0, 999), st.integers(0, 6), st.sampled_from([b"", *PIECES])), max_size=4
)
VALUES = st.sampled_from(
    [
        None,
        True,
        -1,
        0,
        1,
        7,
        64,
        2**31,
        10**30,
        0.5,
        float("nan"),
        "",
        "int8",
        [],
        [1],
        {},
        {"a": 1},
    ]
)
DAMAGES = st.sampled_from(
    [
        lambda t: t.flatten()[1:],
        lambda t: t[None],
        lambda t: t.double(),
        lambda t: t.long(),
        lambda t: t.bool(),
        lambda t: torch.full_like(t, 127),
        lambda t: torch.zeros_like(t),
        lambda t: (t.float() * 0 - 1).to(t.dtype),
        lambda t: t.flatten()[:0],
        lambda t: t.float() * float("nan"),
        lambda t: None,
    ]
)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def edited(data, edits):
    for place, length, piece in edits:
        place %= len(data) + 1
        data = data[:place] + piece + data[place + length :]
    return data


def replace_item(data, mapping, values):
    key = data.draw(st.sampled_from(sorted(mapping)))
    value = data.draw(values)
    if (
        value := value(mapping.pop(key)) if callable(value) else value
    ) is not None or values is VALUES:
        mapping[key] = value


@fuzzed
@given(name=st.sampled_from(list(TABLES)), edits=EDITS)
def test_tables_and_chats(scratch, name, edits):
    content = edited(TABLES[name], edits)
    readers = (
        lambda: rows_of(read(scratch, content, name, holdout=0.1)),
        lambda: texts_of(scratch, content, name, pairs=True),
        *(
            lambda task=task: load(write(scratch, content, name), task, holdout=0.1).train
            for task in (None, *TRAINED_TASKS)
        ),
    )
    for reader in readers:
        try:
            json.dumps(
                reader(), ensure_ascii=False
            ).encode()  # a tokenizer takes only valid Unicode
        except DataError as error:
            assert name in str(error)


@fuzzed
@given(scheme=st.sampled_from(SCHEMES), data=st.data())
def test_checkpoints(scratch, scheme, data):
    torch.manual_seed(0)
    state = {
        k: v.clone() for k, v in bitlean.quantize(nn.Linear(288, 5), scheme).state_dict().items()
    }
    kind, path = (
        data.draw(st.sampled_from(["record", "tensor", "bytes"])),
        scratch / "model.safetensors",
    )
    if kind == "record":
        replace_item(data, record := json.loads(bytes(state["weight_layout"].tolist())), VALUES)
        state["weight_layout"] = torch.tensor(list(json.dumps(record).encode()), dtype=torch.uint8)
    if kind == "tensor":
        replace_item(data, state, DAMAGES)
    path.unlink(missing_ok=True)
    save_file(state, path)
    if kind == "bytes":
        path.write_bytes(edited(path.read_bytes(), data.draw(EDITS)))
    before = (model := nn.Linear(288, 5)).weight.clone()
    try:
        bitlean.load(model, scratch)
    except CheckpointError as error:
        assert str(scratch) in str(error)
        assert_same(model.weight, before)
    else:
        assert model(torch.ones(7, 288)).shape == (7, 5)


@fuzzed
@given(
    kind=st.sampled_from(
        [bitlean.optim.AdamW8bit, bitlean.optim.AdamW4bit, bitlean.optim.Muon8bit]
    ),
    data=st.data(),
)
def test_optimizer_state(kind, data):
    train(optimizer := kind([param := parameter(3, 40)], min_8bit_size=0, percentile_clipping=5), 1)
    saved = optimizer.state_dict()
    state = saved["state"][0] = dict(saved["state"][0])
    replace_item(
        data,
        *data.draw(
            st.sampled_from(
                [
                    (state, DAMAGES),
                    (state, VALUES),
                    (saved["param_groups"][0], VALUES),
                    (saved, VALUES),
                ]
            )
        ),
    )
    try:
        optimizer.load_state_dict(saved)
    except ValueError as error:
        assert "Nothing was loaded" in str(error)
    before = optimizer.state[param].get("step", 0) + 0
    train(optimizer, 1)
    assert optimizer.state[param]["step"] == before + 1


@pytest.fixture(scope="module")
def encoder_folder(tmp_path_factory):
    save_encoder(
        folder := tmp_path_factory.mktemp("encoder"),
        "ForSequenceClassification",
        num_hidden_layers=1,
    )
    return folder, (folder / "config.json").read_text()


@fuzzed
@given(data=st.data())
def test_encoder_configs(encoder_folder, data):
    folder, text = encoder_folder
    replace_item(data, config := json.loads(text), VALUES)
    (folder / "config.json").write_text(json.dumps(config))
    try:
        encoder = Encoder.from_pretrained(folder)
    except (CheckpointError, NotImplementedError) as error:
        assert (
            "config.json" in str(error)
            or isinstance(error, NotImplementedError)
            or str(folder) in str(error)
        )
    else:
        assert encoder.embed(["a film"]).shape == (1, 64)


@pytest.mark.parametrize(
    "key", ["vocab_size", "num_hidden_layers", "max_position_embeddings", "intermediate_size"]
)
@pytest.mark.parametrize("command", ["finetune", "convert", "embed"])
def test_absurd_sizes_are_refused_before_anything_is_allocated(
    encoder_folder, tmp_path, capsys, key, command
):
    folder = shutil.copytree(encoder_folder[0], tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(json.loads(encoder_folder[1]) | {key: 10**12}))
    (rows := tmp_path / "rows.csv").write_text("text,label\na,x\nb,y\n")
    assert (
        main(
            [
                command,
                str(folder),
                *[str(rows)] * (command != "convert"),
                "-o",
                str(tmp_path / "out.npy"),
            ]
        )
        == 1
    )
    assert "config.json" in capsys.readouterr().err


@given(
    scheme=st.sampled_from(SCHEMES),
    rows=st.integers(8, 40),
    columns=st.integers(24, 300),
    size=st.integers(-20, 20),
)
def test_any_weight_survives_its_format_and_its_record(scheme, rows, columns, size):
    size = min(max(size, -3), 6) if scheme == "int4" else size  # its scales are float16
    weight = torch.randn(rows, columns, generator=torch.Generator().manual_seed(0)) * 10.0**size
    format = from_record(json.loads(json.dumps(to_record(format_for(scheme, rows, columns)))))
    format.check_sizes(parts := format.quantize(weight))
    assert relative_error(format.decode(parts, torch.arange(rows)), weight) < TOLERANCES[scheme]
