"""A layer's shortcut gives the general path's bits, and leaves it all that it cannot do."""

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import bitlean
from bitlean.native.library import select_kernels

pytestmark = pytest.mark.skipif(not select_kernels().library, reason="needs the native kernels")


def quantized(scheme="int8", dtype=torch.float32, bias=True):
    return bitlean.quantize(nn.Linear(96, 40, bias, dtype=dtype), scheme)


def general(layer, input):
    return nn.functional.linear(input, layer.weight, layer.bias)


@pytest.mark.parametrize("scheme", ["int8", "int8-weight", "nf4", "fp8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(96,), (1, 1, 96), (3, 5, 96)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_gives_the_same_bits(scheme, dtype, shape, mode):
    layer, input = quantized(scheme, dtype, len(shape) > 1), torch.randn(shape, dtype=dtype)
    with mode():
        output, expected = layer.weight.shortcut(input, layer.bias), general(layer, input)
    assert torch.equal(output, expected) and output.stride() == expected.stride()
    assert output.is_inference() == expected.is_inference()


@pytest.mark.parametrize(
    "input",
    [
        torch.ones(()),
        torch.ones(0, 96),
        torch.ones(2, 48),
        torch.ones(48, 96),
        torch.ones(96, 2).T,
        torch.ones(96)._neg_view(),
        torch.ones(96, dtype=torch.float64),
        torch.ones(96, device="meta"),
        torch.ones(96, requires_grad=True),
        torch.ones(2, 96).to_sparse(),
        [1.0] * 96,
    ],
)
def test_it_declines_other_inputs(input):
    assert quantized().weight.shortcut(input, None) is None


@pytest.mark.parametrize(
    "bias",
    [torch.ones(39), torch.ones(80)[::2], torch.ones(40).half(), nn.Parameter(torch.ones(40))],
)
def test_it_declines_other_biases(bias):
    assert quantized().weight.shortcut(torch.ones(96), bias) is None


def test_it_declines_where_the_setting_matters(monkeypatch):
    shortcut, input = quantized().weight.shortcut, torch.ones(96)
    assert shortcut(input, None) is not None
    for context in (torch.autocast("cpu"), FlopCounterMode(display=False)):
        with context:
            assert shortcut(input, None) is None
    assert bitlean.nn.Linear8bitLt(96, 40, False, False, 6.0).weight.shortcut(input, None) is None
    monkeypatch.setenv("BITLEAN_BACKEND", "reference")
    assert shortcut(input, None) is None


@torch.no_grad()
def test_it_follows_memory_that_moves_and_weights_that_are_loaded():
    layer, other, input = quantized("nf4"), quantized("nf4"), torch.randn(96)
    before = layer(input)
    assert not layer.weight.is_shared() and layer.share_memory().weight.is_shared()
    assert torch.equal(layer(input), before)
    layer.load_state_dict(other.state_dict())
    assert torch.equal(layer(input), general(other, input))
