"""What needs a model's real numbers: scores, adapters, and the cache's budget."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from bitlean.cli.main import main
from bitlean.decoder import Decoder
from tests.decoder.language_models import save_language_model
from tests.decoder.test_adapters import save_adapter
from tests.lm_eval_task import scores_of


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served")
    model, _ = save_language_model(folder / "base")
    for rank in (2, 3):
        save_adapter(model, folder / str(rank), r=rank)
    return folder / "base"


def test_lm_eval_gets_the_scores_of_its_own_backend(serving, base, tmp_path):
    with serving(str(base), "--quant", "none") as server:
        ours, theirs = scores_of(base, server.url, tmp_path)
    assert len(ours) == 12 and ours == pytest.approx(theirs, abs=1e-3)


def test_adapters_share_a_batch_each_under_its_name(serving, base):
    adapters = {"legal": base.parent / "2", "medical": base.parent / "3"}
    flags = [
        word for name, folder in adapters.items() for word in ("--adapter", f"{name}={folder}")
    ]
    decoder, names = Decoder.from_pretrained(base, adapters=adapters), [None, *adapters] * 3
    expected = [decoder.generate("the film", adapter=name, max_new_tokens=16) for name in names]
    with serving(str(base), *flags) as server, ThreadPoolExecutor(9) as pool:
        assert [one["id"] for one in server.get("/v1/models").json()["data"]] == [
            str(base),
            *adapters,
        ]
        bodies = ({"model": name, "prompt": "the film", "temperature": 0} for name in names)
        replies = pool.map(lambda body: server.post("/v1/completions", json=body).json(), bodies)
        assert [reply["choices"][0]["text"] for reply in replies] == expected
    assert len({*expected}) == 3


def test_ten_times_the_budget_is_answered_or_refused(serving, base):
    decoder = Decoder.from_pretrained(base)
    size = decoder.generator.model.memories.size
    prompts = [[5 + index] * (100 + index) for index in range(30)]
    options = {"max_tokens": 40, "temperature": 0}
    with (
        serving(str(base), "--cache-memory", str(size(448))) as server,
        ThreadPoolExecutor(31) as pool,
    ):
        bodies = ({"prompt": prompt} | options for prompt in [*prompts, [5] * 600])
        *replies, refused = pool.map(lambda body: server.post("/v1/completions", json=body), bodies)
    assert [one.json()["choices"][0]["text"] for one in replies] == decoder.generate(
        prompts, max_new_tokens=40
    )
    assert refused.status_code == 400 and "--cache-memory" in refused.text


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["chat", "--adapter", "folder"], "NAME=FOLDER"),
        (["chat", "--adapter", "chat=folder"], "no other model has"),
        (["embedder", "--adapter", "a=folder"], "exactly one language model"),
        (["chat", "--cache-memory", "much"], "such as 2GiB"),
        (["embedder", "--cache-memory", "2GiB"], "for language models"),
    ],
)
def test_bad_flags(folder, flags, message, capsys, monkeypatch):
    monkeypatch.chdir(folder)
    assert main(["serve", *flags, "--port", "0"]) == 1 and message in capsys.readouterr().err
