"""The products of training: each instruction set against the reference, and that against floats."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends.cases import operands, products
from tests.helpers import (
    DTYPES,
    INSTRUCTION_SETS,
    SCHEMES,
    assert_same,
    quantized,
    relative_error,
    use_kernels,
    use_threads,
)

SIZES = st.sampled_from([1, 5, 31, 32, 64, 97, 128, 160, 258])


def assert_like_reference(arguments):
    with use_kernels("reference"):
        expected = products(*arguments)
    # Only the order of the sums differs, and the last rounding with it.
    depth, eps = max(*arguments[0].shape, len(arguments[1])), torch.finfo(expected[0].dtype).eps
    for name in INSTRUCTION_SETS:
        with use_kernels(name):
            actual = products(*arguments)
        limits = {"rtol": eps, "atol": 1e-5 * depth**0.5}
        torch.testing.assert_close(actual, expected, **limits, msg=lambda text, n=name: n + text)


@pytest.mark.parametrize("scheme", SCHEMES)
@settings(max_examples=12)
@given(rows=SIZES, inputs=SIZES, outputs=SIZES, dtype=st.sampled_from(DTYPES))
def test_kernels_match_the_reference(scheme, rows, inputs, outputs, dtype):
    assert_like_reference(operands(rows, inputs, outputs, scheme, dtype))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("sizes", [(1600, 32, 5), (5, 32, 1600), (7, 2208, 40), (2, 200, 33000)])
def test_sizes_that_take_several_pieces(sizes):
    assert_like_reference(operands(*sizes))


def test_some_rows_of_a_weight():
    input, weight, grad, _, bias = operands(9, 288, 33)
    assert_like_reference(
        (input, weight, grad, quantized(torch.randn(90, 288), "nf4")[7:40].matrix, bias)
    )


@pytest.mark.parametrize("kind", ["normal", "constant", "alternating"])
def test_products_are_near_the_exact_ones(matrix_kernels, kind):
    """Constant signs make the greatest sums, which must not overflow 16 bits."""
    input, weight, grad, *_ = operands(130, 288, 70)
    if kind != "normal":
        input, weight, grad = (torch.ones_like(t) for t in (input, weight, grad))
    if kind == "alternating":
        input[:, 1::2] = weight[:, 1::2] = -1
    stored = quantized(weight, "fp8")
    exact = (
        input @ stored.dequantize().T,
        grad @ stored.dequantize(),
        grad @ weight,
        grad.T @ input,
    )
    for actual, expected in zip(products(input, weight, grad, stored.matrix), exact, strict=True):
        assert relative_error(actual, expected) < 0.025


def test_a_token_with_a_huge_input_and_a_tiny_gradient_spoils_no_other(matrix_kernels):
    input, weight, grad, matrix, _ = operands(128, 64, 64)
    input[0] *= 1e5
    grad[0] *= 1e-5
    input[1], grad[1], input[2] = 1e6, 0, 0  # padding has no gradient at all
    assert relative_error(products(input, weight, grad, matrix)[3], grad.T @ input) < 0.025


@pytest.mark.parametrize("special", [float("nan"), float("inf")])
def test_a_lost_gradient_shows_only_where_it_would_in_float(matrix_kernels, special):
    input, weight, grad, matrix, _ = operands(70, 64, 40)
    grad[3, 5] = special
    *_, of_input, of_weight = products(input, weight, grad, matrix)
    assert_same(of_input.isfinite(), (grad @ weight).isfinite())
    assert_same(of_weight.isfinite(), (grad.T @ input).isfinite())


def test_zeros_stay_zeros(matrix_kernels):
    input, weight, grad, matrix, _ = operands(9, 40, 7)
    assert not any(result.any() for result in products(input * 0, weight, grad * 0, matrix))


def test_the_thread_count_changes_no_bit():
    arguments, results = operands(200, 300, 260), []
    for threads in (1, 3):
        with use_threads(threads):
            results.append(products(*arguments))
    assert_same(*results)
