"""Each family's folders against sentence-transformers, and those that need a language model."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder
from sentence_transformers.sentence_transformer import modules as st

from bitlean.encoder import Encoder, vectors
from tests.encoder.test_sentence_folders import (
    BERT,
    MODEL,
    PROMPTS,
    QUERY,
    assert_same_scores,
    assert_same_vectors,
    loaded_and_reloaded,
)
from tests.encoder.text_models import TEXTS, edit_json, quietly, save_model

CHAT = (
    "{% for m in messages %}{% if m.role in ROLES %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "<|im_end|>\n{% endif %}{% endfor %}{% if add_generation_prompt %}<|im_start|>{% endif %}"
)
FOR_CHATS = CHAT.replace("ROLES", "['system', 'user']")
FOR_PAIRS = CHAT.replace("ROLES", "['system', 'query', 'document']")


@pytest.mark.parametrize(
    ("model_type", "tokenizer", "head"),
    [
        ("distilbert", "DistilBert", ""),
        ("mpnet", "MPNet", ""),
        ("modernbert", "Generic", "ForMaskedLM"),
        ("deberta-v2", "DebertaV2", ""),
        ("nomic_bert", "Bert", ""),
        ("llama", "Llama", "ForCausalLM"),
        ("qwen2", "Qwen2", "ForCausalLM"),
    ],
)
def test_a_plain_folder(tmp_path, model_type, tokenizer, head):
    save_model(folder := tmp_path / "model", head, model_type, tokenizer)
    edit_json(folder / "tokenizer_config.json", model_max_length=40)
    if model_type == "llama":  # sentence-transformers pads
        edit_json(folder / "tokenizer_config.json", pad_token="</s>")
    if model_type == "qwen2":
        (folder / "chat_template.jinja").write_text(FOR_CHATS)
    assert_same_vectors(folder, *loaded_and_reloaded(folder))


def test_qwen3_embedding(tmp_path):
    save_model(folder := tmp_path / "model", "ForCausalLM", "qwen3", "Qwen2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_eos_token = True  # the token that is appended is not the later eos_token
    tokenizer.eos_token, tokenizer.chat_template = "<|im_end|>", FOR_CHATS
    tokenizer.save_pretrained(folder)
    (folder / "modules.json").write_text(
        '[{"name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}, '
        '{"name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}, '
        '{"name": "2", "path": "2_Normalize", "type": "sentence_transformers.models.Normalize"}]'
    )
    pooling = {"pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}
    edit_json(folder / "1_Pooling/config.json", word_embedding_dimension=32, **pooling)
    edit_json(folder / MODEL, **PROMPTS)
    edit_json(folder / BERT, max_seq_length=40)
    encoder, again = loaded_and_reloaded(folder)
    assert_same_vectors(folder, encoder, again)
    with pytest.raises(ValueError, match="rerank needs"):
        encoder.rerank("a", ["a"])


def test_embedding_gemma(tmp_path):
    settings = {"use_bidirectional_attention": True, "sliding_window": 16}
    save_model(tmp_path / "plain", "", "gemma3_text", "Gemma", **settings)
    modules = [st.Transformer(str(tmp_path / "plain")), st.Pooling(32)]
    modules += [st.Dense(*sizes, False, torch.nn.Identity()) for sizes in ((32, 48), (48, 32))]
    model = SentenceTransformer(modules=[*modules, st.Normalize()], **PROMPTS)
    model.save(str(folder := tmp_path / "model"), create_model_card=False)
    assert_same_vectors(folder, *loaded_and_reloaded(folder))


@pytest.mark.parametrize("layout", ["plain", "modules", "one token"])
def test_a_language_model_reranks_by_its_template(tmp_path, layout):
    save_model(folder := tmp_path / "model", "ForCausalLM", "qwen3", "Qwen2")
    edit_json(folder / "tokenizer_config.json", model_max_length=64)
    (folder / "chat_template.jinja").write_text(FOR_PAIRS)
    if layout != "plain":
        model = CrossEncoder(str(folder), activation_fn=torch.nn.Identity(), **PROMPTS)
        model.save(str(folder := tmp_path / "modular"), create_model_card=False)
        variables = {"chat_template": {"add_generation_prompt": True}}
        edit_json(folder / BERT, processing_kwargs=variables)
    if layout == "one token":
        edit_json(folder / "1_LogitScore/config.json", false_token_id=None)
    assert_same_scores(folder)
    assert_same_scores(folder, prompt="so great")
    if layout == "modules":
        (folder / "chat_template.jinja").write_text(FOR_CHATS)
        with pytest.raises(ValueError, match="drops the roles"):
            Encoder.from_pretrained(folder).rerank("a", ["a"])


@pytest.mark.parametrize("instruction", [None, "Find a film"])
def test_qwen3_reranker_takes_its_model_cards_prompt(tmp_path, instruction):
    model = save_model(tmp_path, "ForCausalLM", "qwen3", "Qwen2", max_position_embeddings=360)
    (tmp_path / "chat_template.jinja").write_text(FOR_CHATS)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    prefix = tokenizer.encode(
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        "<|im_start|>user\n"
    )
    suffix = tokenizer.encode("<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
    task = (
        instruction or "Given a web search query, retrieve relevant passages that answer the query"
    )
    expected, documents = {}, [*TEXTS, "so great " * 200]
    for index, document in enumerate(documents):
        ids = tokenizer.encode(f"<Instruct>: {task}\n<Query>: {QUERY}\n<Document>: {document}")
        ids = prefix + ids[: 360 - len(prefix + suffix)] + suffix
        logits = model(torch.tensor([ids])).logits[0, -1]
        expected[index] = float(
            logits[tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1]
        )
    encoder = Encoder.from_pretrained(tmp_path, None)
    ranked = quietly(encoder.rerank, QUERY, documents, prompt=instruction)
    assert {row["index"]: row["score"] for row in ranked} == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("layout", ["plain", "MLMTransformer", "sum", "max_active_dims"])
def test_splade(tmp_path, monkeypatch, layout):
    monkeypatch.setattr(vectors, "_LOGIT_ROWS", 40)
    save_model(folder := tmp_path / "plain", "ForMaskedLM")
    if layout != "plain":
        model = SparseEncoder(str(folder), **PROMPTS)
        model.save(str(folder := tmp_path / "model"), create_model_card=False)
    if layout == "MLMTransformer":
        (folder / BERT).write_text('{"max_seq_length": 20}')
        (folder / "modules.json").write_text(
            '[{"name": "0", "path": "", "type": "PREFIX.MLMTransformer"}, '
            '{"name": "1", "path": "1_SpladePooling", "type": "PREFIX.SpladePooling"}]'.replace(
                "PREFIX", "sentence_transformers.sparse_encoder.models"
            )
        )
    elif layout == "sum":
        settings = {"pooling_strategy": "sum", "activation_function": "log1p_relu"}
        edit_json(folder / "1_SpladePooling/config.json", **settings)
    elif layout == "max_active_dims":
        edit_json(folder / MODEL, max_active_dims=7)
    expected = SparseEncoder(str(folder), device="cpu").encode(TEXTS).to_dense().numpy()
    for encoder in loaded_and_reloaded(folder):
        found, dense = quietly(encoder.embed_sparse, TEXTS), np.zeros_like(expected)
        for row, vector in zip(dense, found, strict=True):
            assert vector["indices"] == sorted(vector["indices"]) and min(vector["values"]) > 0
            row[vector["indices"]] = vector["values"]
        np.testing.assert_allclose(dense, expected, atol=1e-4)
    assert encoder.embed_sparse(TEXTS[3])["values"] == pytest.approx(found[3]["values"], abs=1e-5)
    assert encoder.embed_sparse([]) == []
    if layout != "plain":
        with pytest.raises(NotImplementedError, match="use embed_sparse"):
            encoder.embed("a")
