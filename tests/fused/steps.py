"""A forward and backward pass whose results can be compared between two models."""

import copy

import peft
import pytest
import torch

import bitlean
from tests.families import padded, random_model
from tests.helpers import INSTRUCTION_SETS, relative_error

needs_kernels = pytest.mark.skipif(not INSTRUCTION_SETS, reason="needs the native kernels")
no_fallback = pytest.mark.filterwarnings("error:bitlean.fuse")


def set_dropout(model, probability):
    for module in model.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = probability
        if isinstance(getattr(module, "attention_dropout", None), float):
            module.attention_dropout = probability
    return model


def trainable(family, head="", **settings):
    return set_dropout(random_model(family, head, **settings), 0.0).train()


def with_lora(model, **options):
    options = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options))


def fused_copy(model, precision="fp32"):
    return bitlean.fuse(copy.deepcopy(model), precision)


def batch(*lengths):
    ids, mask = padded(*lengths)
    return {"input_ids": ids, "attention_mask": mask}


def step(model, inputs, seed=0):
    """Return the result, and each gradient by its name."""
    model.zero_grad()
    torch.manual_seed(seed)
    output = model(**inputs)
    if "labels" in inputs:
        result = loss = output.loss
    else:
        result = output[0] * inputs.get("attention_mask", torch.ones(1, 1))[..., None]
        loss = (
            result * torch.randn(result.shape, generator=torch.Generator().manual_seed(1))
        ).sum()
    loss.backward()
    grads = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    return {"result": result.detach().clone()} | grads


def assert_near(found, expected, limit):
    """Each tensor, relative to its own size, or to a twentieth of the usual if that is more."""
    assert found.keys() == expected.keys()
    sizes = [value.float().norm() for value in expected.values() if value.any()]
    floor = 0.05 * torch.stack(sizes).median() if sizes else 1e-30
    errors = {
        n: float((found[n] - v).float().norm() / v.float().norm().clamp(min=floor))
        for n, v in expected.items()
    }
    assert all(error <= limit for error in errors.values()), {
        n: e for n, e in errors.items() if not e <= limit
    }


def overall_error(found, expected):
    return relative_error(
        *(torch.cat([some[n].flatten().float() for n in expected]) for some in (found, expected))
    )
