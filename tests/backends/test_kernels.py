"""Every instruction set gives the reference's bits. Each run is left to itself, so drift shows."""

from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.backends.cases import OPTIONS, outcome
from tests.helpers import (
    DTYPES,
    OPTIMIZER_SETS,
    VARIANTS,
    assert_same,
    make,
    train,
    use_kernels,
    use_threads,
)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("variant", "dtype", "options"), list(product(VARIANTS, DTYPES, OPTIONS)), ids=str
)
def test_kernels_match_reference(variant, dtype, options):
    expected = outcome("reference", variant, dtype, OPTIONS[options])
    for name in OPTIMIZER_SETS:
        assert_same(outcome(name, variant, dtype, OPTIONS[options]), expected)


@given(
    shape=st.lists(st.integers(1, 19), min_size=1, max_size=3),
    variant=st.sampled_from(list(VARIANTS)),
    dtype=st.sampled_from(DTYPES),
    options=st.sampled_from(list(OPTIONS.values())),
    data=st.data(),
)
def test_any_shape_and_strides(shape, variant, dtype, options, data):
    order = data.draw(st.permutations(range(len(shape))))
    gap = data.draw(st.integers(1, 3))

    def strided(tensor):
        padded = [size * gap for size in shape]
        whole = torch.empty_permuted(padded, order, dtype=dtype)
        return whole[(slice(None, None, gap),) * len(shape)].copy_(tensor)

    expected = outcome("reference", variant, dtype, options, [shape])
    for name in OPTIMIZER_SETS:
        assert_same(outcome(name, variant, dtype, options, [shape], strided), expected)


@pytest.mark.parametrize("options", ["8 bits", "all"])
def test_thread_count_changes_nothing(options):
    shapes = [(300, 520), (140_001,), (17,)]
    expected = outcome("reference", "adamw", torch.bfloat16, OPTIONS[options], shapes)
    for threads in (1, 2, 5):
        with use_threads(threads):
            assert_same(outcome("", "adamw", torch.bfloat16, OPTIONS[options], shapes), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_pattern_loads_and_rounds_as_in_torch(kernels, dtype):
    patterns = torch.arange(-32768, 32768, dtype=torch.int16).view(dtype)
    for lr in (0.0, 0.5, 0.3, 3.0):
        param = torch.nn.Parameter(patterns.clone())
        param.grad = patterns.roll(1)
        make("descent", [param], lr=lr, weight_decay=0, stochastic_rounding=False).step()
        assert_same(param.detach(), (patterns.float() - param.grad.float() * lr).to(dtype))


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_optimizer_has_a_kernel(variant, monkeypatch):
    from bitlean.backends.reference import optimizer_step as reference

    monkeypatch.delattr(reference, "_advance")
    param = torch.nn.Parameter(torch.ones(5000))
    with use_kernels(""):
        train(make(variant, [param], max_unorm=0.5, percentile_clipping=5), 2)
    assert (param != 1).any()
