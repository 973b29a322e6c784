import gzip
import json

import pandas as pd
import pytest

from bitlean.data.messages import DataError
from tests.data.files import load, write

SYSTEM = {"role": "system", "content": "be brief"}
CHAT = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
SHARED = [{"from": "human", "value": "q"}, {"from": "gpt", "value": "a"}]


def corpus(folder, records, holdout=0, legacy=False):
    path = write(folder, "\n".join(map(json.dumps, records)), "a.jsonl")
    return load(path, "causal-lm", holdout=holdout, legacy=legacy)


@pytest.mark.parametrize(
    "record",
    [
        {"system": "be brief", "conversations": SHARED},
        {"system_prompt": "be brief", "prompt": "q", "completion": "a"},
        {"system": "be brief", "messages": [SYSTEM, *CHAT]},
        {"system": "", "tools": [], "messages": [SYSTEM | {"name": None}, *CHAT]},
    ],
)
def test_the_system_turn_is_kept(tmp_path, caplog, record):
    assert corpus(tmp_path, [record]).train == [[SYSTEM, *CHAT]]
    assert not caplog.text


@pytest.mark.parametrize(
    ("record", "key"),
    [
        ({"messages": CHAT, "tools": [{"name": "add"}]}, "tools"),
        ({"messages": [CHAT[0], CHAT[1] | {"name": "Al"}]}, "name"),
        ({"messages": [SYSTEM, *CHAT], "system": "be kind"}, "system"),
        ({"messages": CHAT, "conversations": SHARED}, "conversations"),
        ({"prompt": "q", "text": "a"}, "prompt"),
    ],
)
def test_what_is_not_learned_is_named(tmp_path, caplog, record, key):
    corpus(tmp_path, [{"text": "a"}, record])
    assert f"line 2: not learned are {key!r}" in caplog.text


def test_reasoning_becomes_a_part_of_the_answer(tmp_path):
    (chat,) = corpus(tmp_path, [{"messages": [CHAT[0], CHAT[1] | {"thinking": "hm"}]}]).train
    assert chat[1]["content"] == "<think>\nhm\n</think>\n\na"


def test_parquet_and_gzip(tmp_path):
    records = [{"messages": CHAT, "text": None}, {"messages": None, "text": "a"}]
    path = write(tmp_path, pd.DataFrame(records).to_parquet(), "a.parquet")
    assert load(path, "causal-lm").train == [CHAT, "a"]
    path = write(tmp_path, gzip.compress(b'{"not": "a record"}\r\n\r\nso\n'), "a.txt.gz")
    assert load(path, "causal-lm").train == ['{"not": "a record"}\n\nso\n']


def test_a_bad_item_of_an_array_on_one_line_is_named(tmp_path):
    with pytest.raises(DataError, match="line 1: in item 2, 'text' is empty"):
        corpus(tmp_path, [[{"text": "a"}, {"text": ""}]])


def test_no_document_is_on_both_sides(tmp_path):
    found = corpus(tmp_path, [{"text": f"text {index % 20}"} for index in range(100)], 0.2)
    assert len(found.evaluation) == 20 and not {*found.train} & {*found.evaluation}
