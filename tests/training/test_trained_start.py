"""A fine-tune that learns nothing leaves a trained model predicting as it did."""

import json
import random

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import bitlean
from bitlean.encoder import Encoder
from bitlean.training import pretrained
from tests.tiny_models import WORDS, save_encoder, sentences

pytestmark = pytest.mark.filterwarnings(
    "ignore::bitlean.training.ScoreWarning", "ignore::bitlean.encoder.texts.TruncationWarning"
)

TEXTS = [text for text in dict.fromkeys(sentences(12, 8)) if text]
ASKED = [*TEXTS[:5], " ".join(WORDS * 4)]  # the last is longer than training reads
FAMILIES = ["bert", "roberta", "distilbert", "modernbert", "llama"]


@pytest.fixture(autouse=True)
def short_rows(monkeypatch):
    monkeypatch.setattr(pretrained, "_DEFAULT_MAX_LENGTH", 20)


@pytest.fixture
def draw(request):
    return random.Random(request.node.name)


def save(folder, draw, head, labels=(), **settings):
    family = draw.choice(FAMILIES)
    if family == "llama":
        settings["num_key_value_heads"] = 2
    if family == "distilbert":
        settings["hidden_dim"] = 64
    if labels:
        settings |= {"id2label": dict(enumerate(labels)), "label2id": None}
    save_encoder(folder, head, family, **settings)
    return folder


def before_and_after(base, draw, task, rows):
    options = draw.choice([{}, {"precision": "fp32"}, {"lora": 2}])
    out = base.with_name("out")
    # The rate must be above 0, and this one moves no float32.
    bitlean.finetune(base, rows, out, task, 1, lr=1e-30, holdout=0, **options)
    return [Encoder.from_pretrained(folder, None) for folder in (base, out)]


def logits(encoder, labels):
    rows = np.log([[one["scores"][label] for label in labels] for one in encoder.classify(ASKED)])
    return rows - rows[:, :1]


@pytest.mark.parametrize("labels", ["cab", "bd", "dacb", "eabcd", "abe"])
@pytest.mark.parametrize("task", ["classification", "multi-label"])
def test_classifiers(tmp_path, draw, task, labels):
    problem = "multi_label_classification" if task == "multi-label" else None
    earlier = draw.sample("abcd", 4)
    base = save(tmp_path / "base", draw, "ForSequenceClassification", earlier, problem_type=problem)
    rows = [{"text": t, "label": x} for t, x in zip(TEXTS, labels * 9, strict=False)]
    before, after = before_and_after(base, draw, task, rows)
    assert sorted(after.labels) == sorted(labels)
    known = [label for label in labels if label in earlier]
    assert logits(after, known) == pytest.approx(logits(before, known), abs=1e-4)
    if set(labels) >= set(earlier):
        first, second = ([one["label"] for one in e.classify(ASKED)] for e in (before, after))
        assert first == second


def test_numbers_stand_for_a_heads_outputs(tmp_path, draw):
    base = save(tmp_path / "base", draw, "ForSequenceClassification", "abc")
    rows = [{"text": text, "label": 2 * (index % 2)} for index, text in enumerate(TEXTS)]
    before, after = before_and_after(base, draw, "classification", rows)
    assert logits(after, "02") == pytest.approx(logits(before, "ac"), abs=1e-4)


def test_a_decoders_head_reads_the_token_that_it_did(tmp_path, draw):
    base = tmp_path / "base"
    save_encoder(base, "ForSequenceClassification", "llama", num_key_value_heads=2)
    transformers.AutoTokenizer.from_pretrained(base, pad_token=None).save_pretrained(base)
    rows = [{"text": text, "label": index % 2} for index, text in enumerate(TEXTS)]
    before, after = before_and_after(base, draw, "classification", rows)
    assert logits(after, "01") == pytest.approx(logits(before, before.labels), abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({"problem_type": "regression"}, 400),
        ({}, 1),
        ({"sentence_transformers": {"activation_fn": "torch.nn.Sigmoid"}}, 1),
    ],
)
def test_regressors(tmp_path, draw, settings, scale):
    base = save(tmp_path / "base", draw, "ForSequenceClassification", ["x"], **settings)
    rows = [{"text": text, "score": scale * (index % 5)} for index, text in enumerate(TEXTS)]
    _, after = before_and_after(base, draw, "regression", rows)
    expected = transformers.pipeline("text-classification", base)(ASKED, function_to_apply="none")
    found = [one["score"] for one in after.classify(ASKED)]
    assert found == pytest.approx([one["score"] for one in expected], abs=1e-3)


RELEVANCE = [{"query": "so", "passage": t, "label": i % 2} for i, t in enumerate(TEXTS)]


@pytest.mark.parametrize("library", ["transformers", "sentence-transformers"])
@pytest.mark.parametrize(
    "labels", [["x"], ["LABEL_0", "LABEL_1"], ["relevant", "not_relevant"]], ids=" ".join
)
def test_rerankers(tmp_path, draw, labels, library):
    base = save(tmp_path / "base", draw, "ForSequenceClassification", labels)
    if library == "sentence-transformers":
        CrossEncoder(str(base), activation_fn=torch.nn.Identity(), max_length=30).save(str(base))
    before, after = (
        encoder.rerank("the film", ASKED)
        for encoder in before_and_after(base, draw, "reranking", RELEVANCE)
    )
    assert after == [pytest.approx(one, abs=1e-4) for one in before]


def test_a_reranker_that_cannot_be_kept_is_refused(tmp_path):
    save_encoder(base := tmp_path / "prompted", "ForSequenceClassification", num_labels=1)
    CrossEncoder(str(base), prompts={"a": "so "}, default_prompt_name="a").save(str(base))
    save_encoder(judge := tmp_path / "Reranker", "ForCausalLM", "llama", num_key_value_heads=2)
    CrossEncoder(str(judge), modules=scoring_modules(judge)).save(str(tmp_path / "pooled"))
    causes = {"prompted": "a default prompt", "Reranker": "yes and no", "pooled": "modules"}
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=f"{cause}, which finetune cannot keep"):
            bitlean.finetune(tmp_path / name, RELEVANCE, tmp_path / "out", "reranking")


def scoring_modules(folder):
    head = modules.Dense(64, 1, module_output_name="scores")
    return [modules.Transformer(str(folder)), modules.Pooling(64), head]


@pytest.mark.parametrize("kinds", ["YX", "XZY", "X"])
def test_taggers(tmp_path, draw, kinds):
    earlier = draw.sample(["O", "B-X", "I-X", "B-Y", "I-Y"], 5)
    base = save(tmp_path / "base", draw, "ForTokenClassification", earlier)
    rows = [{"tokens": ["so", "great"], "tags": ["O", f"B-{kind}"]} for kind in kinds]
    before, after = before_and_after(base, draw, "tagging", rows)
    known, ids = [tag for tag in after.labels if tag in earlier], [list(range(12))]
    first, second = (e(ids).logits[..., [*map(e.labels.index, known)]] for e in (before, after))
    torch.testing.assert_close(second, first)
    if len(known) == len(earlier):
        first, second = (
            [[(x["label"], x["start"], x["end"]) for x in some] for some in e.tag(ASKED)]
            for e in (before, after)
        )
        assert first == second and any(first)


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean"])
@pytest.mark.parametrize("length", [12, 30])
def test_embedders(tmp_path, draw, similarity, length):
    body = modules.Transformer(str(save(tmp_path / "body", draw, "")), max_seq_length=length)
    pooling = modules.Pooling(
        64, draw.choice(["cls", "mean", "lasttoken"]), include_prompt=draw.random() < 0.5
    )
    last = draw.choice([[], [modules.Dense(64, 8)], [modules.Normalize()]])
    SentenceTransformer(
        modules=[body, pooling, *last],
        prompts={"query": "so ", "document": "a "},
        default_prompt_name=draw.choice([None, "query"]),
        similarity_fn_name=similarity,
    ).save(str(tmp_path / "base"))
    rows = [{"text1": a, "text2": b} for a, b in zip(TEXTS[::2], TEXTS[1::2], strict=False)]
    if length == 12:
        rows = [row | {"score": index} for index, row in enumerate(rows)]
    before, after = before_and_after(tmp_path / "base", draw, "embedding", rows)
    assert after.similarity_fn_name == similarity
    for name in (None, "document"):
        expected = before.embed(ASKED, prompt_name=name)
        assert after.embed(ASKED, prompt_name=name) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("options", [{}, {"lora": 2}], ids=len)
@pytest.mark.parametrize("is_tied", [False, True])
def test_language_models(tmp_path, is_tied, options):
    base, out, ids = tmp_path / "base", tmp_path / "out", torch.tensor([range(12)])
    settings = {"num_key_value_heads": 2, "tie_word_embeddings": is_tied}
    before = save_encoder(base, "ForCausalLM", "llama", **settings)
    generating = {"eos_token_id": [3, 5], "repetition_penalty": 1.5}
    (base / "generation_config.json").write_text(json.dumps(generating))
    rows = [{"text": text} for text in TEXTS]
    bitlean.finetune(base, rows, out, "causal-lm", 1, lr=1e-30, holdout=0, **options)
    after = transformers.AutoModelForCausalLM.from_pretrained(out)
    torch.testing.assert_close(after(ids).logits, before(ids).logits)
    assert json.loads((out / "generation_config.json").read_text()).items() >= generating.items()
