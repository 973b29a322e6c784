"""`finetune` on each family of language model, from loading to a model that Decoder runs."""

import json

import pytest
import torch
import transformers

import bitlean
from bitlean.decoder import Decoder
from bitlean.nn.experts import FrozenExperts
from bitlean.training.pretrained import load_pretrained
from tests.decoder.language_models import STORABLE, TEXT, save_language_model, to_gguf
from tests.families import LANGUAGE_MODELS
from tests.helpers import relative_error

pytestmark = pytest.mark.filterwarnings("ignore::bitlean.training.ScoreWarning")
ROWS = [{"text": TEXT[start:]} for start in range(8)]
IDS = torch.arange(5, 290, 4)[None]


def tune(base, output, **options):
    bitlean.finetune(
        str(base), ROWS, output, "causal-lm", epochs=3, lr=3e-3, max_length=48, **options
    )
    return Decoder.from_pretrained(output, None)


def loss_of(decoder):
    ids = torch.tensor([decoder.generator.prompts.of_text(TEXT)[:48]])
    return torch.nn.functional.cross_entropy(decoder(ids).logits[0, :-1], ids[0, 1:])


@pytest.mark.sampled(4)
@pytest.mark.parametrize("options", [{}, {"lora": 4}, {"lora": 4, "quant": "nf4"}], ids=str)
@pytest.mark.parametrize("family", LANGUAGE_MODELS)
def test_it_learns_and_all_read_the_result(family, options, tmp_path, caplog):
    save_language_model(base := tmp_path / "base", family)
    tuned = tune(base, output := tmp_path / "tuned", **options)
    assert "own, slower code" not in caplog.text.replace("own, slower code: a key-value", "")
    assert loss_of(tuned) < loss_of(Decoder.from_pretrained(base, None)) - 0.05
    theirs, loading = transformers.AutoModelForCausalLM.from_pretrained(
        output, output_loading_info=True
    )
    assert not any(loading.values())
    assert relative_error(tuned(IDS).logits, theirs(IDS).logits.detach()) < 5e-5
    if options:
        adapted = Decoder.from_pretrained(output / "adapter", None)
        assert relative_error(adapted(IDS).logits, tuned(IDS).logits) < 5e-5


@pytest.mark.sampled(4)
@pytest.mark.parametrize("family", [name for name in LANGUAGE_MODELS if name in STORABLE])
def test_a_gguf_file_is_the_same_model_in_transformers(family, tmp_path):
    save_language_model(tmp_path, family, **STORABLE[family])
    path = to_gguf(tmp_path, "q8_0")
    model = bitlean.dequantize(load_pretrained(str(path), "ForCausalLM").model)
    for experts in (module for module in model.modules() if isinstance(module, FrozenExperts)):
        experts._apply(lambda tensor: tensor.dequantize())
    found = model(IDS).logits.detach()
    assert relative_error(found, Decoder.from_pretrained(path, None)(IDS).logits) < 5e-5


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gemma4_text"])
def test_a_large_table_is_held_in_8_bits(family, tmp_path, monkeypatch):
    monkeypatch.setattr("bitlean.training.from_source._LARGE_TABLE", 320 * 20)
    save_language_model(base := tmp_path / "base", family)
    model = load_pretrained(str(base), "ForCausalLM", quant="nf4").model
    assert model.lm_head.weight.scheme == model.model.embed_tokens.weight.scheme == "int8-weight"
    tuned = tune(base, tmp_path / "tuned", lora=4, quant="nf4")
    assert loss_of(tuned) < loss_of(Decoder.from_pretrained(base, None)) - 0.05


def test_experts_stay_frozen_in_4_bits(tmp_path):
    save_language_model(tmp_path, "granitemoe")
    model = load_pretrained(str(tmp_path), "ForCausalLM", quant="int4").model
    experts = model.model.layers[0].block_sparse_moe.experts
    assert isinstance(experts, FrozenExperts)
    assert {weight.scheme for weight in experts._tensors.values()} == {"int4"}
    assert not any("experts" in name for name, _ in model.named_parameters())


def test_a_bf16_base_with_experts_comes_back_in_bf16(tmp_path):
    model, _ = save_language_model(base := tmp_path / "base", "gpt_oss")
    model.bfloat16().save_pretrained(base)
    tune(base, output := tmp_path / "tuned", lora=4, quant="nf4")
    assert json.loads((output / "config.json").read_text())["dtype"] == "bfloat16"
    tuned = transformers.AutoModelForCausalLM.from_pretrained(output)
    ours, theirs = (m.model.layers[1].mlp.experts.state_dict() for m in (tuned, model))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
