import copy
import warnings

import pytest
import torch
import transformers

import bitlean
from tests.fused.steps import batch, fused_copy, needs_kernels, step, trainable, with_lora
from tests.helpers import assert_same, use_kernels
from tests.tiny_models import tiny_config

pytestmark = needs_kernels


def add_hook(model):
    model.layers[1].mlp.down_proj.register_forward_hook(lambda _, __, output: output * 2)


def hook_a_layer(model):
    model.layers[0].register_forward_pre_hook(lambda _, inputs: (inputs[0] * 2,))


def parametrize(model):
    torch.nn.utils.parametrizations.weight_norm(model.layers[0].self_attn.o_proj)


def narrow(model):
    mlp = model.layers[0].mlp
    mlp.gate_proj, mlp.up_proj, mlp.down_proj = (
        torch.nn.Linear(*sizes) for sizes in ((64, 8), (64, 8), (8, 64))
    )


def shorten(model):
    del model.layers[1]


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (add_hook, {}, "a Linear has a hook"),
        (hook_a_layer, {}, "a LlamaDecoderLayer has a hook"),
        (parametrize, {}, "no plain weight"),
        (narrow, {}, "where the config calls for"),
        (shorten, {}, "its layers have changed"),
        (lambda model: with_lora(model, use_dora=True), {}, "Dora"),
        (lambda model: with_lora(model, lora_bias=True), {}, "lora_bias"),
        (lambda model: model.double(), {}, "float64"),
        (None, {"output_attentions": True}, "output_attentions"),
        (None, {"output_hidden_states": True}, "output_hidden_states"),
        (None, {"use_cache": True}, "key-value cache"),
        (None, {"position_ids": torch.arange(700, 709)[None]}, "max_position_embeddings"),
    ],
)
def test_the_host_takes_over_and_one_warning_says_why(change, options, reason):
    model, inputs = trainable("llama", attn_implementation="eager"), batch(9, 4) | options
    fused = fused_copy(model, "int8")
    for host in (model, fused) * bool(change):
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore"):
            change(host)
    with warnings.catch_warnings(record=True, action="always") as caught:
        results = [step(fused, inputs) for _ in range(2)]
    (message,) = [str(w.message) for w in caught if "bitlean.fuse" in str(w.message)]
    assert reason in message
    assert_same(results[0], step(model, inputs))


def test_labels_after_padding_get_the_hosts_loss():
    model, inputs = trainable("llama", "ForCausalLM"), batch(9, 4)
    inputs["labels"] = inputs["input_ids"]
    with pytest.warns(UserWarning, match="a label follows padding"):
        assert_same(step(fused_copy(model), inputs), step(model, inputs))


def test_generate_still_works():
    model, ids = trainable("qwen3", "ForCausalLM").eval(), batch(6)["input_ids"]
    with pytest.warns(UserWarning, match="generate"):
        found = fused_copy(model, "int8").generate(ids, max_new_tokens=5)
    assert torch.equal(found, model.generate(ids, max_new_tokens=5))


@pytest.mark.parametrize(
    ("family", "kernels", "reason"),
    [("gpt_neox", "", "gpt_neox"), ("bert", "reference", "BITLEAN_BACKEND")],
)
def test_without_a_native_block_layers_multiply_in_int8(family, kernels, reason):
    model = transformers.AutoModel.from_config(tiny_config(family))
    with use_kernels(kernels), pytest.warns(UserWarning, match=f"layers in int8.*{reason}"):
        bitlean.fuse(model)
    assert any(isinstance(module, bitlean.nn.Linear8bitLt) for module in model.modules())
    bitlean.fuse(model, enabled=False)
    assert not any(isinstance(module, bitlean.nn.Linear8bitLt) for module in model.modules())


def test_fusing_is_undone_and_leaves_the_state_alone():
    model, inputs = trainable("llama", "ForCausalLM"), batch(9)
    inputs["labels"] = inputs["input_ids"]
    expected, state, parameters = (
        step(model, inputs),
        copy.deepcopy(model.state_dict()),
        [*model.parameters()],
    )
    assert bitlean.fuse(bitlean.fuse(model), "fp32") is model
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert_same(model.state_dict(), state)
    model.forward = torch.autocast("cpu", enabled=False)(model.forward)  # as accelerate wraps it
    assert_same(step(bitlean.fuse(model, enabled=False), inputs), expected)


def test_bad_arguments():
    with pytest.raises(TypeError, match="transformers model"):
        bitlean.fuse(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match="'int8' or 'fp32'"):
        bitlean.fuse(trainable("bert"), "bf16")
