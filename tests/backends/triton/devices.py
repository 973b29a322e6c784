"""These tests run on a GPU if there is one, and else in Triton's interpreter."""

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
TRITON = "" if HAS_GPU else "triton"  # for use_kernels

needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA device")


def assert_same_values(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True, check_device=False)
