"""What programs do with any torch optimizer."""

import copy
import io

import pytest
import torch

from bitlean import optim
from bitlean.backends.step import Rule, Update
from bitlean.numerics.state_codes import MinifloatCode
from bitlean.numerics.state_slots import Slot
from bitlean.optim.algorithm import Algorithm
from bitlean.optim.base import FusedOptimizer
from tests.helpers import assert_same, is_quantized, parameter, relative_error, train, twin


@pytest.mark.parametrize("lr", [float, torch.tensor])
@pytest.mark.parametrize("name", ["AdamW", "SGD", "RMSprop"])
def test_one_cycle_schedule(name, lr):
    start = parameter(5000)
    moves = []
    for library in (optim, torch.optim):
        param = twin(start)
        optimizer = getattr(library, name)([param], lr=lr(1e-3))
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=20)
        for step in range(19):
            train(optimizer, [step])
            schedule.step()
        moves.append(param - start)
    assert relative_error(*moves) < 1e-4


def test_a_schedule_may_end_below_zero():
    optimizer = optim.AdamW8bit([param := parameter(5000)])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 10, anneal_strategy="linear")
    for _ in range(10):
        train(optimizer, 1)
        schedule.step()
    assert optimizer.param_groups[0]["lr"] < 0
    optimizer.load_state_dict(optimizer.state_dict())
    train(optimizer, 1)
    assert optimizer.state[param]["step"] == 11


def test_grad_scaler_unscales_and_skips():
    scaled = parameter(5000)
    plain = twin(scaled)
    optimizer, scaler = optim.AdamW8bit([scaled]), torch.amp.GradScaler("cpu")
    for factor in (float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale(scaled.square().sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    plain.square().sum().backward()
    optim.AdamW8bit([plain]).step()
    assert_same(scaled, plain)


def pickled(value):
    torch.save(value, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
@pytest.mark.parametrize(
    "build", [optim.AdamW8bit, optim.Lion8bit, lambda p: optim.Optimizer2State("adam", p)]
)
def test_a_copy_goes_on_alone_with_the_same_bits(build, duplicate):
    params = [parameter(5000, dtype=torch.bfloat16), parameter(5000)]
    optim.GlobalOptimManager.get_instance().override_config(params[1], "optim_bits", 32)
    optimizer = build(params)
    train(optimizer, 3)
    other = duplicate(optimizer)
    assert other.defaults == optimizer.defaults
    train(optimizer, 3)
    train(other, 3)
    assert_same(other.param_groups[0]["params"], params)


def test_autograd_notices_the_update(kernels):
    param = parameter(10)
    optimizer = optim.AdamW8bit([param])
    for _ in range(2):
        loss = param.square().sum()
        train(optimizer, 1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_torchs_generator_is_left_alone():
    param = parameter(5000, dtype=torch.bfloat16)
    before = torch.get_rng_state()
    train(optim.AdamW8bit([param]), 2)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_compiled_function_can_call_step():
    compiled, eager = parameter(5000), parameter(5000)
    eager.data.copy_(compiled)
    compiled.grad, eager.grad = torch.ones(5000), torch.ones(5000)
    torch.compile(optim.AdamW8bit([compiled]).step, backend="eager")()
    optim.AdamW8bit([eager]).step()
    assert_same(compiled, eager)


def test_a_rule_without_a_kernel_runs_on_the_reference():
    def direction(coefficients, grad, state):
        state[0] = state[0] + grad
        return state[0].sign()

    rule = Rule("sign_of_sum", (Slot("sum", MinifloatCode(8)),), direction)

    class SignOfSum(FusedOptimizer):
        _algorithm = Algorithm(lambda options, step: Update(rule, options["lr"]), dict, ())

    param = torch.nn.Parameter(torch.zeros(5000))
    optimizer = SignOfSum([param], {"lr": 0.5}, {"optim_bits": 8})
    for value in (4.0, -1.0):
        param.grad = torch.full((5000,), value)
        optimizer.step()
    assert (param == -1).all()
    assert is_quantized(optimizer, param)
