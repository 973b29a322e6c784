import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Splitter
from tokenizers import processors

from bitlean.encoder import Encoder, spans
from bitlean.text.tokenizer import Tokenizer, windows
from tests.encoder.text_models import edit_json
from tests.tiny_models import save_encoder, save_tiny_model, sentences

TEXTS = ["the film was great", "", "so awful a book"]


def states_of(model, folder, *texts):
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(*texts, return_tensors="pt")
    return model(**inputs)


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content))


def write_modules(folder, *names):
    paths = ["", *(f"{index}_{name}" for index, name in enumerate(names, 1))]
    modules = zip(paths, ["Transformer", *names], strict=True)
    write_json(
        folder / "modules.json",
        [{"path": p, "type": f"sentence_transformers.models.{n}"} for p, n in modules],
    )


def test_embed_takes_the_mean_by_default(tmp_path):
    model = save_encoder(tmp_path)
    encoder = Encoder.from_pretrained(tmp_path, None)
    vectors = encoder.embed(iter(TEXTS))
    assert vectors.dtype == np.float32
    np.testing.assert_allclose(
        vectors, [states_of(model, tmp_path, t)[0][0].mean(0).numpy() for t in TEXTS], atol=1e-4
    )
    assert (encoder.embed([]).shape, encoder.embed("a").shape) == ((0, 64), (64,))


@pytest.mark.parametrize(
    "pooling",
    [
        {"pooling_mode": ["max", "weightedmean"]},
        {"pooling_mode_weightedmean_tokens": True, "pooling_mode_max_tokens": True},
    ],
)
def test_a_sentence_transformers_folder(tmp_path, pooling):
    model, dense = save_encoder(tmp_path / "a"), torch.nn.Linear(128, 10).requires_grad_(False)
    folder = tmp_path / "a"
    write_modules(folder, "Pooling", "Dense", "Normalize")
    write_json(folder / "1_Pooling/config.json", pooling | {"include_prompt": False})
    write_json(
        folder / "2_Dense/config.json", {"in_features": 128, "out_features": 10, "bias": True}
    )
    safetensors.torch.save_file(
        {f"linear.{k}": v for k, v in dense.state_dict().items()},
        folder / "2_Dense/model.safetensors",
    )
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": 9, "do_lower_case": True})
    write_json(
        folder / "config_sentence_transformers.json",
        {"prompts": {"query": "so a ", "bare": ""}, "default_prompt_name": "query"},
    )

    rows = states_of(model, folder, "so a the film was great so")[0][0, 3:]
    weights = torch.arange(4.0, 10)[:, None]
    pooled = torch.cat([rows.amax(0), (rows * weights).sum(0) / weights.sum()])
    expected = torch.nn.functional.normalize(dense(pooled).tanh(), dim=0)
    Encoder.from_pretrained(folder, None).save_pretrained(tmp_path / "b")
    for source in (folder, tmp_path / "b"):
        encoder = Encoder.from_pretrained(source, None)
        with pytest.warns(UserWarning, match="over 9 tokens") as caught:
            vectors = encoder.embed(["The FILM was great so awful book"] * 3)
        assert [warning.filename for warning in caught] == [__file__]
        np.testing.assert_allclose(vectors[0], expected, atol=1e-4)
    np.testing.assert_array_equal(encoder.embed("film", prompt="so a "), encoder.embed("film"))
    assert not np.allclose(encoder.embed("film", prompt_name="bare"), encoder.embed("film"))
    with pytest.raises(ValueError, match="it has 'query', 'bare'"):
        encoder.embed("film", prompt_name="title")


def test_an_unknown_module_is_not_skipped(tmp_path):
    save_encoder(tmp_path)
    write_modules(tmp_path, "LSTM")
    with pytest.raises(NotImplementedError, match="LSTM"):
        Encoder.from_pretrained(tmp_path).embed("film")


@pytest.mark.parametrize(
    ("problem", "function"),
    [
        (None, lambda x: x.softmax(-1)),
        ("multi_label_classification", torch.sigmoid),
        ("regression", lambda x: x),
    ],
)
def test_classify(tmp_path, problem, function):
    labels = {0: "a", 1: "b", 2: "c"}
    model = save_encoder(
        tmp_path, "ForSequenceClassification", id2label=labels, problem_type=problem
    )
    encoder, items = Encoder.from_pretrained(tmp_path, None), [*TEXTS, ("so great", "the book")]
    for item, prediction in zip(items, encoder.classify(items), strict=True):
        scores = function(
            states_of(model, tmp_path, *([item] if isinstance(item, str) else item)).logits[0]
        )
        assert prediction["scores"] == pytest.approx(
            dict(zip("abc", scores.tolist(), strict=True)), abs=1e-4
        )
        assert (prediction["label"], prediction["score"]) == max(
            prediction["scores"].items(), key=lambda pair: pair[1]
        )
    assert encoder.classify([]) == []


@pytest.mark.parametrize("saved", [None, "torch.nn.modules.linear.Identity"])
def test_rerank(tmp_path, saved):
    model = save_encoder(
        tmp_path,
        "ForSequenceClassification",
        num_labels=1,
        sbert_ce_default_activation_function=saved,
    )
    encoder, documents = (
        Encoder.from_pretrained(tmp_path, None),
        ["a book", "so great", "the film was"],
    )
    scores = torch.cat([states_of(model, tmp_path, "film", d).logits[0] for d in documents])
    scores = scores if saved else scores.sigmoid()
    ranked = encoder.rerank("film", documents)
    assert [row["index"] for row in ranked] == scores.argsort(descending=True).tolist()
    assert ranked[0]["score"] == pytest.approx(float(scores.max()), abs=1e-4)
    assert (encoder.rerank("film", documents, top_k=1), encoder.rerank("film", [])) == (
        ranked[:1],
        [],
    )


def one_hot_logits(rows, width):
    return 9 * np.eye(width, dtype=np.float32)[rows]


def test_entities_are_whole_words_by_their_first_token():
    text, labels = "Ann Leeway Bo in Rome Oslo", ["O", "B-PER", "I-PER", "S-LOC", "LOC"]
    offsets = [(0, 3), (3, 7), (7, 10), (11, 13), (14, 16), (17, 21), (22, 26)]
    encoding = SimpleNamespace(word_ids=[0, 1, 1, 2, 3, 4, 5], offsets=offsets)
    found = spans.find_entities(text, encoding, one_hot_logits([1, 2, 0, 1, 0, 3, 4], 5), labels)
    assert [(e["label"], e["text"]) for e in found] == [
        ("PER", "Ann Leeway"),
        ("PER", "Bo"),
        ("LOC", "Rome"),
        ("LOC", "Oslo"),
    ]
    assert all(text[e["start"] : e["end"]] == e["text"] for e in found)


def context_free(folder, head, rows, **settings):
    """A model whose logits depend on the word alone: rows maps a token id to its label."""
    model = save_encoder(folder, head, **settings)
    for name, param in model.named_parameters():
        param.data.fill_(float(name.endswith("LayerNorm.weight")))
    model.bert.embeddings.word_embeddings.weight.data = torch.eye(12, 64)
    output = model.qa_outputs if head == "ForQuestionAnswering" else model.classifier
    for token, label in rows.items():
        output.weight.data[label, token] = 1
    save_tiny_model(folder, model=model)
    return Encoder.from_pretrained(folder)


def test_tag_reads_a_long_text_to_its_end(tmp_path):
    rows = dict.fromkeys(range(12), 0) | {4: 1, 6: 2}
    encoder = context_free(
        tmp_path, "ForTokenClassification", rows, id2label={0: "O", 1: "B-X", 2: "I-X"}
    )
    text = "the great film was  so " * 40
    short, empty, long = encoder.tag(["a great film", "", text])
    assert ([e["text"] for e in short], empty, encoder.tag([])) == (["great film"], [], [])
    assert [(e["start"], e["end"]) for e in long] == [(4 + 23 * i, 14 + 23 * i) for i in range(40)]


@pytest.mark.parametrize("before", [0, 17, 35, 200])
def test_answer_is_found_in_any_window(tmp_path, before):
    encoder = context_free(tmp_path, "ForQuestionAnswering", {4: 0, 6: 1})
    context = "so " * before + "great a film" + " was" * 50
    answer = encoder.answer("the great film", context)
    assert (answer["answer"], answer["start"], answer["end"]) == (
        "great a film",
        3 * before,
        3 * before + 12,
    )
    assert encoder.answer("the great film", [context, ""]) == [
        answer,
        {"answer": "", "start": 0, "end": 0, "score": 0.0},
    ]
    assert len(encoder.answer("the", context, max_answer_tokens=2)["answer"].split()) <= 2


@given(st.integers(0, 300), st.integers(1, 40))
def test_windows_give_each_token_once(length, size):
    plan = windows(length, size)
    assert all(len(window) == min(size, length) for window in plan)
    assert spans.merge_windows(plan, [np.array(w) for w in plan]).tolist() == list(range(length))


@pytest.mark.parametrize(
    "processor",
    [
        processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2)),
        processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2)),
        processors.TemplateProcessing(
            "[CLS] $A [SEP]", "[CLS] $A [SEP] [SEP] $B [SEP]", [("[CLS]", 2), ("[SEP]", 3)]
        ),
    ],
)
def test_special_tokens_and_truncation_are_the_librarys(tmp_path, processor):
    theirs = Splitter.from_file(str(save_tiny_model(tmp_path) / "tokenizer.json"))
    theirs.post_processor, settings = processor, {"model_input_names": ["token_type_ids"]}
    ours, texts = Tokenizer(Splitter.from_str(theirs.to_str()), settings), sentences(12, 14)
    theirs.enable_truncation(14)
    for group in [(text,) for text in texts] + [(a, b) for a in texts for b in texts]:
        sequence, expected = ours.fit(ours.split(list(group)), 14)[0], theirs.encode(*group)
        assert (sequence.ids, sequence.types) == (expected.ids, expected.type_ids)


def test_several_threads_may_share_an_encoder(tmp_path):
    save_encoder(tmp_path)
    encoder, batches = Encoder.from_pretrained(tmp_path), [sentences(n) for n in range(1, 120, 4)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(encoder.embed, batches))
    expected = encoder.embed(batches[-1])
    for vectors in results:
        np.testing.assert_array_equal(vectors, expected[: len(vectors)])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda e: e.classify(["a"]), ValueError, "classify needs.*this one is BertModel"),
        (lambda e: e.rerank("a", ["a"]), ValueError, "rerank needs"),
        (lambda e: e.tag(["a"]), ValueError, "ForTokenClassification"),
        (lambda e: e.answer("a", "a"), ValueError, "ForQuestionAnswering"),
        (lambda e: e.embed(["a", None]), TypeError, "text 1 is None"),
        (lambda e: e.embed(b"a"), TypeError, "not bytes"),
        (lambda e: e.embed(["a", "\ud800"]), ValueError, "surrogate"),
    ],
)
def test_refusals(tmp_path, call, error, message):
    save_encoder(tmp_path)
    with pytest.raises(error, match=message):
        call(Encoder.from_pretrained(tmp_path))


def test_settings_that_are_saved_with_a_model_hold(tmp_path):
    save_encoder(tmp_path, "ForSequenceClassification", num_labels=1)
    plain = Encoder.from_pretrained(tmp_path)
    settings = {"truncate_dim": 8, "prompts": {"q": "so "}, "default_prompt_name": "q"}
    write_json(tmp_path / "config_sentence_transformers.json", settings)
    edit_json(tmp_path / "tokenizer_config.json", truncation_side="left", model_max_length=8)
    encoder = Encoder.from_pretrained(tmp_path)
    assert encoder.rerank("a", ["book"]) == plain.rerank("so a", ["book"])
    with pytest.warns(UserWarning, match="over 8 tokens"):
        vector = encoder.embed("great " * 9 + "a a a a a film")
    np.testing.assert_array_equal(vector, plain.embed("a a a a a film")[:8])
