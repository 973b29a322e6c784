"""An Encoder in other libraries' hands, and the options of its tasks."""

import io
import pickle
import shutil
import sys

import datasets
import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import evaluation
from sentence_transformers.sentence_transformer import modules as st

from bitlean.encoder import Encoder, texts
from bitlean.encoder.ranking import relevant_label
from tests.encoder.text_models import save_model
from tests.tiny_models import sentences

TEXTS = list(dict.fromkeys(sentences(30)))[:24]
A, B, C = TEXTS[:8], TEXTS[8:16], TEXTS[16:]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_model(plain := tmp_path_factory.mktemp("plain"))
    modules = [st.Transformer(str(plain)), st.Pooling(32), st.Dense(32, 16), st.Normalize()]
    model = SentenceTransformer(modules=modules, prompts={"query": "so ", "document": "a "})
    model.save(str(folder := tmp_path_factory.mktemp("model")), create_model_card=False)
    return folder


@pytest.fixture(scope="module")
def both(folder):
    return Encoder.from_pretrained(folder, None), SentenceTransformer(str(folder), device="cpu")


def test_dimensions_and_normalize(both):
    ours, theirs = both
    raw = SentenceTransformer(modules=list(theirs)[:3], device="cpu").encode(A)
    unit = theirs.encode(A, truncate_dim=5, normalize_embeddings=True)
    for options, expected in [
        ({"normalize": False}, raw),
        ({"normalize": True}, theirs.encode(A)),
        ({"dimensions": 5}, unit),
        ({"dimensions": np.int64(5), "normalize": False}, raw[:, :5]),
    ]:
        np.testing.assert_allclose(ours.embed(A, **options), expected, atol=2e-5)
    for dimensions, message in [(17, "has 16 dimensions"), (0, "from 1 on"), (2.0, "whole number")]:
        with pytest.raises(ValueError, match=message):
            ours.embed(A, dimensions=dimensions)


def test_vectors_without_a_unit_length_are_cut_as_they_are(tmp_path):
    save_model(tmp_path)
    encoder = Encoder.from_pretrained(tmp_path)
    np.testing.assert_array_equal(encoder.embed(A, dimensions=5), encoder.embed(A)[:, :5])
    unit = encoder.embed(A, dimensions=5, normalize=True)
    np.testing.assert_allclose(np.linalg.norm(unit, axis=1), 1, atol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 3, "show_progress_bar": False},
        {"truncate_dim": 5},
        {"truncate_dim": 99, "prompt_name": "query"},
        {"truncate_dim": 5, "normalize_embeddings": True, "convert_to_tensor": True},
        {"convert_to_numpy": False, "prompt": "the ", "prompt_name": "query"},
    ],
)
@pytest.mark.parametrize("inputs", [A, A[0]], ids=["list", "str"])
def test_encode(both, inputs, options):
    vectors, expected = (model.encode(inputs, **options) for model in both)
    assert type(vectors) is type(expected)
    torch.testing.assert_close(vectors, expected, atol=2e-5, rtol=0)


def test_what_llamaindex_and_others_ask_for(both):
    ours = both[0]
    np.testing.assert_array_equal(ours.encode(A, prompt_name="text"), ours.encode_document(A))
    with pytest.raises(ValueError, match="quantize_embeddings"):
        ours.encode(A, precision="int8")


@pytest.mark.parametrize("name", ["cosine", "dot", "euclidean", "manhattan"])
def test_similarity(both, monkeypatch, name):
    first, second = np.random.default_rng(0).normal(size=(2, 3, 7)).astype(np.float32)
    for model in both:
        monkeypatch.setattr(model, "similarity_fn_name", name)
    for method, arguments in [
        ("similarity", (first, torch.tensor(second))),
        ("similarity", (first[0], second.tolist())),
        ("similarity_pairwise", (first, second)),
    ]:
        torch.testing.assert_close(*(getattr(model, method)(*arguments) for model in both))


@pytest.mark.parametrize(
    "evaluator",
    [
        evaluation.EmbeddingSimilarityEvaluator(A, B, list(range(8)), truncate_dim=9),
        evaluation.BinaryClassificationEvaluator(A, B, [0, 1] * 4),
        evaluation.TripletEvaluator(A, B, C),
        evaluation.TranslationEvaluator(A, B),
        evaluation.ParaphraseMiningEvaluator(dict(enumerate(TEXTS)), [(0, 1), (2, 9)]),
        evaluation.RerankingEvaluator([{"query": a, "positive": B, "negative": C} for a in A]),
        evaluation.InformationRetrievalEvaluator(
            dict(zip("abcdefgh", A, strict=True)),
            dict(zip("ABCDEFGH", B, strict=True)),
            {name: {name.upper()} for name in "abcdefgh"},
        ),
    ],
    ids=lambda evaluator: type(evaluator).__name__,
)
def test_evaluators(both, evaluator):
    assert evaluator(both[0]) == pytest.approx(evaluator(both[1]), abs=1e-4)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "seconds", "progress", "is_shown"),
    [
        (Terminal, 0, None, True),
        (Terminal, 1e9, None, False),
        (io.StringIO, 0, None, False),
        (Terminal, 0, False, False),
        (io.StringIO, 1e9, True, True),
    ],
)
def test_progress(both, monkeypatch, stream, seconds, progress, is_shown):
    expected = both[0].embed(TEXTS)
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.setattr(texts, "_SECONDS_BEFORE_A_BAR", seconds)
    monkeypatch.setattr(both[0], "progress", progress)
    np.testing.assert_array_equal(both[0].embed(TEXTS), expected)
    assert ("/24" in sys.stderr.getvalue()) == is_shown


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_workers_of_datasets_map_take_an_encoder(folder):
    encoder, rows = Encoder.from_pretrained(folder), datasets.Dataset.from_dict({"text": A})
    expected = encoder.embed(A)
    rows = rows.map(lambda some: {"v": encoder.embed(some["text"])}, batched=True, num_proc=2)
    np.testing.assert_array_equal(np.array(list(rows["v"]), np.float32), expected)


def test_an_encoder_pickles_without_its_folder(folder, tmp_path):
    encoder = Encoder.from_pretrained(shutil.copytree(folder, tmp_path / "model"))
    pickled = pickle.dumps(encoder)
    shutil.rmtree(tmp_path / "model")
    again = pickle.loads(pickled)
    again.save_pretrained(tmp_path / "saved")
    for copy in (again, Encoder.from_pretrained(tmp_path / "saved")):
        np.testing.assert_array_equal(copy.encode_query(A), encoder.encode_query(A))


@pytest.mark.parametrize(
    "labels",
    [
        *[("LABEL_0", "LABEL_1"), ("0.0", "1.0"), ("-1", "1"), ("False", "True"), ("no", "yes")],
        *[("no_match", "match"), ("irrelevant", "relevant"), ("not helpful", "helpful")],
        *[("not_duplicate", "is_duplicate"), ("NEGATIVE", "POSITIVE")],
    ],
)
def test_the_relevant_label_is_told_by_its_name(labels):
    assert (relevant_label(labels, None), relevant_label(labels[::-1], None)) == (1, 0)


@pytest.mark.parametrize(
    ("labels", "label"), [(["match", "no_match"], None), (["x", "y2"], "x"), (["x", "u", "v"], "x")]
)
def test_rerank_puts_the_relevant_first(tmp_path, labels, label):
    save_model(tmp_path, "ForSequenceClassification", id2label=dict(enumerate(labels)))
    encoder = Encoder.from_pretrained(tmp_path)
    scores = [row["scores"][labels[0]] for row in encoder.classify([("so", text) for text in A])]
    expected = sorted(enumerate(scores), key=lambda pair: -pair[1])
    assert [tuple(row.values()) for row in encoder.rerank("so", A, label=label)] == expected
    with pytest.raises(ValueError, match="has no label 'z'"):
        encoder.rerank("so", A, label="z")
    if label:
        with pytest.raises(ValueError, match="as label="):
            encoder.rerank("so", A)


def test_a_tuple_of_two_texts_warns(tmp_path):
    save_model(tmp_path, "ForSequenceClassification")
    encoder = Encoder.from_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=r"\[\(query, document\)\]"):
        assert encoder.classify(("so", "a")) == encoder.classify(["so", "a"])
