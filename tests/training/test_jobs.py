"""Each task learns; its folder, in its own library and in the engine, has the score reported."""

import itertools
import json
import signal
import warnings
from itertools import product
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.stats
import torch
import transformers
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sentence_transformers.sparse_encoder.evaluation import SparseInformationRetrievalEvaluator

import bitlean
from bitlean.cli.main import main
from bitlean.data.dataset import Example
from bitlean.encoder import Encoder
from bitlean.training import ScoreWarning, checkpoints
from bitlean.training.batches import generator_for, without_duplicates
from bitlean.training.metrics import metrics_in
from bitlean.training.tasks import classification, multi_label
from tests.helpers import assert_same
from tests.tiny_models import WORDS, save_encoder, save_tiny_model, sentences, tiny_config

pytestmark = pytest.mark.filterwarnings("ignore::bitlean.training.ScoreWarning")

TEXTS = [text for text in dict.fromkeys(sentences(80, 6)) if text]
KINDS = {"film": "thing", "book": "thing", "great": "view"}
FIRST, SECOND = WORDS[:4], WORDS[4:]
TWINS = dict(zip(FIRST, SECOND, strict=True))
PAIRS = [
    {"anchor": " ".join(words), "positive": " ".join(map(TWINS.get, words))}
    for count in (1, 2, 3)
    for words in itertools.combinations(FIRST, count)
]
DATA = {
    "multi-label": [
        {"text": t, "labels": [w for w in FIRST[::2] if w in t.split()]} for t in TEXTS
    ],
    "regression": [{"text": t, "price": 5000 + 400 * ("great" in t)} for t in TEXTS],
    "tagging": [
        {"tokens": t.split(), "tags": [f"B-{KINDS[w]}" if w in KINDS else "O" for w in t.split()]}
        for t in TEXTS
    ],
    "embedding": PAIRS,
    "reranking": [
        {"query": "so", "passage": text, "label": int("great" in text)} for text in TEXTS
    ],
}
GOOD = {
    "multi-label": lambda results: results["macro_f1"] > 0.9,
    "regression": lambda results: results["rmse"] < 30,
    "tagging": lambda results: results["f1"] > 0.95,
    "embedding": lambda results: results["ndcg_at_10"] > 0.85,
    "reranking": lambda results: results["spearman"] > 0.8,
}


def base(folder, kind="bert"):
    (config := tiny_config(kind)).update({"initializer_range": 0.1})
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config)
    return save_tiny_model(folder, "bert" if kind == "bert" else "gpt2", model)


@pytest.fixture
def finetune(tmp_path):
    base(tmp_path / "base")

    def run(task, data=None, out="out", model=tmp_path / "base", **options):
        data = DATA[task] if data is None else data
        options = {"lr": 4e-3, "epochs": 1, "eval": data} | options
        return bitlean.finetune(model, data, tmp_path / out, task, **options)

    return run


def check_in_its_own_library(task, folder, results):
    if task == "embedding":
        queries, corpus = ({str(i): r[key] for i, r in enumerate(PAIRS)} for key in PAIRS[0])
        search = InformationRetrievalEvaluator(queries, corpus, {key: {key} for key in queries})
        found = search(SentenceTransformer(str(folder)))
        assert results["ndcg_at_10"] == pytest.approx(found["cosine_ndcg@10"])
        assert results["recall_at_10"] == pytest.approx(found["cosine_recall@10"])
    elif task == "reranking":
        worse, better = CrossEncoder(str(folder)).predict([("so", "a film"), ("so", "a great")])
        assert worse < 0.5 < better
    elif task == "tagging":
        found = transformers.pipeline("token-classification", folder)("the great book")
        assert [one["entity"] for one in found] == ["B-view", "B-thing"]
    elif task == "regression":
        found = transformers.pipeline("text-classification", folder)(TEXTS)
        errors = [one["score"] - row["price"] for one, row in zip(found, DATA[task], strict=True)]
        assert results["mae"] == pytest.approx(np.abs(errors).mean(), abs=0.01)
    else:
        found = transformers.pipeline("text-classification", folder)("a great film", top_k=None)
        assert {one["label"] for one in found if one["score"] > 0.5} == {"great", "film"}
        assert Encoder.from_pretrained(folder).classify("a great film")["labels"] == [
            "film",
            "great",
        ]


@pytest.mark.sampled(2, always={"options": {"lora": 8, "lr": 1e-2}})
@pytest.mark.parametrize("options", [{}, {"lora": 8, "lr": 1e-2}], ids=len)
@pytest.mark.parametrize("task", DATA)
def test_it_learns_and_its_folder_has_that_score(finetune, tmp_path, task, options):
    results = finetune(task, epochs=40 if task == "embedding" else 16, **options)
    assert GOOD[task](results), metrics_in(results)
    assert not results["warnings"]
    check_in_its_own_library(task, tmp_path / "out", results)
    again = bitlean.evaluate(tmp_path / "out", DATA[task])
    assert again["task"] == task
    assert metrics_in(again) == pytest.approx(metrics_in(results), rel=1e-3, abs=2e-3)
    record = json.loads((tmp_path / "out/bitlean_finetune.json").read_text())
    assert record["results"] == results


@pytest.mark.sampled(4)
@pytest.mark.parametrize("task", DATA)
def test_a_family_that_the_engine_lacks(finetune, tmp_path, task):
    results = finetune(task, model=base(tmp_path / "other", "gpt2"), precision="fp32")
    again = bitlean.evaluate(tmp_path / "out", DATA[task])
    assert metrics_in(again) == pytest.approx(metrics_in(results), rel=1e-4)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("task", "options"),
    list(product(DATA, [{"lora": 2, "quant": "nf4", "adapter_only": True}, {}])),
)
def test_it_resumes_to_the_same_bits(finetune, tmp_path, monkeypatch, task, options):
    options = options | {"batch_size": 8, "epochs": 1.5, "save_every": 0}
    straight, save = finetune(task, out="straight", **options), checkpoints.save_state

    def interrupt_at_the_third(folder, *rest):
        if folder.name == "checkpoint-3":
            raise KeyboardInterrupt
        save(folder, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "save_state", interrupt_at_the_third)
        finetune(task, **options)
    resumed = finetune(task, resume=True, **options)
    name = "adapter/adapter_model.safetensors" if "lora" in options else "model.safetensors"
    assert_same(*(load_file(tmp_path / out / name) for out in ("out", "straight")))
    assert metrics_in(resumed) == metrics_in(straight)
    assert finetune(task, resume=True, **options) == resumed


def test_a_regressor_goes_on_from_its_own_units(finetune, tmp_path):
    first = finetune("regression", epochs=16)
    second = finetune("regression", out="again", model=tmp_path / "out", lr=1e-9)
    assert second["rmse"] == pytest.approx(first["rmse"], abs=0.05)


def test_long_texts_are_tagged_to_their_end(finetune, tmp_path):
    text = "the " * 40 + "great"
    rows = [{"text": text, "spans": [{"start": 160, "end": 165, "label": "view"}]}]
    assert finetune("tagging", rows, epochs=30)["f1"] == 1
    assert bitlean.evaluate(tmp_path / "out", rows)["f1"] == 1


@pytest.mark.exhaustive
def test_triplets_scores_and_bare_pairs(finetune):
    triplets = [row | {"negative": PAIRS[i - 1]["positive"]} for i, row in enumerate(PAIRS)]
    assert finetune("embedding", triplets, epochs=30)["recall_at_1"] > 0.6
    scored = [{"text1": "so", "text2": text, "score": 5 * ("great" in text)} for text in TEXTS]
    assert finetune("embedding", scored, "scored", epochs=10)["spearman"] > 0.8
    bare = finetune("reranking", PAIRS, "bare")
    assert (bare["candidates"], bare["baseline"]["name"]) == (len(PAIRS), "chance")
    assert "recall_at_10" not in finetune("reranking", triplets, "triplets")  # any model has 1


def test_no_text_recurs_in_a_batch():
    rows = [(f"q{index % 50}", f"d{index % 70}") for index in range(300)]
    batches = without_duplicates(rows, 16, generator_for(0, 0))
    assert sorted(itertools.chain(*batches)) == list(range(300)) and len(batches) < 25
    assert all(len({t for i in batch for t in rows[i]}) == 2 * len(batch) for batch in batches)


@pytest.fixture
def fraud(tmp_path):
    texts = (" ".join(words) for words in itertools.product(WORDS[1:], repeat=3))
    rows = [
        f"{next(texts)} {'great' if i < 15 else 'so'},{'fraud' if i < 15 else 'ok'}"
        for i in range(300)
    ]
    (path := tmp_path / "rows.csv").write_text("\n".join(["text,label", *rows]))
    return path


def test_a_model_that_always_says_ok_is_not_flattered(fraud, tmp_path, capsys):
    words = ["finetune", base(tmp_path / "base"), fraud, "-o", tmp_path / "out", "--lr", "1e-4"]
    assert main(list(map(str, [*words, "--epochs", 1]))) == 0
    printed = capsys.readouterr()
    assert "accuracy: 0.9655" in printed.out
    assert ["fraud", "0.0000", "0.0000", "0.0000", "1"] in map(str.split, printed.out.splitlines())
    assert "does not beat the baseline, always 'ok': accuracy 0.9655 against 0.9655" in printed.err
    assert "Recall is 0 for 'fraud'" in printed.err
    assert "does not beat" in (tmp_path / "out/README.md").read_text()

    assert main(["evaluate", str(tmp_path / "out"), str(fraud), "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    assert results["confusion"]["counts"] == [[0, 15], [0, 285]]
    assert results["macro_f1"] == pytest.approx(285 / 585) == results["baseline"]["macro_f1"]
    with pytest.warns(ScoreWarning, match="does not beat|Recall is 0"):
        bitlean.evaluate(Encoder.from_pretrained(tmp_path / "out"), fraud)


def test_class_weights_find_the_rare_class(finetune, fraud):
    options = {"lr": 3e-4, "epochs": 2}
    assert finetune("classification", fraud, **options)["per_class"]["fraud"]["recall"] < 0.4
    weighted = finetune("classification", fraud, "other", class_weights="balanced", **options)
    assert weighted["per_class"]["fraud"]["recall"] >= 0.6  # up to 1, by the CPU's rounding


@pytest.mark.sampled(3)
@pytest.mark.parametrize("task", ["multi-label", "tagging", "reranking"])
def test_class_weights_count_in_other_tasks(finetune, tmp_path, task):
    rows = [row for row in DATA[task] if row.get("label") != 1 or len(row["passage"]) < 20]
    finetune(task, rows), finetune(task, rows, "other", class_weights="balanced")
    first, second = (load_file(tmp_path / out / "model.safetensors") for out in ("out", "other"))
    assert not torch.equal(first["classifier.bias"], second["classifier.bias"])


def test_labels_stay_text_in_the_report(finetune, tmp_path):
    labels = ["<b>x</b>", "a|b", "$x_$", "[a](b)", "\x1b[2J", "猫"]
    (tmp_path / "out").mkdir()
    (tmp_path / "out/README.md").write_text("mine")
    rows = [{"text": text, "label": label} for text, label in zip(TEXTS, labels * 2, strict=False)]
    finetune("classification", rows, overwrite=True)
    assert (tmp_path / "out/README.md").read_text() == "mine"
    card = (tmp_path / "out/bitlean_model_card.md").read_text()
    for shown in ("&lt;b&gt;x&lt;/b&gt;", r"a\|b", r"\$x\_\$", r"\[a\](b)", r"\\x1b\[2J", "猫"):
        assert f"\n| {shown} | " in card
    assert "| lr | 0.004 |" in card and str(tmp_path) not in card
    words = set(ElementTree.parse(tmp_path / "out/report/confusion.svg").getroot().itertext())
    assert words >= {*labels[:4], "猫"}
    assert "training loss" in (tmp_path / "out/report/loss.svg").read_text()
    finetune("regression", overwrite=True)
    assert not (tmp_path / "out/report/confusion.svg").exists()


def test_a_call_leaves_the_program_as_it_was(finetune, monkeypatch):
    monkeypatch.delattr(signal, "signal")
    monkeypatch.setattr("bitlean.cli.allocator.keep_freed_memory", None)
    before = torch.get_rng_state(), transformers.logging.get_verbosity(), list(warnings.filters)
    with torch.no_grad():
        finetune("regression")
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (transformers.logging.get_verbosity(), warnings.filters) == before[1:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs must be a number above 0"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"lr": "1e-3"}, "lr must be"),
        ({"precision": "fp16"}, "precision must be one of 'int8'"),
        ({"holdout": 0.2}, "leave out --holdout"),
        ({"class_weights": "balanced"}, "has no classes"),
    ],
)
def test_bad_keywords_are_exceptions(finetune, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        finetune("regression", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("task", "labels"),
    [(classification, "aab"), (multi_label, [["a"], ["a"], ["b"]])],
    ids=["one", "several"],
)
def test_macro_f1_is_over_the_labels_that_are_there(task, labels):
    found = np.array([0, 2, 1])
    found = found if task is classification else np.eye(3, dtype=bool)[found]
    results = task._scores([Example(("t",), x, 1) for x in labels], found, [*"abc"])
    assert results["macro_f1"] == pytest.approx((2 / 3 + 1) / 2)


def test_evaluating_splade(tmp_path):
    save_encoder(tmp_path / "plain", "ForMaskedLM")
    (model := SparseEncoder(str(tmp_path / "plain"))).save(folder := str(tmp_path / "splade"))
    queries, corpus = ({str(i): r[key] for i, r in enumerate(PAIRS)} for key in PAIRS[0])
    search = SparseInformationRetrievalEvaluator(queries, corpus, {key: {key} for key in queries})
    found = bitlean.evaluate(folder, PAIRS)["ndcg_at_10"]
    assert found == pytest.approx(search(model)["dot_ndcg@10"])

    scores = model.similarity_pairwise(*(model.encode([*t.values()]) for t in (queries, corpus)))
    rows = [{"text1": queries[key], "text2": corpus[key], "score": int(key)} for key in queries]
    expected = scipy.stats.pearsonr(scores, range(len(rows))).statistic
    assert bitlean.evaluate(folder, rows)["pearson"] == pytest.approx(expected, abs=1e-4)


def test_evaluating_other_models(tmp_path):
    save_encoder(classifier := tmp_path / "a", "ForSequenceClassification")
    rows = [{"text": text, "label": index % 2} for index, text in enumerate(TEXTS)]
    found = Encoder.from_pretrained(classifier, None).classify(TEXTS)
    right = np.mean([one["label"] == f"LABEL_{index % 2}" for index, one in enumerate(found)])
    results = bitlean.evaluate(classifier, rows, quant="int8", baseline=classifier)
    assert results["baseline"]["accuracy"] == right == pytest.approx(results["accuracy"], abs=0.1)
    with pytest.raises(ValueError, match="has no head for tagging"):
        bitlean.evaluate(classifier, DATA["tagging"], "tagging")

    save_encoder(reader := tmp_path / "b", "ForQuestionAnswering")
    answer = Encoder.from_pretrained(reader, None).answer("so", "great awful film")["answer"]
    asked = {"question": "so", "context": "great awful film"}
    rows = [asked | {"answers": {"text": ["book", f"The {answer}."]}}, asked | {"answers": "was"}]
    assert metrics_in(bitlean.evaluate(reader, rows)) == {"f1": 0.5, "exact_match": 0.5}

    model = transformers.AutoModelForCausalLM.from_config(tiny_config("llama"))
    results = bitlean.evaluate(
        save_tiny_model(tmp_path / "c", "gpt2", model), [{"text": "a so so"}]
    )
    loss = model(ids := torch.tensor([[11, 10, 10, 3]]), labels=ids).loss
    assert results["perplexity"] == pytest.approx(loss.exp().item(), 1e-5)
    assert results["baseline"]["perplexity"] == pytest.approx(1.5 ** (2 / 3) * 3 ** (1 / 3))
