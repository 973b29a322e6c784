"""sentence-transformers is the oracle, over the settings and modules of its folders."""

import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules as st

from bitlean.cli.main import main
from bitlean.encoder import Encoder
from tests.encoder.text_models import PAIRS, TEXTS, edit_json, quietly, save_model

BERT, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"
POOLING, DENSE, NORMALIZE = (f"{n}/config.json" for n in ("1_Pooling", "2_Dense", "5_Normalize"))
PROMPTS = {"prompts": {"query": "so a ", "passage": "the "}, "default_prompt_name": "passage"}
QUERY, DOCUMENTS = "a great book", TEXTS


def text(**settings):
    return {BERT: {"processing_kwargs": {"text": settings}}}


FOLLOWED = {
    "as saved": {},
    "max_seq_length": {BERT: {"max_seq_length": 9}},
    "max_length": text(max_length=9, padding="longest", truncation=True),
    "common": {BERT: {"processing_kwargs": {"common": {"max_length": 9}}, "max_seq_length": 20}},
    "no special tokens": text(add_special_tokens=False),
    "tokenizer_args": {BERT: {"tokenizer_args": {"model_max_length": 9}, "max_seq_length": 20}},
    "processor_kwargs": {
        BERT: {"processor_kwargs": {"truncation_side": "left", "do_lower_case": False}},
        "tokenizer_config.json": {"model_max_length": 12},
    },
    "do_lower_case": {
        BERT: {"do_lower_case": True},
        "tokenizer_config.json": {"do_lower_case": False},
    },
    "lengths by task": {BERT: {"query_length": 8, "document_length": 11}},
    "harmless": {BERT: {"model_args": {"attn_implementation": "eager"}, "unpad_inputs": False}},
    "prompts": {MODEL: PROMPTS | {"truncate_dim": 5, "similarity_fn_name": "manhattan"}},
    "unpooled prompts": {MODEL: PROMPTS, POOLING: {"include_prompt": False}},
    "unpooled, no special tokens": text(add_special_tokens=False)
    | {MODEL: PROMPTS, POOLING: {"include_prompt": False}},
    "a Dense aside": {DENSE: {"module_output_name": "aside"}},
    "a Normalize aside": {NORMALIZE: {"module_output_name": "aside"}},
    "a way round": {DENSE: {"module_output_name": "x"}, NORMALIZE: {"module_input_name": "x"}},
    "tokens, after pooling": {
        NORMALIZE: dict.fromkeys(["module_input_name", "module_output_name"], "token_embeddings")
    },
}
POOLER = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
REFUSED = {
    "truncation": text(truncation="only_first"),
    "config_kwargs.num_hidden_layers": {BERT: {"config_args": {"num_hidden_layers": 0}}},
    "processor_kwargs.tokenizer_file": {BERT: {"tokenizer_args": {"tokenizer_file": "other"}}},
    "tokenizer_name_or_path": {BERT: {"tokenizer_name_or_path": "other"}},
    "query_expansion": {BERT: {"query_expansion": {"length": 32}}},
    "pooler_output": {BERT: {"modality_config": POOLER}},
    "module_output_name": {BERT: {"module_output_name": "other"}},
    "transformer_task": {BERT: {"transformer_task": "retrieval"}},
    "module_input_name": {DENSE: {"module_input_name": "token_embeddings"}},
    "Mish": {DENSE: {"activation_function": "torch.nn.Mish"}},
}


def random_norm():
    norm = st.LayerNorm(32)
    for param in norm.parameters():
        param.data.normal_()
    return norm


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    save_model(plain := tmp_path_factory.mktemp("plain"))
    modules = [st.Transformer(str(plain)), st.Pooling(32), st.Dense(32, 32, True, torch.nn.SiLU())]
    modules += [st.Dropout(), random_norm(), st.Normalize()]
    folder = tmp_path_factory.mktemp("modular")
    SentenceTransformer(modules=modules, device="cpu").save(str(folder), create_model_card=False)
    return folder


def edited(source, folder, changes):
    shutil.copytree(source, folder)
    for name, values in changes.items():
        edit_json(folder / name, **values)
    return folder


def loaded_and_reloaded(folder):
    encoder = Encoder.from_pretrained(folder, None)
    encoder.save_pretrained(folder.with_name("saved"))
    return encoder, Encoder.from_pretrained(folder.with_name("saved"))


def assert_same_vectors(folder, *encoders):
    theirs = SentenceTransformer(str(folder), device="cpu")
    calls = [("embed", "encode", {}), ("embed", "encode", {"prompt_name": "query"})]
    calls += [(name, name, {}) for name in ("encode_query", "encode_document")]
    for our_name, their_name, options in calls:
        expected = getattr(theirs, their_name)(TEXTS, **options)
        for ours in encoders:
            vectors = quietly(getattr(ours, our_name), TEXTS, **options)
            np.testing.assert_allclose(vectors, expected, atol=2e-5)
    assert encoders[0].similarity_fn_name == theirs.similarity_fn_name


@pytest.mark.parametrize("setting", FOLLOWED)
def test_vectors(source, tmp_path, setting):
    folder = edited(source, tmp_path / "model", FOLLOWED[setting])
    assert_same_vectors(folder, *loaded_and_reloaded(folder))


@pytest.mark.parametrize("name", REFUSED)
def test_other_settings_are_refused_by_name(source, tmp_path, name):
    encoder = Encoder.from_pretrained(edited(source, tmp_path / "model", REFUSED[name]))
    with pytest.raises(NotImplementedError, match=name):
        encoder.embed("a")
    with pytest.warns(UserWarning, match=name):
        encoder.save_pretrained(tmp_path / "saved")
    with pytest.raises(NotImplementedError, match=name):
        Encoder.from_pretrained(tmp_path / "saved").embed("a")


def test_a_module_of_the_models_own_is_refused(source, tmp_path):
    path = edited(source, tmp_path / "model", {}) / "modules.json"
    modules = json.loads(path.read_text())
    path.write_text(json.dumps([modules[0] | {"type": "custom.Transformer"}, *modules[1:]]))
    with pytest.raises(NotImplementedError, match=r"custom\.Transformer"):
        Encoder.from_pretrained(path.parent).embed("a")


def test_a_folder_of_the_first_release_opens_with_warnings(tmp_path, request):
    sample = request.path.with_name("encoder_v1")
    expected = Encoder.from_pretrained(sample).embed("so great")
    folder = edited(sample, tmp_path / "a", REFUSED["truncation"])
    for _ in range(2):
        with pytest.warns(UserWarning, match="runs without .*only_first"):
            encoder = Encoder.from_pretrained(folder)
        np.testing.assert_array_equal(encoder.embed("so great"), expected)
        encoder.save_pretrained(folder)
    changes = text(max_length=9) | {"config.json": {"bitlean_encoder": {"max_length": 12}}}
    with pytest.warns(UserWarning, match="saved with max_length=12.* says 9"):
        assert Encoder.from_pretrained(edited(sample, tmp_path / "b", changes)).max_length == 12


def test_a_transformer_in_a_subfolder(source, tmp_path):
    folder = edited(source, tmp_path / "model", {BERT: {"max_seq_length": 9}})
    (inner := folder / "0_Transformer").mkdir()
    for name in (
        "config.json",
        "model.safetensors",
        "tokenizer.json",
        "tokenizer_config.json",
        BERT,
    ):
        (folder / name).rename(inner / name)
    edit_json(folder / "config.json", __version__="0.3.0")
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(
        json.dumps([modules[0] | {"path": inner.name}, *modules[1:]])
    )
    export = ["convert", str(folder), "-o", str(tmp_path / "ranks"), "--layout", "tensorrt-llm"]
    with pytest.warns(UserWarning, match="MLP"):
        assert main([*export, "--dtype", "float32"]) == 0
    exported = Encoder.from_pretrained(tmp_path / "ranks", None)
    assert_same_vectors(folder, *loaded_and_reloaded(folder), exported)
    with pytest.raises(FileExistsError, match="would be lost"):
        exported.save_pretrained(folder)


def assert_same_scores(folder, **options):
    expected = CrossEncoder(str(folder), device="cpu").rank(QUERY, DOCUMENTS, **options)
    for ours in loaded_and_reloaded(folder):
        ranked = quietly(ours.rerank, QUERY, DOCUMENTS, **options)
        assert {row["index"]: row["score"] for row in ranked} == pytest.approx(
            {row["corpus_id"]: row["score"] for row in expected}, abs=2e-5
        )
        assert ranked[0]["index"] == expected[0]["corpus_id"]


@pytest.mark.parametrize(
    "changes",
    [
        {"tokenizer_config.json": {"model_input_names": ["input_ids", "attention_mask"]}},
        {"tokenizer.json": {"post_processor": None}, MODEL: PROMPTS},
        {MODEL: {"activation_fn": "torch.nn.Tanh"}} | text(max_length=12),
        text(return_token_type_ids=False, add_special_tokens=False),
    ],
)
def test_cross_encoders(tmp_path, changes):
    save_model(tmp_path / "plain", "ForSequenceClassification", num_labels=1)
    CrossEncoder(str(tmp_path / "plain")).save(str(tmp_path / "source"), create_model_card=False)
    assert_same_scores(edited(tmp_path / "source", tmp_path / "model", changes))


def test_a_cross_encoder_of_modules(tmp_path):
    save_model(tmp_path / "plain")
    modules = [st.Transformer(str(tmp_path / "plain")), st.Pooling(32, "cls")]
    modules += [st.Dense(32, 32, False, torch.nn.GELU()), random_norm()]
    modules += [st.Dense(32, 1, True, torch.nn.Identity(), module_output_name="scores")]
    theirs = CrossEncoder(modules=modules, device="cpu")
    theirs.save(str(folder := tmp_path / "model"), create_model_card=False)
    assert_same_scores(folder, prompt="so ")
    scores = [
        row["score"] for row in quietly(Encoder.from_pretrained(folder, None).classify, PAIRS)
    ]
    np.testing.assert_allclose(scores, theirs.predict(PAIRS), atol=2e-5)


@pytest.mark.parametrize("format", ["flat", "structured"])
def test_a_chat_template(source, tmp_path, format):
    message = {"method": "forward", "method_output_name": "last_hidden_state", "format": format}
    variables = {"chat_template": {"add_generation_prompt": True}}
    changes = {
        "modality_config": {"text": message, "message": message},
        "processing_kwargs": variables,
    }
    folder = edited(
        source, tmp_path / "model", {BERT: changes | {"max_seq_length": 24}, MODEL: PROMPTS}
    )
    content = "m.content" if format == "flat" else "m.content[0].text"
    (folder / "chat_template.jinja").write_text(
        "{{ task }}{% for m in messages %} {{ m.role }}: {{ " + content + " }}{{ sep_token }}"
        "{% endfor %}{% generation %}{{ 'yes' * add_generation_prompt }}{% endgeneration %}"
    )
    assert_same_vectors(folder, *loaded_and_reloaded(folder))
    (folder / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(ValueError, match=r"chat template fails.*unsafe"):
        Encoder.from_pretrained(folder).embed("a")
