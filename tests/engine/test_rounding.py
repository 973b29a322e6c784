"""Rounding at load and decoding, natively, give the reference's bits."""

import numpy as np
import pytest
import torch

from bitlean.backends.arrays import to_array, to_matrix
from bitlean.checkpoints.decoding import as_array
from bitlean.checkpoints.rounding import quantized
from bitlean.engine.packing import pack
from bitlean.formats.floats import is_finite
from tests.helpers import DTYPES, INSTRUCTION_SETS, SCHEMES, use_kernels


@pytest.mark.parametrize("scheme", ["int4", "q4_0", "q8_0", "q6_k"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_groups_have_the_bits_of_the_reference(scheme, dtype):
    weight = torch.randn(37, 512 if scheme == "q6_k" else 200) * torch.logspace(-7, 2, 37)[:, None]
    weight[3], weight[20, :48], weight[21, :2] = 0, 0, torch.tensor([-9.0, 9.0])
    weight = to_array(weight.to(dtype))
    with use_kernels("reference"):
        expected = quantized(weight, scheme)
    for name in INSTRUCTION_SETS:
        with use_kernels(name):
            np.testing.assert_equal(quantized(weight, scheme).parts, expected.parts, name)


def test_int4_spares_the_important_columns():
    weight, importance = torch.randn(37, 200).numpy(), torch.randn(224).mul(3).exp().numpy()
    with use_kernels("reference"):
        expected = quantized(weight, "int4", importance=importance)
    for name in INSTRUCTION_SETS:
        with use_kernels(name):
            found = quantized(weight, "int4", importance=importance)
            np.testing.assert_equal(found.parts, expected.parts, name)
    weighted, plain = (
        (np.square(as_array(matrix) - weight) @ importance[:200]).sum()
        for matrix in (expected, quantized(weight, "int4"))
    )
    assert weighted < plain / 2


@pytest.mark.parametrize("scheme", [*SCHEMES, "q8_0"])
@pytest.mark.parametrize("columns", [20, 600])
def test_decoding_is_that_of_the_reference(scheme, columns):
    matrix = quantized(torch.randn(21, columns).numpy(), scheme)
    expected = to_matrix(matrix).decode(torch.float32).numpy()
    for name in INSTRUCTION_SETS:
        with use_kernels(name):
            np.testing.assert_allclose(
                as_array(matrix), expected, rtol=1e-6, atol=1e-6, err_msg=name
            )


@pytest.mark.parametrize(("rows", "pieces"), [(5, 1), (64, 1), (140, 2)])
def test_packing_loses_nothing(rows, pieces):
    weight = torch.randn(rows, 300).numpy()
    np.testing.assert_array_equal(pack(weight, 64, pieces).unpack(), weight)
    matrix = quantized(weight, "int8")
    np.testing.assert_equal(pack(matrix, 64, pieces).unpack().parts, matrix.parts)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_finite_is_told_by_the_bits(dtype):
    most = torch.finfo(torch.float32 if dtype is torch.float64 else dtype).max
    assert is_finite(to_array(torch.tensor([most, -most, 0.0, -0.0], dtype=dtype)))
    for wrong in (torch.inf, -torch.inf, torch.nan, -torch.nan):
        assert not is_finite(to_array(torch.tensor([1, wrong, -1], dtype=dtype)))
