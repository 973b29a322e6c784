import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bitlean.numerics.rounding import NEAREST, noise_like
from bitlean.numerics.state_codes import LinearCode, LogCode, MinifloatCode
from tests.helpers import assert_same

CODES = [LinearCode(), LogCode(8), LogCode(16), MinifloatCode(8), MinifloatCode(16)]
DOWN, UP = torch.tensor([[0]]), torch.tensor([[0xFFFFFFFF]])

blocks = st.builds(
    lambda seed, top, decades: draw_block(seed, top, decades),
    st.integers(0, 999),
    st.integers(-10, 15),
    st.floats(0, 9),
)


def draw_block(seed, top, decades):
    generator = torch.Generator().manual_seed(seed)
    spread, signs = torch.rand(2, 1, 256, generator=generator)
    return 10 ** (top - decades * spread) * (signs * 4 - 2).trunc()


def for_code(code, values):
    return values.abs() if isinstance(code, LogCode) else values


def rounded(code, values, noise, grids=None):
    grids = code.choose_grids(values, whole_tensor=False) if grids is None else grids
    codes = code.encode(values, grids, noise).to(code.code_dtype)
    return code.decode(codes.int(), grids.to(code.grid_dtype).int())


@pytest.mark.parametrize("code", CODES, ids=str)
@given(values=blocks)
def test_values_round_to_their_neighbours_on_the_grid(code, values):
    values = for_code(code, values)
    ends = torch.stack([rounded(code, values, DOWN), rounded(code, values, UP)])
    slack = values.abs().max() * 2**-22  # the dither's own resolution
    assert (ends.amin(dim=0) <= values + slack).all()
    assert (ends.amax(dim=0) >= values - slack).all()
    assert (ends[:, values == 0] == 0).all()


@pytest.mark.sampled(3)
@pytest.mark.parametrize("code", CODES, ids=str)
@given(values=blocks, scales=st.lists(st.floats(0.01, 30), min_size=5, max_size=20))
def test_an_unchanged_value_stays_within_one_step_of_the_coarsest_grid(code, values, scales):
    start = values = rounded(code, for_code(code, values), torch.tensor([[NEAREST]]))
    neighbour, widest = start.abs().max(), torch.zeros_like(start)
    for step, scale in enumerate(scales):
        block = torch.cat([values, (neighbour * scale).view(1, 1)], dim=1)
        grids = code.choose_grids(block, whole_tensor=False)
        values = rounded(code, values, noise_like(values, 256, 0, step), grids)
        down, up = (rounded(code, start, noise, grids) for noise in (DOWN, UP))
        widest = widest.maximum((up - down).abs()).maximum((down - start).abs())
    assert ((values - start).abs() <= widest + neighbour * 2**-16).all()


@pytest.mark.parametrize("code", CODES, ids=str)
def test_rounding_has_no_bias(code):
    values = for_code(code, draw_block(0, 0, 3))
    draws = torch.stack(
        [rounded(code, values, noise_like(values, 256, 0, step)) for step in range(500)]
    )
    spacing = draws.amax(dim=0) - draws.amin(dim=0)
    error = (draws.double().mean(dim=0) - values).abs()
    assert (error <= 0.02 * spacing + 1e-4 * values.abs().max()).all()


@pytest.mark.parametrize("code", CODES, ids=str)
def test_every_code_has_its_own_value_and_comes_back(code):
    top = torch.iinfo(code.code_dtype).max
    codes = torch.arange(0 if isinstance(code, LogCode) else -top, top + 1, dtype=torch.int32)[None]
    for decades in (0.1, 4, 9):
        grids = code.choose_grids(for_code(code, draw_block(0, 0, decades)), whole_tensor=False)
        values = code.decode(codes, grids)
        assert (values.diff() > 0).all()
        for noise in (DOWN, UP):
            assert_same(code.encode(values, grids, noise).int(), codes)


def test_a_magnitude_below_the_span_rounds_up_not_to_zero():
    values = torch.tensor([[1.0, 1e-20, 0.0]])
    assert rounded(LogCode(8), values, DOWN).tolist() == [[1.0, 2.0**-32 * 1.25, 0.0]]
