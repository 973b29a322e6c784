import copy
import functools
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


def change_an_epsilon(model):
    model.layers[0].input_layernorm.variance_epsilon = 0.1


def replace_an_activation(model):
    model.layers[0].mlp.act_fn = torch.nn.ReLU()


def see_both_ways(model):
    model.config.is_causal = False


def hook_rope(model):
    model.rotary_emb.register_forward_hook(lambda _, __, output: output[::-1])


def shorten(model):
    del model.layers[1]


@pytest.mark.parametrize(
    ("change", "options", "reason"),
    [
        (add_hook, {}, "a Linear has a hook"),
        (hook_a_layer, {}, "a LlamaDecoderLayer has a hook"),
        (parametrize, {}, "no plain weight"),
        (narrow, {}, "where the config calls for"),
        (change_an_epsilon, {}, "variance_epsilon of a LlamaRMSNorm is not its config's"),
        (replace_an_activation, {}, "a ReLU is where the config calls for"),
        (see_both_ways, {}, "its config has changed"),
        (hook_rope, {}, "a LlamaRotaryEmbedding has a hook"),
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


@pytest.mark.parametrize(
    ("family", "head", "labels", "reason"),
    [
        ("bert", "ForQuestionAnswering", None, "softmax of its answers"),
        ("deberta-v2", "ForMaskedLM", torch.full((2, 9), 5), "padding has a label"),
        ("distilbert", "ForSequenceClassification", torch.tensor([0, 1]), "its head pools"),
    ],
)
def test_a_head_that_reads_padding_gets_the_hosts_states(family, head, labels, reason):
    model, inputs = trainable(family, head), {n: v.flip(1) for n, v in batch(9, 4).items()}
    places = dict.fromkeys(["start_positions", "end_positions"], torch.tensor([6, 7]))
    inputs |= places if labels is None else {"labels": labels}
    with pytest.warns(UserWarning, match=reason):
        assert_same(fused_copy(model)(**inputs).loss, model(**inputs).loss)


def test_a_loss_from_outside_that_reads_padding_is_found_out():
    model, inputs = trainable("bert"), batch(9, 4)
    fused = fused_copy(model)
    with pytest.warns(UserWarning, match="the loss reads the states of padding"):
        fused(**inputs)[0].mean().backward()
    assert_same(fused(**inputs)[0], model(**inputs)[0])


def test_patches_and_hooks_on_whole_classes(monkeypatch):
    model, inputs = trainable("llama"), batch(9, 4)
    fused, mlp = fused_copy(model), type(model.layers[0].mlp)
    hook = torch.nn.modules.module.register_module_forward_hook(
        lambda module, _, output: output * 2 if type(module) is mlp else None
    )
    with hook, pytest.warns(UserWarning, match="a hook on all modules"):
        assert_same(step(fused, inputs), step(model, inputs))
    monkeypatch.setattr(mlp, "forward", functools.wraps(mlp.forward)(lambda _, input: input))
    with pytest.warns(UserWarning, match="a LlamaMLP has a forward of its own"):
        assert_same(step(fused, inputs), step(model, inputs))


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
