"""The cases of the CPU's matrix kernels. A GPU rounds whole rows, so pieces are compared exactly,
and products within what that rounding allows."""

import copy

import pytest
import torch
from torch.nn.functional import linear

import bitlean
from bitlean.backends.matrix import Matrix
from bitlean.numerics import int8_codes
from bitlean.numerics.rotation import rotate
from bitlean.numerics.schemes import format_for
from bitlean.ops.linear import linear_now
from tests.backends.cases import forward_and_backward, operands, products, unrotated
from tests.backends.triton.devices import DEVICE, assert_same_values
from tests.helpers import DTYPES, SCHEMES, layer, quantized, relative_error, use_kernels

pytestmark = pytest.mark.usefixtures("unchecked")

MANY = 70  # more rows than are multiplied by a weight that is decoded in registers
SIZES = [
    (1, 1, 1),
    (3, 150, 31),
    (2, 21, 96),
    (14, 70, 127),
    (4, 40, 258),
    (50, 33, 576),
    (1, 9, 1088),
    (37, 50, 2112),
    (MANY, 40, 512),
]


def on_device(value):
    if isinstance(value, Matrix):
        return value._replace(parts={name: part.to(DEVICE) for name, part in value.parts.items()})
    return value.to(DEVICE)


def assert_near_exact(weight, rows, dtype=torch.float32):
    outputs, inputs = weight.shape
    others = [
        torch.randn(shape).to(dtype) for shape in ((rows, inputs), (outputs,), (rows, outputs))
    ]
    actual = forward_and_backward(*map(on_device, [weight, *others]))
    exact = forward_and_backward(weight.dequantize().double(), *(t.double() for t in others))
    # A GPU rotates float32 with the 11 bits of tf32.
    precision = max(2 * torch.finfo(dtype).eps, 1e-3 if DEVICE.type == "cuda" else 1e-5)
    rounding = {"int8": 0.015, "fp8": 0.035}.get(weight.scheme, 0) * (rows >= 48)
    assert [t.dtype for t in actual] == [dtype] * 2
    assert relative_error(actual[0].cpu(), exact[0]) < precision + rounding
    assert relative_error(actual[1].cpu(), exact[1]) < precision


@pytest.mark.sampled(3)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_products_and_gradients(scheme):
    for index, (rows, outputs, inputs) in enumerate(SIZES):
        dtype = DTYPES[(index + SCHEMES.index(scheme)) % 3]
        assert_near_exact(quantized(torch.randn(outputs, inputs), scheme), rows, dtype)


@pytest.mark.parametrize("changes", [{"nested": False}, {"block": 32}, {"block": 256}])
def test_other_blocks(changes):
    for rows in (2, MANY):
        assert_near_exact(quantized(torch.randn(21, 96), "nf4", **changes), rows)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_some_rows_of_a_weight_decoded_in_pieces(scheme, monkeypatch):
    monkeypatch.setattr("bitlean.backends.triton.linear._DECODED_AT_ONCE", 288 * 20)
    for rows in (1, 9, MANY):
        assert_near_exact(quantized(torch.randn(90, 288), scheme)[7:40], rows)


@pytest.mark.parametrize("rotation", [1, 32, 128])
def test_rounding_gives_the_references_codes(rotation):
    from bitlean.backends.triton.rounding import rounded

    # Small whole numbers, which rotate without error.
    rows = torch.randint(-500, 500, (256, 70)).float().T * torch.randint(-9, 9, (70, 1)).exp2()
    rows[3] = 0
    expected, scales = int8_codes.quantize(rotate(rows.contiguous(), rotation))
    codes, found = rounded(rows.to(DEVICE), rotation)
    assert (codes.cpu() != expected).float().mean() < 1e-3  # a GPU's division may miss a tie
    assert (codes.cpu() - expected).abs().max() <= 1
    torch.testing.assert_close(found.cpu(), scales.flatten(), rtol=1e-6, atol=0)


def test_rounding_to_fp8_is_torchs():
    from bitlean.backends.triton.rounding import rounded

    row = torch.cat(
        [
            torch.tensor([448.0]),
            torch.randn(1023).clamp(-3, 3) * torch.randint(-12, 7, (1023,)).exp2(),
        ]
    )
    codes, scales = rounded(row[None].to(DEVICE), 1, code=torch.float8_e4m3fn)
    assert_same_values(codes.float(), row[None].to(torch.float8_e4m3fn).float())
    assert float(scales) == pytest.approx(1)


@pytest.mark.parametrize("sums_by_torch", [False, True])
def test_the_integer_product_is_exact(sums_by_torch):
    from bitlean.backends.triton.products import Rounded, multiply

    left, right = (torch.randint(-128, 128, (n, 160), dtype=torch.int8) for n in (1100, 144))
    sides = [
        Rounded(codes.to(DEVICE), torch.ones(len(codes), device=DEVICE)) for codes in (left, right)
    ]
    assert_same_values(
        multiply(*sides, torch.float32, None, None, sums_by_torch), left.float() @ right.float().T
    )


@pytest.mark.parametrize("sums_by_torch", [False, True])
def test_the_fp8_product(sums_by_torch):
    from bitlean.backends.triton.linear import has_fp8
    from bitlean.backends.triton.products import Rounded, multiply

    if not has_fp8(DEVICE):
        pytest.skip("this device does not multiply fp8")
    left, right = (torch.randn(n, 160).mul(50).to(torch.float8_e4m3fn) for n in (40, 48))
    sides = [Rounded(c.to(DEVICE), torch.ones(len(c), device=DEVICE)) for c in (left, right)]
    output = multiply(*sides, torch.float32, None, None, sums_by_torch)
    assert relative_error(output.cpu(), left.float() @ right.float().T) < 2e-3


def test_a_long_sum_is_cut_before_it_overflows(monkeypatch):
    monkeypatch.setattr("bitlean.backends.triton.products.MAX_DEPTH", 128)
    assert_near_exact(quantized(torch.randn(20, 288), "int8"), 50)


@pytest.mark.parametrize(("code", "value"), [(127, 127), (-128, 127), (-127, -127)])
def test_the_greatest_codes_give_the_exact_sum(code, value):
    weight = unrotated(torch.full((20, 768), code)).to(DEVICE)
    output = linear(torch.full((50, 768), float(value), device=DEVICE), weight)
    torch.testing.assert_close(
        output.cpu(), torch.full((50, 20), 768.0 * code * value), rtol=2e-6, atol=0
    )


@pytest.mark.parametrize(
    ("scheme", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp8-e5m2", torch.float8_e5m2)]
)
def test_every_finite_fp8_code_is_decoded(scheme, dtype):
    from bitlean.backends.triton.weights import decode

    values = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    values = values[values.isfinite()][None]
    assert_same_values(decode(on_device(quantized(values, scheme).matrix), torch.float32), values)


@pytest.mark.parametrize("scheme", ["int8", "int8-weight", "nf4", "fp8"])
@pytest.mark.parametrize("rows", [3, 50])
def test_zeros_nan_and_any_size_stay_in_their_rows(scheme, rows):
    weight, input = quantized(torch.randn(16, 128), scheme), torch.randn(rows, 128)
    input[0], input[1, 5], input[2] = 0, torch.nan, input[2] * 1e30
    output = linear(input.to(DEVICE), weight.to(DEVICE)).cpu()
    assert not output[0].any()
    assert output.isnan().any(1).nonzero().tolist() == [[1]]
    assert relative_error(output[2], input[2] @ weight.dequantize().T) < 0.05


@pytest.mark.sampled(4)
@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_products_of_training(scheme):
    dtype = DTYPES[SCHEMES.index(scheme) % 3]
    arguments = operands(70, 258, 97, scheme, dtype)
    arguments[0][0] *= 1e3  # a token that would spoil the weight's gradient, unless balanced
    arguments[2][0] *= 1e-3
    actual = products(*map(on_device, arguments))
    with use_kernels("reference"):
        expected = products(*arguments)
    for ours, theirs in zip(actual, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert relative_error(ours.cpu(), theirs) < 0.025


def test_the_trainable_layer():
    exact, input = torch.nn.Linear(256, 192, device=DEVICE), torch.randn(2, 9, 256, device=DEVICE)
    results = []
    for own in (bitlean.quantize(copy.deepcopy(exact), trainable=True), exact):
        output = own(input.requires_grad_())
        results.append([output, *torch.autograd.grad(output.square().sum(), [input, own.weight])])
    assert all(0.002 < error < 0.03 for error in map(relative_error, *results))


@pytest.mark.parametrize("scheme", ["int8", "int8-weight", "nf4"])
def test_weights_past_two_to_the_31(scheme):
    """Only the last rows are read, so on a CPU the memory before them is never touched."""
    from bitlean.backends.triton import linear as backend

    format, count = format_for(scheme, 2**24, 256), 64
    format = type(format)(
        **vars(format) | {"columns": 384 if scheme == "nf4" else 256, "float_count": 0}
    )
    small = quantized(torch.randn(count * 2, format.columns), scheme, float_count=0)
    parts = format.empty_parts(DEVICE, zeroed=False)
    for name, part in small.matrix.parts.items():
        parts[name][-len(part) :] = part
    tail = Matrix(format, parts, format.rows - count * 2, count * 2)
    assert tail.first_row * format.columns > 2**31
    for rows in (1, MANY):
        input = torch.randn(rows, format.columns, device=DEVICE)
        assert_same_values(
            backend.linear(input, tail, None), backend.linear(input, on_device(small.matrix), None)
        )


def test_inputs_past_two_to_the_31():
    from bitlean.backends.triton.rounding import rounded

    memory = torch.empty(2**31 + 2**27, dtype=torch.float16, device=DEVICE)
    spread = memory.as_strided((33, 32), (2**26, 1)).copy_(torch.randn(33, 32))
    for rows in (spread, spread.T):
        assert_same_values(rounded(rows, 32), rounded(rows.contiguous(), 32))


@pytest.mark.parametrize("rows", [2, 50])
def test_a_threshold_does_not_make_the_host_wait(rows):
    class NoWaiting(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & {
                *func.tags
            }
            return func(*args, **kwargs or {})

    weight, input = quantized(torch.randn(40, 128), "int8", threshold=6.0), torch.randn(rows, 128)
    input[:, 3] = 300
    operands = on_device(input), on_device(weight.matrix)
    with NoWaiting():
        output = linear_now(*operands)
    assert relative_error(output.cpu(), input @ weight.dequantize().T) < 1e-3


def test_an_unknown_kind_of_weight_is_not_decoded(monkeypatch):
    from bitlean.backends.triton import weights

    matrix = on_device(quantized(torch.randn(4, 32), "fp8").matrix)
    monkeypatch.setitem(weights._KINDS, "fp8", "fp6")
    with pytest.raises(Exception, match="no decoder for this kind"):
        weights.decode(matrix, torch.float32)
    monkeypatch.delitem(weights._KINDS, "fp8")
    with pytest.raises(NotImplementedError, match="no decoder for fp8"):
        weights.decode(matrix, torch.float32)


@pytest.mark.parametrize("scheme", ["int8", "nf4"])
@torch.no_grad()
def test_a_layers_short_way_follows_its_inputs(scheme):
    model = layer(scheme, 256, 24).to(DEVICE)
    for shape in [(1, 256), (2, 3, 256), (1, 256), (256,)]:
        input = torch.randn(shape, device=DEVICE)
        for bias in (model.bias, None):
            found = model.weight.shortcut(input, bias)
            assert_same_values(found, linear(input, model.weight, bias))
    assert model.weight.shortcut(torch.randn(MANY, 256, device=DEVICE), None) is None
    with pytest.raises(RuntimeError, match="must be 256"):
        model(torch.randn(2, 128, device=DEVICE))
