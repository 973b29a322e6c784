"""What transformers, PEFT and torch do for a model of bitsandbytes, they do for ours."""

import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
from torch.optim import swa_utils
from transformers import AutoModelForCausalLM

import bitlean
from bitlean.integrations.transformers import BitleanConfig
from tests.helpers import assert_same
from tests.tiny_models import tiny_config

IDS = torch.tensor([[4, 5, 6, 7, 8, 9]])


def llama():
    return AutoModelForCausalLM.from_config(tiny_config("llama"))


@pytest.fixture(params=["quantize", "from_pretrained"])
def model(request, tmp_path):
    if request.param == "quantize":
        return bitlean.quantize(llama(), "nf4")
    llama().save_pretrained(tmp_path)
    return AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=BitleanConfig("nf4"))


def with_adapter(model):
    return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))


def test_preparing_for_kbit_training_turns_on_checkpointing(model):
    model = with_adapter(peft.prepare_model_for_kbit_training(model)).train()
    calls = []
    model.base_model.model.model.layers[0].self_attn.register_forward_pre_hook(
        lambda *_: calls.append(1)
    )
    model(IDS, labels=IDS).loss.backward()
    assert len(calls) == 2
    assert all(param.grad.any() for param in model.parameters() if param.requires_grad)


def test_the_footprint_is_that_of_the_stored_bytes(model):
    stored = sum(t.nbytes for k, t in model.state_dict().items() if k[-6:] not in "_layout _error")
    assert model.get_memory_footprint(return_buffers=False) == stored
    assert stored < model.get_memory_footprint() < llama().get_memory_footprint() / 4
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert with_adapter(other).get_memory_footprint() == model.get_memory_footprint() + 8192
    assert bitlean.dequantize(model).get_memory_footprint() == llama().get_memory_footprint()


def test_a_model_is_freed_without_the_collector():
    model = bitlean.quantize(llama(), "nf4")
    gc.collect()
    reference = weakref.ref(model)
    del model
    assert reference() is None


@pytest.mark.parametrize(
    "options",
    [
        {"multi_avg_fn": swa_utils.get_ema_multi_avg_fn(0.7)},
        {"avg_fn": swa_utils.get_ema_avg_fn(0.7)},
        {"multi_avg_fn": swa_utils.get_swa_multi_avg_fn()},
        {},
    ],
)
def test_an_average_takes_the_adapters_and_keeps_the_rest(options):
    model = with_adapter(bitlean.quantize(llama(), "nf4"))
    average, before = swa_utils.AveragedModel(model, **options), copy.deepcopy(model.state_dict())
    average.update_parameters(model)
    for param in model.parameters():
        if param.requires_grad:
            param.data += 1
    average.update_parameters(model)
    share = 0.3 if any("ema" in f.__name__ for f in options.values()) else 0.5
    for key, value in average.module.state_dict().items():
        if "lora_" in key or "proj" not in key:
            torch.testing.assert_close(value, before[key] + share * ("lora_" in key))
        else:
            assert_same(value, before[key])


def test_different_quantized_weights_are_not_averaged():
    ours, other = (list(bitlean.quantize(llama(), "nf4").parameters()) for _ in range(2))
    before = ours[0].clone()
    with torch.no_grad():
        with pytest.raises(RuntimeError, match="frozen"):
            torch._foreach_lerp_(ours, other, 0.5)
        assert_same(ours[0], before)
        torch._foreach_copy_(ours, other)
    assert all(map(torch.equal, ours, other))


@pytest.mark.parametrize("options", [{}, {"heads": True}, {"embeddings": True}], ids=str)
def test_resizing_works_or_names_the_way(options):
    model = bitlean.quantize(llama(), "nf4", **options)
    expected = model(IDS).logits
    if "embeddings" in options:
        with pytest.raises(RuntimeError, match=r"resize_token_embeddings .* bitlean\.dequantize"):
            model.resize_token_embeddings(20)
        bitlean.dequantize(model)
    model.resize_token_embeddings(20)
    torch.testing.assert_close(model(IDS).logits[..., :12], expected)
    assert model(IDS + 10).logits.shape[-1] == 20
