"""Quantized layers under the less usual parts of autograd, and under torch.func."""

import copy

import pytest
import torch
from torch import func, nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import bitlean
from tests.helpers import relative_error


@pytest.fixture(params=[("nf4", False), ("int8", False), ("int8", True)], ids=str)
def layer(request):
    scheme, trainable = request.param
    return bitlean.quantize(nn.Linear(192, 192), scheme, trainable=trainable)


def batched_gradients(layer, input, other):
    input = input.clone().requires_grad_()
    grads = torch.stack([other, -other])
    return torch.autograd.grad(layer(input), input, grads, is_grads_batched=True)[0]


@torch.no_grad()
def tangent(layer, input, other):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(input, other))).tangent


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")  # torch's own, as it sets up tangents
@pytest.mark.parametrize(
    "transform",
    [
        batched_gradients,
        tangent,
        lambda layer, input, other: func.jvp(layer, (input,), (other,))[1],
        lambda layer, input, other: func.grad(lambda x: (layer(x) * other).sum())(input),
        lambda layer, input, other: func.vmap(layer)(input),
        lambda layer, input, other: func.hessian(lambda x: layer(x).square().sum())(input[0]),
    ],
)
def test_transforms_give_what_the_float_layer_does(layer, transform):
    exact, inputs = bitlean.dequantize(copy.deepcopy(layer)), torch.randn(2, 3, 192)
    # Only a trainable layer's own backward pass rounds.
    limit = 0.015 if transform is batched_gradients and layer.weight.requires_grad else 1e-5
    assert relative_error(transform(layer, *inputs), transform(exact, *inputs)) < limit


@pytest.mark.parametrize("backend", ["", "reference"])
@pytest.mark.parametrize("is_watched", [False, True])
def test_the_output_may_be_changed_in_place(layer, backend, is_watched, monkeypatch):
    monkeypatch.setenv("BITLEAN_BACKEND", backend)
    input = torch.randn(2, 3, 192, requires_grad=True)
    with FlopCounterMode(display=False) if is_watched else torch.enable_grad():
        outputs = layer(input).relu_(), layer(input).relu()
    assert torch.equal(*(torch.autograd.grad(output.sum(), input)[0] for output in outputs))


def test_a_checkpoint_may_be_recomputed_while_something_watches(layer):
    layer.load_state_dict(copy.deepcopy(layer).state_dict(), assign=True)
    input = torch.randn(3, 192, requires_grad=True)
    output = checkpoint(layer, input, use_reentrant=False)
    with FlopCounterMode(display=False):
        output.sum().backward()
    assert torch.equal(input.grad, torch.autograd.grad(layer(input).sum(), input)[0])


def test_parts_that_a_hook_has_changed_reach_no_kernel():
    layer = bitlean.quantize(nn.Linear(64, 64), "nf4")
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.bfloat16, lambda tensor: tensor):
        output = layer(torch.randn(3, 64, requires_grad=True))
    with pytest.raises(ValueError, match="should be"):
        output.sum().backward()
