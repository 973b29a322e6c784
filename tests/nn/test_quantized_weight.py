import pytest
import torch
from torch import nn

from bitlean.nn.quantized_weight import QuantizedWeight
from tests.helpers import SCHEMES, assert_same, layer, quantized, relative_error


@pytest.fixture
def never_decoded(monkeypatch):
    monkeypatch.setattr(QuantizedWeight, "dequantize", lambda _: pytest.fail("decoded whole"))


def test_it_reads_as_its_values():
    weight = quantized(torch.randn(6, 40), "nf4")
    values = weight.dequantize()
    assert type(values) is torch.Tensor
    for read in (torch.norm, torch.abs, lambda w: w[2], lambda w: w[:, 3:5], lambda w: w.T * 2):
        assert_same(read(weight), read(values))
    assert_same(torch.zeros(6, 40).copy_(weight), values)
    assert_same(weight.T.contiguous(), values.T)
    assert repr(weight) == "QuantizedWeight(nf4, (6, 40), torch.float32, cpu)"


@pytest.mark.parametrize(
    "product",
    [
        lambda x, w: x @ w.T,
        lambda x, w: torch.matmul(x[None], w.t()),
        lambda x, w: torch.mm(x, w.transpose(0, 1)),
        lambda x, w: torch.addmm(torch.ones(3, 6), x, w.T),
        lambda x, w: x[:, :6] @ w,
        lambda x, w: nn.functional.linear(x[:, :6], w.T),
        lambda x, w: nn.functional.linear(x, w.chunk(3)[1]),
        lambda x, w: nn.functional.linear(x, w.split([1, 5])[1]),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_other_ways_to_multiply_use_the_kernels(request, product, inference):
    weight, input = quantized(torch.randn(6, 40), "fp8"), torch.randn(3, 40, requires_grad=True)
    expected = product(input, weight.dequantize())
    request.getfixturevalue("never_decoded")
    with torch.inference_mode(inference):
        actual = product(input, weight)
    torch.testing.assert_close(actual, expected)
    if not inference:
        torch.testing.assert_close(
            *(torch.autograd.grad(y.sum(), input) for y in (actual, expected))
        )


def test_second_derivatives():
    weight, input = quantized(torch.randn(5, 12), "nf4"), torch.randn(2, 12, requires_grad=True)
    results = []
    for matrix in (weight, weight.dequantize()):
        (grad,) = torch.autograd.grad((input @ matrix.T).tanh().sum(), input, create_graph=True)
        results.append(torch.autograd.grad(grad.square().sum(), input)[0])
    assert relative_error(*results) < 1e-5


@pytest.mark.parametrize("scheme", SCHEMES)
@pytest.mark.parametrize("width", [5, 96, 256])
def test_embedding_decodes_only_its_rows(request, scheme, width):
    weight, indices = quantized(torch.randn(50, width), scheme), torch.tensor([[3, 49], [0, 3]])
    expected = weight.dequantize()[indices]
    request.getfixturevalue("never_decoded")
    assert_same(nn.functional.embedding(indices, weight), expected)
    assert nn.functional.embedding(indices[:0].int(), weight).shape == (0, 2, width)
    for index in (-1, 50):
        with pytest.raises(IndexError, match="out of"):
            nn.functional.embedding(torch.tensor([index]), weight)
    for index in (1.7, True):
        with pytest.raises(RuntimeError):
            nn.functional.embedding(torch.tensor([index]), weight)


@pytest.mark.parametrize(
    "edit",
    [
        lambda w: w.data.add_(1),
        lambda w: w.mul_(2),
        lambda w: w.__setitem__(0, 1.0),
        lambda w: w[:2].zero_(),
        lambda w: w.data[0].zero_(),
        lambda w: w[:, :4][1].__iadd__(1),
        lambda w: nn.init.normal_(w.view(-1)),
        lambda w: w.requires_grad_(),
        lambda w: setattr(w, "requires_grad", True),
        lambda w: setattr(w, "data", torch.zeros(4, 8)),
        lambda w: torch.add(torch.ones(4, 8), 1, out=w),
    ],
)
def test_edits_that_rounding_would_lose_are_refused(edit):
    weight = layer("nf4", 8, 4).weight
    before = weight.dequantize()
    with pytest.raises(RuntimeError, match=r"frozen.*bitlean\.dequantize"):
        edit(weight)
    assert_same(weight.dequantize(), before)


def test_overwriting_quantizes():
    weight, floats = layer("int8", 64, 64).weight, torch.randn(64, 64)
    weight.data.copy_(floats)
    assert_same(weight.dequantize(), quantized(floats, "int8").dequantize())
    nn.init.normal_(weight, std=3)
    assert 2.8 < weight.std() < 3.2
    nn.init.zeros_(weight)
    assert not weight.any()
    with pytest.raises(ValueError, match="NaN or infinity"):
        weight.copy_(floats / 0)


def test_a_copy_that_is_mostly_rounded_away_warns():
    weight = layer("nf4", 64, 64).weight
    with pytest.warns(UserWarning, match="rounding loses"):
        weight.data.copy_(weight.data * (1 + 0.01 * torch.randn(64)))
