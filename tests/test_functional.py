import bitsandbytes.functional as theirs
import pytest
import torch

from bitlean import functional as ours
from tests.helpers import assert_same, relative_error

SHAPE = (20, 128)
# beta1, beta2, and the number of state tensors
RULES = {
    "adam": (0.9, 0.999, 2),
    "lamb": (0.9, 0.999, 2),
    "ademamix": (0.9, 0.999, 2),
    "momentum": (0.9, 0.0, 1),
    "lars": (0.9, 0.0, 1),
    "rmsprop": (0.99, 0.0, 1),
    "adagrad": (0.0, 0.0, 1),
    "lion": (0.9, 0.99, 1),
}
TABLES = [ours.create_dynamic_map(signed=True), ours.create_dynamic_map(signed=False)]


def states_for(name, shape, dtype):
    first = torch.zeros((2, *shape) if name == "ademamix" else shape, dtype=dtype)
    return first, torch.zeros(shape, dtype=dtype) if RULES[name][2] == 2 else None


def gradients(steps=10):
    generator = torch.Generator().manual_seed(0)
    return enumerate((torch.randn(SHAPE, generator=generator) + 0.3 for _ in range(steps)), 1)


def run_32bit(library, name, **options):
    (beta1, beta2, _), p = RULES[name], torch.zeros(SHAPE)
    state1, state2 = states_for(name, SHAPE, torch.float32)
    for step, g in gradients():
        scalars = (beta1, 1e-8, step, 0.01, state2, beta2, 0.99, 2.0)
        library.optimizer_update_32bit(name, g, p, state1, *scalars, **options)
    return p, state1, state2


@pytest.mark.parametrize("signed", [True, False])
def test_code_tables_are_those_of_bitsandbytes(signed):
    assert_same(ours.create_dynamic_map(signed), theirs.create_dynamic_map(signed))


@pytest.mark.parametrize("name", RULES)
def test_32bit_matches_bitsandbytes(kernels, name):
    options = {"weight_decay": 0.1, "gnorm_scale": 0.5}
    torch.testing.assert_close(run_32bit(ours, name, **options), run_32bit(theirs, name, **options))


@pytest.mark.parametrize("name", sorted(RULES.keys() - {"lamb", "lars"}))
def test_blockwise_state_is_interchangeable_with_bitsandbytes(name):
    def run(libraries):
        (beta1, beta2, _), p = RULES[name], torch.zeros(SHAPE)
        states, scales = states_for(name, SHAPE, torch.uint8), states_for(name, (10,), torch.float)
        for step, g in gradients():
            scalars = (beta1, beta2, 0.99, 2.0, 1e-8, step, 0.01)
            update = libraries[step % len(libraries)].optimizer_update_8bit_blockwise
            update(name, g, p, *states, *scalars, *TABLES, *scales, 0.1, 0.5)
        return p

    exact = run_32bit(ours, name, weight_decay=0.1, gnorm_scale=0.5)[0]
    limit = 1.2 * relative_error(run([theirs]), exact)
    assert relative_error(run([ours]), exact) < limit
    assert relative_error(run([ours, theirs]), exact) < limit


@pytest.mark.parametrize("name", ["adam", "momentum"])
def test_8bit_with_one_scale_per_tensor(name):
    (beta1, beta2, _), p = RULES[name], torch.zeros(SHAPE)
    states = states_for(name, SHAPE, torch.uint8)
    old, new = states_for(name, (1,), torch.float32), states_for(name, (1,), torch.float32)
    for step, g in gradients():
        scalars = (beta1, beta2, 1e-8, step, 0.01)
        ours.optimizer_update_8bit(name, g, p, *states, *scalars, *TABLES, *old, *new)
        old, new = new, old
    exact, first_moment, _ = run_32bit(ours, name)
    assert relative_error(p, exact) < 0.05
    assert relative_error(TABLES[0][states[0].long()] * old[0], first_moment) < 0.05


def test_max_unorm_caps_and_reports():
    p, g, unorm = torch.ones(100), torch.full((100,), 3.0), torch.zeros(1)
    options = {"unorm_vec": unorm, "max_unorm": 0.5}
    ours.optimizer_update_32bit("lars", g, p, torch.zeros(100), 0.9, 0, 1, 1.0, **options)
    assert unorm == 900
    torch.testing.assert_close(p, torch.full((100,), 0.5))


def test_skip_zeros_in_8_bits():
    p = torch.ones(SHAPE)
    states, scales = states_for("adam", SHAPE, torch.uint8), states_for("adam", (10,), torch.float)
    for step, g in gradients(50):
        if step == 5:
            before = p[:, 0].clone(), states[0][:, 0].clone()
        if step >= 5:
            g = g * 0.1
            g[:, 0] = 0
        scalars = (0.9, 0.999, 0, 0, 1e-8, step, 0.01)
        ours.optimizer_update_8bit_blockwise(
            "adam", g, p, *states, *scalars, *TABLES, *scales, weight_decay=0.1, skip_zeros=True
        )
    assert_same((p[:, 0], states[0][:, 0]), before)


def test_bad_arguments_change_nothing():
    p, g, state = torch.ones(SHAPE), torch.ones(SHAPE), torch.zeros(SHAPE)
    with pytest.raises(ValueError, match="optimizer_name must be one of"):
        ours.optimizer_update_32bit("adamw", g, p, state, 0.9, 1e-8, 1, 0.1)
    with pytest.raises(ValueError, match="state2 must be"):
        ours.optimizer_update_32bit("adam", g, p, state, 0.9, 1e-8, 1, 0.1)
    with pytest.raises(ValueError, match="state1 must be"):
        ours.optimizer_update_32bit("lion", g, p, state[:3], 0.9, 1e-8, 1, 0.1)
    with pytest.raises(ValueError, match="counts from 1"):
        ours.optimizer_update_32bit("lion", g, p, state, 0.9, 1e-8, 0, 0.1)
    with pytest.raises(ValueError, match="7 scales do not fit"):
        ours.optimizer_update_8bit_blockwise(
            "lion",
            g,
            p,
            state.byte(),
            None,
            0.9,
            0.99,
            0,
            0,
            0,
            1,
            0.1,
            *TABLES,
            torch.ones(7),
            None,
        )
    assert (p == 1).all()
