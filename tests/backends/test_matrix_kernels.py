import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import linear

from bitlean.formats.layouts import WEIGHT_RUN_NORM
from bitlean.nn.quantized_weight import QuantizedWeight
from bitlean.numerics import int8_codes
from bitlean.numerics.fp8_weights import FP8_DTYPES, saturate
from bitlean.numerics.grouped_weights import GroupedFormat
from tests.backends.cases import forward_and_backward, unrotated
from tests.helpers import (
    DTYPES,
    INSTRUCTION_SETS,
    SCHEMES,
    assert_same,
    exact_in_groups,
    quantized,
    relative_error,
    use_kernels,
    use_threads,
)
from tests.rounding import NARROW_SETS


def assert_like_reference(weight, rows, dtype=torch.float32):
    outputs, inputs = weight.shape
    input, grad = torch.randn(rows, inputs).to(dtype), torch.randn(rows, outputs).to(dtype)
    bias = torch.randn(outputs).to(dtype)
    if weight.scheme == "int4":
        input = exact_in_groups(rows, inputs).to(dtype)
    with use_kernels("reference"):
        expected = forward_and_backward(weight, input, bias, grad)
    for name in INSTRUCTION_SETS:
        with use_kernels(name):
            actual = forward_and_backward(weight, input, bias, grad)
        # Only the order of the sums differs, and the last rounding with it.
        limits = {"rtol": torch.finfo(dtype).eps, "atol": 1e-5 * max(inputs, outputs) ** 0.5}
        if name == "avx512bf16" and dtype is torch.bfloat16:  # it rounds the factors too
            limits["atol"] = 2**-6 * max(inputs, outputs) ** 0.5
        torch.testing.assert_close(
            actual, expected, **limits, msg=lambda text, name=name: name + text
        )


@pytest.mark.parametrize("scheme", SCHEMES)
@settings(max_examples=15)
@given(
    outputs=st.integers(1, 150),
    inputs=st.sampled_from([1, 31, 32, 64, 96, 127, 128, 160, 258, 576]),
    rows=st.integers(1, 14),
    dtype=st.sampled_from(DTYPES),
)
def test_kernels_match_the_reference(scheme, outputs, inputs, rows, dtype):
    assert_like_reference(quantized(torch.randn(outputs, inputs), scheme), rows, dtype)


@pytest.mark.parametrize("scheme", ["int8", "int4", "nf4"])
@pytest.mark.parametrize(
    ("outputs", "inputs", "rows"), [(40, 2208, 7), (5, 32, 1600), (700, 64, 5)]
)
def test_sizes_that_take_several_pieces(scheme, outputs, inputs, rows):
    assert_like_reference(quantized(torch.randn(outputs, inputs), scheme), rows)


@pytest.mark.skipif("avx512bf16" not in INSTRUCTION_SETS, reason="no bfloat16 products here")
@pytest.mark.parametrize("scheme", ["nf4", "fp8"])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 32), (67, 127), (531, 608)])
def test_bfloat16_products_round_the_weight_and_sum_in_float32(scheme, outputs, inputs):
    weight = quantized(torch.randn(outputs, inputs), scheme, float_count=0)
    rounded = weight.dequantize().bfloat16().float()
    input, grad = torch.randn(13, inputs).bfloat16(), torch.randn(13, outputs).bfloat16()
    with use_kernels("avx512bf16"):
        results = forward_and_backward(weight, input, None, grad)
    for actual, expected in zip(
        results, (input.float() @ rounded.T, grad.float() @ rounded), strict=True
    ):
        torch.testing.assert_close(actual.float(), expected, rtol=2**-8, atol=1e-3)


@pytest.mark.parametrize("changes", [{"nested": False}, {"block": 32}, {"block": 256}])
@pytest.mark.parametrize("inputs", [96, 192])
def test_other_blocks(changes, inputs):
    for rows in (1, 2, 4, 9):
        assert_like_reference(quantized(torch.randn(21, inputs), "nf4", **changes), rows)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_some_rows_of_a_weight(scheme):
    weight = quantized(torch.randn(90, 288), scheme)
    assert_same(weight[7:40].dequantize(), weight.dequantize()[7:40])
    for rows in (1, 9):
        assert_like_reference(weight[7:40], rows)


@pytest.mark.parametrize("scheme", ["int8", "int8-weight", "int4"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("inputs", [1, 96, 127, 576, 1024])
def test_every_backend_writes_the_same_codes(scheme, dtype, inputs):
    floats = (torch.randn(40, inputs) * torch.randn(40, 1).mul(2).exp()).to(dtype)
    floats[3] = 0
    with use_kernels("reference"):
        expected = quantized(floats, scheme).matrix.parts
    for name in INSTRUCTION_SETS:
        with use_kernels(name):
            assert_same(quantized(floats, scheme).matrix.parts, expected)


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize(("code", "value"), [(127, 127), (127, -127), (-128, 127), (-127, -127)])
def test_the_greatest_codes_give_the_exact_sum(matrix_kernels, rows, code, value):
    output = linear(torch.full((rows, 768), float(value)), unrotated(torch.full((20, 768), code)))
    # Saturation would lose half. What remains is the rounding of the input's float scale.
    torch.testing.assert_close(
        output, torch.full((rows, 20), 768.0 * code * value), rtol=2e-6, atol=0
    )


@pytest.mark.parametrize("name", [name for name in INSTRUCTION_SETS if name not in NARROW_SETS])
@pytest.mark.parametrize("scheme", ["int4", "q4_0", "q6_k", "q8_0"])
@pytest.mark.parametrize("size", [1e-30, 1, 1e28])
def test_wide_sums_round_groups_as_the_reference(name, scheme, size):
    weight = QuantizedWeight.from_floats(torch.randn(70, 512), GroupedFormat(scheme, 70, 512))
    input = size * torch.randn(19, 512) * torch.logspace(-2, 2, 512)
    input[1], input[2, 32:64], input[3, 100] = 0, 0, torch.inf
    with use_kernels("reference"):
        expected = linear(input, weight).double() / size
    with use_kernels(name):
        found = linear(input, weight).double() / size
    assert found[3].isnan().all()
    # A code that lies at a tie may differ. Another grid would be off by 5e-3.
    assert relative_error(*(x[torch.arange(19) != 3] for x in (found, expected))) < 1e-3


@pytest.mark.parametrize("massive", [1, 1e3, 1e5])
def test_a_massive_input_leaves_other_groups_their_precision(matrix_kernels, massive):
    floats, input = torch.randn(64, 512), torch.randn(9, 512)
    floats[:, :32], input[:, 5] = 0, massive
    weight = quantized(floats, "int4")
    assert relative_error(linear(input, weight), input @ weight.dequantize().T) < 0.025


def test_inputs_that_line_up_with_the_weights_do_not_overflow(matrix_kernels):
    """The bound on a run's sum is tight when both factors point the same way."""
    floats = torch.randn(64, 128) * torch.rand(64, 128).gt(torch.rand(64, 1))
    floats[:8] = torch.randn(8, 128).sign()
    weight = quantized(floats, "int8", rotation=1)
    codes = weight.codes.view(64, -1).float()
    assert int8_codes.greatest_run_norms(codes).max() <= WEIGHT_RUN_NORM
    for input in (codes, -codes):
        expected = int8_codes.round_inputs(input, 181).double() @ weight.dequantize().double().T
        assert relative_error(linear(input, weight), expected) < 1e-6


def test_a_large_pair_beside_large_weights_does_not_saturate(matrix_kernels):
    codes, input = torch.zeros(4, 32), torch.zeros(6, 32)
    codes[:, :2], input[:, :2] = 127, 1
    torch.testing.assert_close(linear(input, unrotated(codes)), torch.full((6, 4), 254.0))


@pytest.mark.parametrize("scheme", ["fp8", "fp8-e5m2"])
def test_every_finite_fp8_code_is_decoded(matrix_kernels, scheme):
    values = torch.arange(256, dtype=torch.uint8).view(FP8_DTYPES[scheme]).float()
    values = values[values.isfinite()]
    weight = quantized(values[None], scheme)
    assert_same(linear(torch.eye(len(values)), weight).flatten(), values)


def test_fp8_saturates():
    values = torch.tensor([1000.0, -1e9, 1.0])
    assert saturate(values, torch.float8_e4m3fn).tolist() == [448, -448, 1]
    assert saturate(values, torch.float8_e5m2).tolist() == [1024, -57344, 1]


@pytest.mark.parametrize("scheme", ["int8", "nf4"])
@pytest.mark.parametrize("name", INSTRUCTION_SETS)
def test_the_thread_count_changes_no_bit(scheme, name):
    weight, input = quantized(torch.randn(300, 256), scheme), torch.randn(20, 256)
    grad, results = torch.randn(20, 300), []
    for threads in (1, 3):
        with use_kernels(name), use_threads(threads):
            results.append(forward_and_backward(weight, input, None, grad))
    assert_same(*results)


@pytest.mark.parametrize("size", [1e-30, 1e30])
@pytest.mark.parametrize("rows", [1, 7])
def test_inputs_of_any_size_keep_their_precision(matrix_kernels, size, rows):
    floats, input = torch.randn(30, 128), torch.randn(rows, 128)
    output = linear(input * size, quantized(floats, "int8"))
    assert relative_error(output.double() / size, input @ floats.T) < 0.03
