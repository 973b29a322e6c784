"""Awkward parameters and gradients."""

import pytest
import torch

from bitlean import optim
from tests.helpers import (
    VARIANTS,
    assert_same,
    is_quantized,
    make,
    parameter,
    relative_error,
    train,
    twin,
)


@pytest.mark.parametrize("bad", [float("nan"), float("inf")])
@pytest.mark.parametrize(
    "options",
    [{}, {"optim_bits": 32}, {"block_wise": False, "max_unorm": 0.1, "percentile_clipping": 50}],
    ids=str,
)
@pytest.mark.parametrize("variant", VARIANTS)
def test_one_bad_gradient_loses_one_weight(variant, options, bad):
    start = parameter(4096)
    hit, spared = twin(start), twin(start)
    for param, value in ((hit, bad), (spared, 0.0)):
        optimizer = make(variant, [param], **options)
        train(optimizer, 3)
        param.grad[7] = value
        optimizer.step()
        train(optimizer, range(3, 10))
    others = torch.arange(4096) != 7
    assert torch.equal(hit.isfinite(), others)
    assert relative_error((hit - start)[others], (spared - start)[others]) < 0.02


@pytest.mark.parametrize("options", [{}, {"min_8bit_size": 0, "max_unorm": 9.0}], ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (255,), (4097,), (1, 4097), (4097, 1)])
def test_any_size_steps(kernels, shape, options):
    ours = torch.nn.Parameter(torch.ones(shape))
    theirs = twin(ours)
    optimizer = optim.AdamW8bit([ours], **options)
    train(optimizer, 3)
    train(torch.optim.AdamW([theirs]), 3)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-4)
    assert optimizer.state[ours]["step"] == 3
    assert is_quantized(optimizer, ours) == (ours.numel() >= (1 if options else 4096))


LAYOUTS = {
    "dense": lambda values: values.clone(),
    "channels_last": lambda values: values.to(memory_format=torch.channels_last),
    "transposed": lambda values: values.transpose(0, 3).contiguous().transpose(0, 3),
    "sliced": lambda values: values.repeat_interleave(2, dim=1)[:, ::2],
}


@pytest.mark.parametrize("grad_layout", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("param_layout", LAYOUTS.values(), ids=LAYOUTS)
def test_strides_change_no_value_and_survive(kernels, param_layout, grad_layout):
    dense = parameter(12, 40, 3, 3)
    view = param_layout(dense.detach())
    strided = torch.nn.Parameter(view)
    optimizers = [optim.AdamW8bit([param], skip_zeros=True) for param in (dense, strided)]
    for _ in range(3):
        dense.grad = torch.randn_like(dense).relu()
        strided.grad = grad_layout(dense.grad)
        for optimizer in optimizers:
            optimizer.step()
    assert strided.stride() == view.stride()
    assert_same(view, dense.detach())


def test_the_gaps_of_a_sliced_parameter_are_untouched(kernels):
    whole = torch.ones(100, 100)
    param = torch.nn.Parameter(whole[:, 5:75])
    param.grad = torch.ones(()).expand(100, 70)
    optim.AdamW8bit([param]).step()
    assert (param < 1).all()
    assert (whole == 1).sum() == 100 * 30


def test_a_float32_gradient_on_a_bfloat16_parameter():
    mixed = parameter(4096, dtype=torch.bfloat16)
    plain = twin(mixed)
    plain.grad = torch.randn_like(plain)
    mixed.grad_dtype = torch.float32
    mixed.grad = plain.grad.float()
    for param in (mixed, plain):
        optim.AdamW8bit([param]).step()
    assert_same(mixed, plain)


def test_a_lazily_negated_gradient():
    param = torch.nn.Parameter(torch.zeros(8))
    optimizer, values = optim.SGD([param], lr=1), torch.complex(torch.zeros(8), torch.ones(8))
    for param.grad in (values.imag, values.conj().imag, values.conj().imag):
        optimizer.step()
    assert (param == 1).all()


def test_another_device_runs_on_the_reference():
    params = [torch.nn.Parameter(torch.empty(64, 64, device="meta")), parameter(64, 64)]
    for param in params:
        param.grad = torch.ones_like(param)
    optimizer = optim.AdamW8bit(params)
    optimizer.step()
    devices = [optimizer.state[param]["exp_avg_codes"].device.type for param in params]
    assert devices == ["meta", "cpu"]
    with pytest.raises(NotImplementedError, match="is_paged"):
        optim.AdamW8bit(params, is_paged=True).step()


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError(func)


def with_grad(values, change=None):
    param = torch.nn.Parameter(values)
    param.grad = torch.ones(values.shape, dtype=values.dtype)
    if change:
        change(param)
    return param


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: with_grad(torch.ones(4).double()), "not a torch.float64"),
        (lambda: with_grad(torch.ones(4).cfloat()), "not a torch.complex64"),
        (lambda: with_grad(torch.ones(1).expand(4)), "share memory"),
        (lambda: with_grad(torch.ones(4), lambda p: setattr(p, "data", torch.ones(9))), "shape"),
        (
            lambda: with_grad(torch.ones(9)[5:], lambda p: p.untyped_storage().resize_(0)),
            "no memory",
        ),
        (
            lambda: with_grad(
                torch.ones(4),
                lambda p: setattr(p, "grad", torch.Tensor._make_wrapper_subclass(Wrapper, (4,))),
            ),
            "not Wrapper",
        ),
    ],
)
def test_a_refused_parameter_stops_the_whole_step(build, message):
    good = with_grad(torch.ones(4))
    optimizer = optim.AdamW8bit([good, build()])
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        optimizer.step()
    assert (good == 1).all()
    assert optimizer.state[good]["step"] == 0


def test_a_parameter_listed_twice_steps_once():
    once, twice = with_grad(torch.ones(4)), with_grad(torch.ones(4))
    optim.SGD([once]).step()
    with pytest.warns(UserWarning, match="duplicate"):
        optim.SGD([twice, twice]).step()
    assert_same(twice, once)
