import copy

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import bitlean
from bitlean.nn import Linear8bitLt
from tests.helpers import assert_same, relative_error
from tests.tiny_models import tiny_config


def pair(inputs=200, outputs=192, **options):
    exact = nn.Linear(inputs, outputs, **options)
    return bitlean.quantize(copy.deepcopy(exact), trainable=True), exact


def results(layer, input, call=None):
    input = input.detach().requires_grad_()
    output = (layer if call is None else call)(input)
    grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(output.dtype)
    return output, *torch.autograd.grad(output, [input, *layer.parameters()], grad)


@pytest.mark.parametrize("shape", [(200,), (3, 20, 200), (2, 1, 3, 200)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_all_three_products_are_rounded_and_near(matrix_kernels, shape, dtype):
    (layer, exact), input = pair(dtype=dtype), torch.randn(shape).to(dtype)
    *products, bias = map(relative_error, results(layer, input), results(exact, input))
    assert all(0.003 < error < 0.03 for error in products), products
    assert bias < 1e-6


def test_the_output_is_that_of_the_frozen_layer():
    (layer, exact), input = pair(300), torch.randn(9, 300)
    assert_same(layer(input), bitlean.quantize(exact)(input))


def test_the_input_is_kept_as_int8_and_only_for_the_weights_gradient():
    def kept_bytes(layer):
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            layer(torch.randn(100, 256, requires_grad=True))
        return sum(t.untyped_storage().nbytes() for t in kept if t is not layer.weight)

    layer, _ = pair(256)
    assert 100 * 256 < kept_bytes(layer) < 1.02 * 100 * 256
    assert kept_bytes(layer.requires_grad_(False)) < 8


def test_a_small_layer_stays_in_float_and_the_summary_says_so():
    (layer, exact), input = pair(200, 64), torch.randn(60, 200)
    assert_same(results(layer, input), results(exact, input))
    (line,) = bitlean.summary(layer).layers
    assert (line.scheme, line.note) == (None, "too small to gain from int8")


def test_an_empty_batch_and_a_transposed_one():
    layer, exact = pair()
    assert_same(results(layer, torch.empty(0, 200)), results(exact, torch.empty(0, 200)))
    input = torch.randn(200, 7).T
    assert_same(results(layer, input), results(layer, input.contiguous()))


def test_autocast_keeps_the_weights_gradient_in_float32():
    (layer, exact), input = pair(), torch.randn(50, 200)
    with torch.autocast("cpu", torch.bfloat16):
        actual, expected = results(layer, input), results(exact, input)
    assert [t.dtype for t in actual] == [t.dtype for t in expected]
    assert max(map(relative_error, actual, expected)) < 0.03


def test_checkpointing_and_compiling_change_no_bit():
    (layer, _), input = pair(), torch.randn(2, 9, 200)
    expected = results(layer, input)
    assert_same(
        results(layer, input, lambda x: checkpoint(layer, x, use_reentrant=False)), expected
    )
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same(results(layer, input, compiled), expected)


def test_second_derivatives_reach_the_input_and_the_weight():
    def penalty_gradients(layer):
        first = torch.autograd.grad(
            layer(input).tanh().sum(), [input, layer.weight], create_graph=True
        )
        return torch.autograd.grad(sum(g.square().sum() for g in first), [input, layer.weight])

    input = torch.randn(20, 200, requires_grad=True)
    assert max(map(relative_error, *map(penalty_gradients, pair()))) < 0.05


def test_a_weight_changed_before_backward_is_noticed():
    output = (layer := Linear8bitLt(192, 192))(torch.randn(3, 192, requires_grad=True))
    nn.init.zeros_(layer.weight)
    with pytest.raises(RuntimeError, match="inplace"):
        output.sum().backward()


@pytest.mark.sampled(2)
@pytest.mark.parametrize("model_type", ["bert", "llama"])
def test_a_real_architecture_converges_as_in_float(model_type):
    config = tiny_config(model_type)
    config.update(
        {"hidden_size": 192, "intermediate_size": 192, "head_dim": 96, "is_decoder": True}
    )
    exact = transformers.AutoModelForCausalLM.from_config(config).eval()
    curves = []
    for model in (bitlean.quantize(copy.deepcopy(exact), trainable=True), exact):
        optimizer = bitlean.optim.AdamW8bit(model.parameters(), 1e-3)
        ids = torch.randint(4, 12, (8, 16), generator=torch.Generator().manual_seed(0))
        curves.append([])
        for _ in range(40):
            optimizer.zero_grad()
            (loss := model(ids, labels=ids).loss).backward()
            optimizer.step()
            curves[-1].append(loss.item())
    rounded, unrounded = curves
    assert rounded[-1] < 0.15
    assert rounded != unrounded
    # A single step's loss has bumps that move with the last bits of a sum.
    assert sum(rounded) == pytest.approx(sum(unrounded), rel=0.02)
