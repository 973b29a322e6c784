"""Whole models on a GPU: what the interpreter is too slow for, or cannot do."""

import copy

import peft
import pytest
import torch
import transformers

import bitlean
from bitlean.backends import gpu
from bitlean.lora import use_int8_matmuls
from tests.backends.triton.devices import DEVICE, assert_same_values, needs_gpu
from tests.helpers import SCHEMES, layer, quantized, relative_error

pytestmark = needs_gpu


def llama():
    config = transformers.LlamaConfig(
        vocab_size=512,
        hidden_size=256,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    return transformers.LlamaForCausalLM(config).eval()


@pytest.fixture(autouse=True)
def _no_kernel_fails():
    yield
    assert not gpu._failures


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_gpu_quantizes_as_a_cpu_does(scheme):
    weight = torch.randn(300, 1024)
    ours, theirs = (
        quantized(floats, scheme).dequantize() for floats in (weight.to(DEVICE), weight)
    )
    assert relative_error(ours.cpu(), theirs) < 0.05 * relative_error(theirs, weight)


@pytest.mark.parametrize("scheme", ["nf4", "int4", "int8", "fp8"])
@pytest.mark.parametrize("rows", [1, 20, 300])
@torch.no_grad()
def test_repeated_calls_other_streams_and_graphs_agree(scheme, rows):
    model = layer(scheme, 512, 96).to(DEVICE, torch.bfloat16)
    first, second = torch.randn(2, rows, 512, device=DEVICE, dtype=torch.bfloat16)
    expected = torch.nn.functional.linear(second, model.weight, model.bias)
    model(first)
    assert_same_values(model(second), expected)
    unaligned = second.new_empty(second.numel() + 1)[1:].view_as(second).copy_(second)
    assert relative_error(model(unaligned), expected) < 1e-3
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = model(first)
    first.copy_(second)
    graph.replay()
    assert_same_values(output, expected)


@pytest.mark.parametrize("scheme", ["nf4", "int8"])
def test_a_loaded_model_generates_as_on_a_cpu_compiled_or_not(scheme, tmp_path):
    bitlean.quantize(model := llama(), scheme).save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, device_map=DEVICE)
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    prompt = torch.randint(3, 512, (1, 9), device=DEVICE)
    for cache in ("dynamic", "static"):  # for the second, transformers compiles and captures
        found = loaded.generate(prompt, cache_implementation=cache, **options)
        expected = model(found.sequences.cpu()).logits[0, 8:-1]
        assert relative_error(torch.cat(found.logits).cpu(), expected) < 0.03


@pytest.mark.parametrize("in_int8", [False, True])
def test_qlora_has_a_cpus_gradients(in_int8):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model, ids = (
        peft.get_peft_model(bitlean.quantize(llama(), "nf4"), config),
        torch.randint(512, (4, 80)),
    )
    gradients = []
    for own in (copy.deepcopy(model).to(DEVICE), model):
        use_int8_matmuls(own, in_int8 and own is not model)
        own(input_ids=ids.to(own.device), labels=ids.to(own.device)).loss.backward()
        gradients.append(
            torch.cat([p.grad.flatten().cpu() for p in own.parameters() if p.requires_grad])
        )
    assert relative_error(*gradients) < (0.08 if in_int8 else 1e-3)
