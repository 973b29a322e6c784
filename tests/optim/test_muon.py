import pytest
import torch

from bitlean import optim
from tests.helpers import assert_same, parameter, relative_error, state_bytes, train, twin


@pytest.mark.parametrize("shape", [(64, 96), (130, 40)])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "momentum": 0.5, "weight_decay": 0.0},
        {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3, "ns_coefficients": (2.0, -1.5, 0.5)},
    ],
    ids=str,
)
def test_it_follows_torch(kernels, shape, options):
    start = parameter(*shape).detach() * 0.01
    ours, theirs = twin(start), twin(start)
    train(optimizer := optim.Muon8bit([ours], **options), 15)
    train(torch.optim.Muon([theirs], **options), 15)
    assert relative_error(ours - start, theirs - start) < 0.06
    assert state_bytes(optimizer) < 1.06 * ours.numel()


def test_other_parameters_take_the_rule_of_adamw8bit():
    params = [parameter(5000), parameter(8, 8, 9, 9), parameter(), parameter(70, 70)]
    copies, options = list(map(twin, params)), {"betas": (0.8, 0.9), "weight_decay": 0.1}
    groups = [{"params": params[:3]}, {"params": params[3:], "use_muon": False}]
    train(optim.Muon8bit(groups, adam_eps=1e-3, **options), 4)
    train(optim.AdamW8bit(copies, eps=1e-3, **options), 4)
    assert_same(params, copies)


def test_it_resumes_to_the_same_bits():
    params = [parameter(70, 70, dtype=torch.bfloat16), parameter(5000)]
    train(first := optim.Muon8bit(params), 3)
    second = optim.Muon8bit(copies := list(map(twin, params)))
    second.load_state_dict(first.state_dict())
    for optimizer in (first, second):
        train(optimizer, range(3, 6))
    assert_same(copies, params)


def test_state_crosses_to_and_from_torch():
    train(theirs := torch.optim.Muon([param := parameter(70, 70)]), 5)
    (ours := optim.Muon8bit([twin(param)])).load_state_dict(theirs.state_dict())
    expected = theirs.state[param]["momentum_buffer"]
    theirs.load_state_dict(ours.torch_state_dict())
    assert 0 < relative_error(theirs.state[param]["momentum_buffer"], expected) < 0.04


def test_small_steps_move_bfloat16_weights():
    param = torch.nn.Parameter(torch.ones(64, 64, dtype=torch.bfloat16))
    train(optim.Muon8bit([param], lr=1e-3, weight_decay=0.1, ns_steps=1), 100)
    assert param.float().mean().item() == pytest.approx(0.99, abs=0.003)


def test_a_sparse_gradient_is_its_dense_form():
    dense, sparse = twin(param := parameter(70, 70)), twin(param)
    dense.grad = torch.randn(70, 70) * (torch.arange(70) < 9)[:, None]
    sparse.grad = dense.grad.to_sparse(1)
    for each in (dense, sparse):
        optim.Muon8bit([each]).step()
    assert_same(sparse, dense)


@pytest.mark.parametrize(
    "options",
    [
        {"momentum": 1},
        {"ns_steps": 100},
        {"adjust_lr_fn": "x"},
        {"max_unorm": 1},
        {"betas": (0.9,)},
    ],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        optim.Muon8bit([parameter(3, 3)], **options)
