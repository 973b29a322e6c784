import itertools
import warnings

import pytest
import torch

from bitlean import optim
from bitlean.optim.options import EXECUTION_OPTIONS
from bitlean.optim.state import as_floats
from tests.helpers import (
    FAMILIES,
    VARIANTS,
    assert_same,
    is_quantized,
    make,
    parameter,
    relative_error,
    train,
    twin,
)

OTHER_VALUES = {
    "lr": 0.03,
    "eps": 0.01,
    "weight_decay": 0.3,
    "momentum": 0.5,
    "dampening": 0.5,
    "alpha": 0.5,
    "lr_decay": 0.5,
    "initial_accumulator_value": 0.1,
    "t_alpha": 50,
    "t_beta3": 50,
    "optim_bits": 32,
    "min_8bit_size": 10_000,
    "percentile_clipping": 5,
    "max_unorm": 1e-3,
}


def uneven_run(build, dtype=torch.bfloat16):
    torch.manual_seed(0)
    param = parameter(4096, dtype=dtype)
    optimizer = build(param)
    for scale in (1, 30, 0.01, 0.01, 0.01, 2):
        grad = torch.randn(4096) * torch.logspace(-2, 0, 4096) * (torch.rand(4096) < 0.7)
        param.grad = (scale * grad).to(dtype)
        optimizer.step()
    return param.detach()


@pytest.mark.parametrize("family", FAMILIES)
def test_no_option_is_accepted_and_ignored(family):
    cls = getattr(optim, family)
    base = {"lr": 0.1, "weight_decay": 0.01, "optim_bits": 8}
    base |= {"SGD": {"momentum": 0.9}, "Adam": {"decoupled_weight_decay": False}}.get(family, {})
    defaults = cls([parameter(1)], **base).defaults
    unchanged = uneven_run(lambda param: cls([param], **base))
    fixed = {"decoupled_weight_decay"} if family == "AdamW" else set()
    for name in defaults.keys() - EXECUTION_OPTIONS - fixed:
        value = OTHER_VALUES.get(name, not defaults[name])
        change = {name: (0.5,) * len(defaults[name]) if name == "betas" else value}

        def by_override(param, change=change):
            optim.GlobalOptimManager.get_instance().override_config(param, key_value_dict=change)
            return cls([param], **base)

        changed = uneven_run(lambda param, change=change: cls([param], **base | change))
        assert not torch.equal(changed, unchanged), name
        assert_same(uneven_run(lambda p, c=change: cls([{"params": [p], **c}], **base)), changed)
        assert_same(uneven_run(by_override), changed)


@pytest.mark.parametrize(
    ("cls", "options", "message"),
    [
        (optim.Adam, {"lr": -1}, "lr must be"),
        (optim.Adam, {"lr": float("nan")}, "lr must be"),
        (optim.Adam, {"lr": "1e-3"}, "lr must be"),
        (optim.Adam, {"lr": torch.ones(2)}, "lr must be"),
        (optim.Adam, {"betas": (0.9, 1.0)}, "betas must be"),
        (optim.AdEMAMix, {"betas": (0.9, 0.999)}, "betas must hold 3"),
        (optim.Adam, {"optim_bits": 2}, "8 or 32"),
        (optim.Adam8bit, {"optim_bits": 32}, "or use Adam$"),
        (optim.Adam, {"capturable": True}, "capturable must be False"),
        (optim.SGD, {"differentiable": True}, "differentiable must be False"),
        (optim.SGD, {"nesterov": True}, "needs a momentum"),
        (optim.RMSprop, {"alpha": 1.5}, "alpha must be"),
        (optim.Lion, {"percentile_clipping": 0.5}, "whole number"),
        (optim.Lion, {"skip_zeros": "no"}, "True or False"),
        (optim.Lion, {"args": object()}, "as keywords"),
    ],
)
def test_bad_options_are_refused(cls, options, message):
    with pytest.raises(ValueError, match=message):
        cls([parameter(3)], **options)


def test_unknown_keywords_are_refused():
    with pytest.raises(TypeError, match="skip_zero"):
        optim.AdamW8bit([parameter(3)], skip_zero=True)


def test_a_bad_group_is_not_added():
    optimizer = optim.AdamW8bit([parameter(3)])
    with pytest.raises(ValueError, match="eps must be"):
        optimizer.add_param_group({"params": [parameter(3)], "eps": -1})
    assert len(optimizer.param_groups) == 1


def test_adam8bit_warns_once_about_its_kind_of_decay():
    groups = [{"params": [parameter(3)]}, {"params": [parameter(3)]}]
    with pytest.warns(UserWarning, match="decoupled_weight_decay=True") as caught:
        train(optim.Adam8bit(groups, weight_decay=0.1), 2)
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings(action="error"):
        optim.Adam8bit([parameter(3)])
        optim.Adam8bit([parameter(3)], weight_decay=0.1, decoupled_weight_decay=False)
        optim.AdamW8bit([parameter(3)], weight_decay=0.1)


def test_betas_that_unbound_the_first_moments_ratio_warn():
    optim.adam._warn_of_unbounded_ratio.cache_clear()
    optim.AdamW32bit([parameter(3)], betas=(0.99, 0.95))
    with pytest.warns(UserWarning, match="raise beta2") as caught:
        train(optim.AdamW8bit([parameter(3)], betas=(0.99, 0.95)), 2)
    assert len(caught) == 1


def state_values(optimizer, param):
    slots = optimizer._settings(optimizer.param_groups[0]).rule.slots
    return slots, as_floats(optimizer.state[param], param, slots)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("variant", "bits", "block_wise"),
    list(itertools.product(VARIANTS, [8, 32], [True, False])),
)
def test_skip_zeros_leaves_weights_and_state_alone(variant, bits, block_wise):
    param = parameter(4096, dtype=torch.bfloat16)
    options = {"optim_bits": bits, "block_wise": block_wise, "weight_decay": 1e-3}
    optimizer = make(variant, [param], skip_zeros=True, **options)
    train(optimizer, 20)
    weights, (slots, before) = param.detach().clone(), state_values(optimizer, param)
    for step in range(400):  # the neighbours' scale swings, and the grids with it
        scale = 0.01 * 2 ** (step // 50 % 2 * 4 - 3)
        param.grad = (scale * torch.randn(4096) * (torch.arange(4096) % 2)).bfloat16()
        optimizer.step()
    assert_same(param[::2], weights[::2])
    assert not torch.equal(param[1::2], weights[1::2])
    after = state_values(optimizer, param)[1]
    for slot in slots:
        old, new = before[slot.name][::2], after[slot.name][::2]
        if bits == 32:
            assert_same(new, old)
        else:  # one step of the coarsest grid is a quarter of the value
            assert (new - old).abs().max() <= 0.25 * old.abs().max()
            assert relative_error(new, old) < 0.15


def test_percentile_clipping_scales_an_outlier_to_the_history(kernels):
    param = torch.nn.Parameter(torch.zeros(100))
    optimizer = optim.SGD([param], lr=1, percentile_clipping=50)

    def length_of_step(norm):
        param.data.zero_()
        param.grad = torch.full((100,), norm / 10)
        optimizer.step()
        return param.norm().item()

    assert length_of_step(0) == 0
    assert length_of_step(100) == pytest.approx(100)  # a history of zeros does not clip
    for norm in range(99, 0, -1):
        assert length_of_step(norm) == pytest.approx(norm)
    assert length_of_step(1e6) == pytest.approx(51)


@pytest.mark.parametrize("variant", VARIANTS)
def test_max_unorm_caps_the_step(kernels, variant):
    start = parameter(4096)
    param = twin(start)
    train(make(variant, [param], lr=1, weight_decay=0, max_unorm=1e-3), 1)
    assert ((param - start).norm() / start.norm()).item() == pytest.approx(1e-3, rel=1e-3)


def test_a_loose_max_unorm_changes_nothing():
    assert_same(
        uneven_run(lambda param: optim.AdamW8bit([param], max_unorm=1e3)),
        uneven_run(lambda param: optim.AdamW8bit([param])),
    )


@pytest.mark.sampled(4)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_combination_stays_near_32_bits(family):
    choices = {
        "skip_zeros": (False, True),
        "block_wise": (True, False),
        "percentile_clipping": (100, 20),
        "max_unorm": (0.0, 0.02),
    }
    cls, start = getattr(optim, family), uneven_run(lambda p: optim.SGD([p], lr=0), torch.float32)
    for values in itertools.product(*choices.values()):
        options = dict(zip(choices, values, strict=True), lr=0.01)
        options |= {"momentum": 0.9} if family == "SGD" else {}
        small, exact = (
            uneven_run(lambda p, o=options | {"optim_bits": bits}: cls([p], **o), torch.float32)
            for bits in (8, 32)
        )
        assert 0 < relative_error(small - start, exact - start) < 0.15, options


def test_min_8bit_size_is_the_first_size_quantized():
    params = [parameter(4095), parameter(4096), parameter(4097)]
    optimizer = optim.AdamW8bit(params)
    train(optimizer, 1)
    assert [is_quantized(optimizer, param) for param in params] == [False, True, True]


@pytest.mark.parametrize(
    "change", [{"optim_bits": 32}, {"block_wise": False}, {"min_8bit_size": 9999}], ids=str
)
def test_storage_can_change_in_mid_run(change):
    start = parameter(4096)
    param, exact = twin(start), twin(start)
    optimizer = optim.AdamW8bit([param])
    train(optimizer, range(10))
    optimizer.param_groups[0].update(change)
    train(optimizer, range(10, 20))
    assert is_quantized(optimizer, param) == ("block_wise" in change)
    optimizer.param_groups[0].update(optimizer.defaults)
    train(optimizer, range(20, 30))
    train(torch.optim.AdamW([exact]), 30)
    assert relative_error(param - start, exact - start) < 0.02
