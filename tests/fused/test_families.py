"""Each family of language model, fused, beside autograd."""

import copy

import pytest
import torch

from bitlean.training.pretrained import load_pretrained
from tests.decoder.language_models import save_language_model
from tests.families import LANGUAGE_MODELS
from tests.fused.steps import (
    assert_near,
    batch,
    fused_copy,
    needs_kernels,
    no_fallback,
    overall_error,
    set_dropout,
    step,
    trainable,
    with_lora,
)
from tests.helpers import INSTRUCTION_SETS, assert_same, use_kernels, use_threads

pytestmark = [needs_kernels, no_fallback]


def labelled(*lengths):
    inputs = batch(*lengths)
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    labels[:, :5] = -100
    return inputs | {"labels": labels}


def language_model(family, **settings):
    return trainable(family, "ForCausalLM", vocab_size=320, **settings)


def with_noise(model, share):
    model = copy.deepcopy(model)
    for param in model.parameters():
        if param.ndim > 1:
            param.data *= 1 + share * torch.randn_like(param)
    return model


@pytest.mark.parametrize("family", LANGUAGE_MODELS)
def test_gradients_are_autograds(family):
    model, inputs = language_model(family), labelled(1, 170, 33)
    expected, exact = step(model, inputs), fused_copy(model)
    for name in INSTRUCTION_SETS:
        with use_kernels(name):
            assert_near(step(exact, inputs), expected, 2e-4)
    # int8 is like noise of 1%, which some of these models magnify forty times.
    of_noise = max(overall_error(step(with_noise(model, 0.01), inputs), expected) for _ in range(3))
    assert 1e-3 < overall_error(step(fused_copy(model, "int8"), inputs), expected) < 1.5 * of_noise


@pytest.mark.sampled(3)
@pytest.mark.parametrize("family", LANGUAGE_MODELS)
def test_an_adapter_on_4_bits(family, tmp_path):
    save_language_model(tmp_path, family)
    base = load_pretrained(str(tmp_path), "ForCausalLM", quant="nf4").model
    names = [name for name, module in base.model.named_modules() if hasattr(module, "in_features")]
    model = with_lora(base, target_modules=[f"model.{name}" for name in names]).train()
    inputs = labelled(70, 33)
    expected = step(model, inputs)
    assert len(expected) == 1 + 2 * len(names)
    assert_near(step(fused_copy(model), inputs), expected, 2e-4)
    assert overall_error(step(fused_copy(model, "int8"), inputs), expected) < 0.35


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text"])
def test_checkpointing_and_threads_change_nothing(family):
    model, inputs = set_dropout(language_model(family), 0.1), labelled(70, 33)
    with use_threads(1):
        expected = step(fused := fused_copy(model), inputs)
    fused.gradient_checkpointing_enable({"use_reentrant": False})
    with use_threads(1):
        assert_same(step(fused, inputs), expected)
    with use_threads(3):
        assert_near(step(fused, inputs), expected, 3e-5)  # torch then sums in another order


def test_a_state_that_fades_fast_or_never():
    """Random weights decay by about half. Real heads range from 1 to e^-50 a token."""
    model, inputs = language_model("qwen3_5_text"), labelled(300)
    for layer in model.model.layers[::2]:
        layer.linear_attn.A_log.data = torch.tensor([-9.0, -3.0, 1.5, 4.0])
    assert_near(step(fused_copy(model), inputs), step(model, inputs), 0.01)
